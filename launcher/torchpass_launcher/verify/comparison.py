"""Finds the first thing in which a run with a fault differs from the runs without."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping
from itertools import zip_longest
from typing import Literal, NamedTuple

import msgspec

from torchpass_hpc.wire.rehearsal import BATCH, MODEL_INPUT, RANDOM_STATE, Report
from torchpass_launcher.verify.originals import Output
from torchpass_launcher.wording import count, quoted

Reports = Mapping[int, list[Report]]
Outputs = Mapping[str, Output]
Kind = Literal["repeat", "restore", "step", "file"]

_MOST_NAMES = 5
_NUMBER = re.compile(r"[0-9a-f]{6,}|\d+")
_TEMPORARY = re.compile(r"^/dev/shm/[^/]+|/tmp[a-z0-9_]{8}(?=$|[/.])")
"""A killed process leaves these behind. One that both runs without a fault have is the user's own name."""

_SEED = "seed every generator before the model and the data are made, as with torch.manual_seed(0)"
_KERNELS = (
    "use no clock, no os.urandom and no other process's state in a step. "
    "On a GPU, see 'Repeatable runs' in docs/layouts.md"
)
OUTSIDE = (
    "it depends on something that no snapshot holds, such as another process, a server, the pid or the host. "
    "Keep that state in a variable, or give tp.register a save and a load function for it"
)
_DATA = (
    "the data depends on something that no snapshot holds, such as a server or a stream. "
    "Make each batch follow from its index, or give the data set a state_dict and a load_state_dict"
)
_SERVER = (
    "the step reads from a connection at {}, and comes out differently when it runs again. "
    "Ask for the answer by the step's number, so that it is the same each time"
)
_UNUSED = "; or, if it has no bearing on the training, set TORCHPASS_LEAVE={}"
_NOT_RESTORED = "give tp.register a save and a load function for it"
_FILE = (
    "write nothing to it that depends on the process, the host or the time; "
    "or, if it need not be the same, name it in TORCHPASS_UNGUARDED"
)


class Difference(msgspec.Struct, frozen=True):
    kind: Kind
    """Between the runs without a fault; between saved and restored; in a step after the fault; in a file."""
    variable: str
    """Or the file's path."""
    expected: str
    found: str
    fix: str
    step: int | None = None
    """The step that it came from, counted from 0. None for the set-up, and for a file."""
    rank: int | None = None
    others: list[str] = []
    """Some more that differ there."""


class _Pair(NamedTuple):
    rank: int
    expected: Report
    found: Report
    before: Report | None
    """The rank's report before `found`."""


class Baseline:
    """What the two runs without a fault agree on. A value that differs between them is never compared."""

    def __init__(self, first: Reports, second: Reports, outputs: tuple[Outputs, Outputs]) -> None:
        one, other = (set().union(*map(_temporary_parts, each)) for each in outputs)
        self._fixed_names = one & other
        self._reports, self._outputs = first, [self._lasting(each) for each in outputs]
        self.varying: set[str] = set()
        self._note_varying(second)
        self.unrepeatable = unrepeatable(first, second) or _missing_step(first, second, "repeat")

    def add_start(self, reports: Reports) -> None:
        """Of a run with a fault. In an unrepeatable script, two runs may agree on a variable by chance."""
        self._note_varying({rank: _before_restore(each) for rank, each in reports.items()})

    def difference(self, reports: Reports, outputs: Outputs | None) -> Difference | None:
        """`outputs` is None for a run that has not come to its end."""
        if found := _unrestored(reports):
            return found
        if self.unrepeatable:
            return _asked_twice(reports) or self._steady_difference(reports)
        for pair in _pairs(self._reports, reports):
            variables = _differing(pair.expected.variables, pair.found.variables, self.varying)
            if names := [*variables, *_differing(pair.expected.training, pair.found.training)]:
                return self._explain(pair, names)
        if outputs is None:
            return None
        return _missing_step(self._reports, reports, "step") or self._file_difference(self._lasting(outputs))

    @property
    def files(self) -> int:
        return len(self._outputs[0])

    @property
    def varying_files(self) -> list[str]:
        """Those whose content cannot be compared."""
        first, second = (
            _grouped(each, self._outputs[0].keys() & self._outputs[1].keys()) for each in self._outputs
        )
        varying = (each for key, each in first.items() if _checksums(each) != _checksums(second.get(key, {})))
        return [_shown(path) for each in varying for path in each]

    def _note_varying(self, reports: Reports) -> None:
        for pair in _pairs(self._reports, reports):
            self.varying.update(_differing(pair.expected.variables, pair.found.variables))
            self.varying.update(_differing(pair.expected.temporaries, pair.found.temporaries))

    def _steady_difference(self, reports: Reports) -> Difference | None:
        """A variable that all runs agree on has changed in a step that ran again, and so has the training."""
        for pair in _pairs(reports, reports):
            if trained := _differing(pair.expected.training, pair.found.training):
                variables = _differing(pair.expected.variables, pair.found.variables, self.varying)
                known = {_place(each): each for each in self._reports.get(pair.rank, [])}
                usual = known.get(_place(pair.found))
                values = usual.temporaries | usual.variables if usual else {}
                if names := [each for each in (*self._assigned(pair), *variables) if each in values]:
                    return _describe("step", pair, names + trained, OUTSIDE)
        return None

    def _assigned(self, pair: _Pair) -> list[str]:
        """The step's own variables that differ. One that has not changed is left from before the restore."""
        found, before = pair.found.temporaries, pair.before.temporaries if pair.before else {}
        differing = _differing(pair.expected.temporaries, found, self.varying)
        return [each for each in differing if found[each] != before.get(each)]

    def _lasting(self, outputs: Outputs) -> Outputs:
        return {path: each for path, each in outputs.items() if _temporary_parts(path) <= self._fixed_names}

    def _explain(self, pair: _Pair, names: list[str]) -> Difference:
        """Of the step's own variables, the one that was assigned first is likely to be the cause."""
        names = [*self._assigned(pair), *names]
        is_data = BATCH in names
        has_trained_alike = not _differing(pair.expected.training, pair.found.training)
        fix = _DATA if is_data else OUTSIDE
        return _describe("step", pair, names, fix + (_way_to_leave(names[-1]) if has_trained_alike else ""))

    def _file_difference(self, outputs: Outputs) -> Difference | None:
        """A name that not all runs have may hold a date or a pid, so those files go by the rest of it."""
        runs = (*self._outputs, outputs)
        common = runs[0].keys() & runs[1].keys() & runs[2].keys()
        first, second, found = (_grouped(each, common) for each in runs)
        has_random_names = first.keys() != second.keys()
        for key in sorted(first.keys() & second.keys() | (set() if has_random_names else found.keys())):
            if difference := _in_files(first.get(key, {}), second.get(key, {}), found.get(key, {})):
                return difference
        return None


def unrepeatable(first: Reports, second: Reports, until: int | None = None) -> Difference | None:
    """In the training itself, in the first `until` steps and before any restore."""
    for pair in _pairs(first, {rank: _before_restore(each) for rank, each in second.items()}):
        if until is not None and pair.found.step > until:
            break
        if names := _differing(pair.expected.training, pair.found.training):
            is_input = names[0].startswith((BATCH, MODEL_INPUT))
            states = _differing(pair.expected.variables, pair.found.variables)
            is_unseeded = not pair.found.step or is_input or f"torch{RANDOM_STATE}" in states
            return _describe("repeat", pair, names, _SEED if is_unseeded else _KERNELS)
    return None


def redone_differently(reports: Reports) -> Difference | None:
    """A step that ran twice in one run, from the same state."""
    for pair in _pairs(reports, reports):
        if names := _differing(pair.expected.training, pair.found.training):
            return _describe("repeat", pair, names, _KERNELS)
    return None


def _asked_twice(reports: Reports) -> Difference | None:
    """A server that keeps its state from run to run makes a script look merely unrepeatable."""
    for pair in _pairs(reports, reports):
        if (names := _differing(pair.expected.training, pair.found.training)) and pair.found.read_at:
            return _describe("step", pair, names, _SERVER.format(pair.found.read_at))
    return None


def _unrestored(reports: Reports) -> Difference | None:
    for rank, own in sorted(reports.items()):
        saved: dict[tuple[int, int], Report] = {}
        for report in own:
            if report.kind == "reached":
                saved[report.boundary] = report
            elif report.kind == "restored" and (expected := saved.get(report.boundary)):
                names = _differing(expected.variables, report.variables)
                if names := names + _differing(expected.training, report.training):
                    fix = _NOT_RESTORED + _way_to_leave(names[0])
                    return _describe("restore", _Pair(rank, expected, report, None), names, fix)
    return None


def _before_restore(reports: list[Report]) -> list[Report]:
    return reports[: next((at for at, each in enumerate(reports) if each.kind == "restored"), None)]


def _pairs(expected: Reports, found: Reports) -> list[_Pair]:
    """The earliest steps first. A step that has run twice comes twice."""
    pairs = []
    for rank, own in found.items():
        known = {_place(each): each for each in reversed(expected.get(rank, []))}
        for before, report in zip([None, *own], own, strict=False):
            if counterpart := known.get(_place(report)):
                pairs.append(_Pair(rank, counterpart, report, before))
    return sorted(pairs, key=lambda each: (each.found.step, each.found.kind == "final", each.rank))


def _place(report: Report) -> object:
    return "final" if report.kind == "final" else report.boundary


def _differing(
    expected: Mapping[str, str], found: Mapping[str, str], skipped: set[str] | None = None
) -> list[str]:
    names = (name for name, value in expected.items() if found.get(name, value) != value)
    return [name for name in names if name not in (skipped or ())]


def _missing_step(expected: Reports, found: Reports, kind: Kind) -> Difference | None:
    for rank in sorted(expected.keys() | found.keys()):
        steps = [{each.step for each in run.get(rank, [])} for run in (expected, found)]
        if unmatched := steps[0] ^ steps[1]:
            counts = (str(max(each, default=0)) for each in steps)
            fix = _KERNELS if kind == "repeat" else OUTSIDE
            step = max(min(unmatched) - 1, 0)
            return Difference(kind, "the number of steps", next(counts), next(counts), fix, step, rank)
    return None


def _describe(kind: Kind, pair: _Pair, names: list[str], fix: str) -> Difference:
    expected, found = (
        (each.temporaries | each.variables | each.training)[names[0]] for each in (pair.expected, pair.found)
    )
    step = pair.found.step - 1 if pair.found.step else None
    return Difference(kind, names[0], expected, found, fix, step, pair.rank, names[1 : 1 + _MOST_NAMES])


def _way_to_leave(name: str) -> str:
    words = re.findall(r"(?:^|[. ])([A-Za-z_]\w*)(?=$|[.\[])", name)
    return _UNUSED.format(words[-1]) if words and not name.endswith(RANDOM_STATE) else ""


def _temporary_parts(path: str) -> set[str]:
    return {path[: each.end()] for each in _TEMPORARY.finditer(path)}


def _grouped(outputs: Outputs, common: set[str]) -> dict[str, dict[str, Output]]:
    groups: dict[str, dict[str, Output]] = defaultdict(dict)
    for path in sorted(outputs):
        groups[path if path in common else _NUMBER.sub("\0", path)][path] = outputs[path]
    return groups


def _in_files(first: Outputs, second: Outputs, found: Outputs) -> Difference | None:
    """Where the content varies by itself, as with time stamps, only the lines are counted."""
    if len(first) != len(second):
        return None
    if not (first and found):
        ends = ("written", "missing") if first else ("missing", "written")
        return _file(min(first or found), *ends) if first or found else None
    if len(found) != len(first):
        return _file(min(first), *(f"{count(len(each), 'file')} like it" for each in (first, found)))
    checksums = [_checksums(run) for run in (first, second, found)]
    lines = [sum(each.lines or 0 for each in run.values()) for run in (first, second, found)]
    if checksums[0] == checksums[1] != checksums[2]:
        pairs = zip(first.values(), found.items(), strict=True)
        expected, (path, output) = next(each for each in pairs if each[0].checksum != each[1][1].checksum)
        texts = zip_longest(expected.text.splitlines(), output.text.splitlines())
        for number, pair in enumerate(texts if expected.text and output.text else (), 1):
            if pair[0] != pair[1]:
                shown = (
                    f"no line {number}" if one is None else f"line {number} {quoted(one)}" for one in pair
                )
                return _file(path, *shown)
        return _file(path, expected.checksum, output.checksum)
    if lines[0] == lines[1] != lines[2]:
        return _file(min(found), count(lines[0], "line"), count(lines[2], "line"))
    return None


def _checksums(outputs: Outputs) -> list[str]:
    return sorted(each.checksum for each in outputs.values())


def _shown(path: str) -> str:
    return path.removeprefix(os.path.join(os.getcwd(), ""))


def _file(path: str, expected: str, found: str) -> Difference:
    return Difference("file", _shown(path), expected, found, _FILE)
