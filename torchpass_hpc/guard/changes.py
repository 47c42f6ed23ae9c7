"""The journal of what training has done to files, as native/journal.c makes it.

    v1/changes/RANK/TIME-SNAPSHOT-NODE-LAUNCH-RUN   a segment: records, from that snapshot on
    v1/changes/RANK/pruned                          the latest snapshot after which records have been deleted
    v1/changes/rollbacks/NAME.json                  which records a rollback has undone
    v1/changes/whole                                there from a run's start, unless the folder was deleted

A snapshot is named by its boundary, as one number.
"""

import enum
import json
import math
import os
import struct
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

ROLLBACKS, PRUNED, WHOLE = "rollbacks", "pruned", "whole"
IS_LOST, IS_LINK, IS_MAPPED, IS_READ = 1, 2, 8, 16
"""The last means that the writer could read the file too, or has read the one that it replaces."""
IS_SIGNAL = 32
"""Of a record that is no change: one of the script's signal handlers is about to run."""
IS_WHOLE = 64
"""Of a file that is made or emptied: what is written to it first has no records, and is not another's."""

_HEADER = struct.Struct("8I6q")
_ON_SCRIPTS_THREAD = 2**63 - 1
_DISORDER = 10**9
"""By how much a record's time may lie before that of the first in its segment."""


class Kind(enum.IntEnum):
    APPEND = 1
    WRITE = 2
    RESIZE = 3
    CREATE = 4
    REPLACE = 5
    UNLINK = 6
    MKDIR = 7
    RMDIR = 8
    RENAME = 9
    SNAPSHOT = 10
    """No change. It only says that the rank had got so far at that time, or that a task left `other` open."""


class Segment(NamedTuple):
    path: Path
    rank: str
    time: int
    snapshot: int
    node: str
    launch: str
    run: str

    @property
    def name(self) -> str:
        return f"{self.rank}/{self.path.name}"


@dataclass(eq=False)
class Change:
    """One record. It was written before the change, which may then have failed or been cut short."""

    segment: Segment
    place: int
    kind: Kind
    flags: int
    mode: int
    step: int
    snapshot: int
    """The latest before it."""
    born: int
    """The snapshot after which its thread began."""
    time: int
    offset: int
    length: int
    file_size: int
    path: str
    other: str
    """The new name, the target of a link, or the old content's place in the trash."""
    old: bytes = field(repr=False)
    new: bytes = field(repr=False)

    @property
    def is_lost(self) -> bool:
        """Whether what it destroyed cannot be had back."""
        is_in_trash = self.kind in (Kind.REPLACE, Kind.UNLINK) and self.other and not self.flags & IS_LINK
        return bool(self.flags & IS_LOST or (is_in_trash and not os.path.exists(self.other)))


def number(boundary: tuple[int, int]) -> int:
    return boundary[0] << 40 | boundary[1]


def segments(folder: Path, rank: str | None = None) -> dict[str, list[Segment]]:
    """By rank, oldest first."""
    found: dict[str, list[Segment]] = {}
    for each in [rank] if rank else filter(str.isdecimal, names_in(folder)):
        for name in names_in(folder / each):
            with suppress(ValueError, TypeError):
                time, snapshot, *more = name.split("-")
                found.setdefault(each, []).append(
                    Segment(folder / each / name, each, int(time), int(snapshot), *more)
                )
    return found


def read(segment: Segment, since: int = 0, after: float = math.inf) -> Iterator[Change]:
    with suppress(OSError), segment.path.open("rb") as file:
        yield from parse(segment, file, since, after)


def parse(segment: Segment, file: BinaryIO, since: int, after: float = math.inf) -> Iterator[Change]:
    """From that snapshot or that time on, and up to a record that its writer did not finish."""
    end = 0
    while len(header := file.read(_HEADER.size)) == _HEADER.size:
        kind, flags, mode, *sizes, step, snapshot, born, time, offset, length, file_size = _HEADER.unpack(
            header
        )
        place, end = end, end + _HEADER.size + sum(sizes)
        if not Kind.APPEND <= kind <= Kind.SNAPSHOT:
            return
        if snapshot < since and time < after:
            file.seek(end)
            continue
        parts = [file.read(size) for size in sizes]
        if list(map(len, parts)) != sizes:
            return
        path, other = map(os.fsdecode, parts[:2])
        numbers = (flags, mode, step, snapshot, born, time, offset, length, file_size)
        yield Change(segment, place, Kind(kind), *numbers, path, other, *parts[2:])


def not_in(folder: Path, rank: str, own: list[Change]) -> list[Change]:
    """Those of a rank's changes, in the order of time, of which the folder has no record."""
    found = segments(folder, rank).get(rank, []) if own else []
    first = max((index for index, each in enumerate(found) if each.time < own[0].time), default=0)
    times = {each.time for segment in found[first:] for each in read(segment)}
    return [each for each in own if each.time not in times and each.kind is not Kind.SNAPSHOT]


def rollbacks(folder: Path) -> Iterator[dict[str, Any]]:
    """One at a time, since a long job has many."""
    for name in (each for each in names_in(folder / ROLLBACKS) if each.endswith(".json")):
        with suppress(OSError, ValueError):
            yield json.loads((folder / ROLLBACKS / name).read_bytes())


def standing(folder: Path, snapshot: int, rank: str | None = None) -> list[Change]:
    """What no rollback has undone, since the first rank got past that snapshot, in the order of time."""
    reaching = (each for each in rollbacks(folder) if each.get("kept_until", snapshot) >= snapshot)
    with_kept = {name for each in reaching for name in each["kept"]}
    chosen: list[Segment] = []
    for own in segments(folder, rank).values():
        first = max((index for index, each in enumerate(own) if each.snapshot < snapshot), default=0)
        chosen += (each for index, each in enumerate(own) if index >= first or each.name in with_kept)
    firsts = filter(None, (next(read(each, snapshot), None) for each in chosen))
    began = min((each.time for each in firsts), default=math.inf) - _DISORDER
    undone = _undone(folder, (each for each in chosen if next(read(each, snapshot, began), None)))
    found, held = [], {}
    for each in (each for segment in undone for each in read(segment, snapshot, began)):
        if each.kind is Kind.SNAPSHOT and each.other:
            held[each.segment.rank, each.snapshot, each.other] = each.born
        if each.place not in undone[each.segment]:
            found.append(each)
    for each in (each for each in found if each.born != _ON_SCRIPTS_THREAD):
        each.born = min(each.born, held.get((each.segment.rank, each.snapshot, each.path), each.born))
    return sorted(found, key=lambda each: each.time)


def kept_earlier(folder: Path, changes: list[Change]) -> set[Change]:
    """Those that a rollback has looked at, and left."""
    kept = [(set(each["kept"]), each.get("snapshot", 0)) for each in rollbacks(folder)] if changes else []
    return {
        each
        for each in changes
        if any(each.segment.name in names and each.snapshot >= at for names, at in kept)
    }


def pruned_until(folder: Path, rank: str = "*") -> int:
    found = [-1]
    for path in folder.glob(f"{rank}/{PRUNED}"):
        with suppress(OSError, ValueError):
            found.append(int(path.read_text()))
    return max(found)


def unfinished(folder: Path) -> list[Change]:
    """What each rank has done in its last step, or lately in the background. It may be half written."""
    by_rank, found = segments(folder).values(), []
    undone = _undone(folder, (each for own in by_rank for each in own[-2:]))

    def not_undone(segment: Segment) -> list[Change]:
        return [each for each in read(segment) if each.place not in undone[segment]]

    for own in by_rank:
        if not (latest := not_undone(own[-1])):
            continue
        last = latest[-1]
        if len(own) > 1 and own[-1].snapshot == last.snapshot:
            latest += not_undone(own[-2])
        latest = [each for each in latest if each.snapshot == last.snapshot]
        found += [each for each in latest if each.step == last.step or each.born != _ON_SCRIPTS_THREAD]
    return sorted(found, key=lambda each: each.time)


def markers(changes: list[Change]) -> set[Change]:
    """Those that have made an empty folder, or as a rank's last deed an empty file.

    Scripts note in this way that something has happened, a failure above all, and it has. Not so one that is
    named after another file, such as a checkpoint's `.done`.
    """
    touched = {path for each in changes for path in (each.path, each.other) if path}
    parents = {os.path.dirname(each) for each in touched}
    uses = Counter(path for each in changes for path in (each.path, each.other))
    folders = {each.path for each in changes if each.kind is Kind.MKDIR}
    found, has_more = set(), set()
    for each in (each for each in reversed(changes) if Kind.CREATE <= each.kind <= Kind.RENAME):
        is_alone = uses[each.path] == 1 and os.path.dirname(each.path) not in folders
        if each.kind is Kind.MKDIR:
            is_marker = is_alone and each.path not in parents
        else:
            is_marker = is_alone and each.kind is Kind.CREATE and each.segment.rank not in has_more
            is_marker = is_marker and _is_empty(each.path) and not _is_named_after(each.path, touched)
        found.add(each) if is_marker else has_more.add(each.segment.rank)
    return found


def _is_empty(path: str) -> bool:
    return os.path.isfile(path) and not os.path.islink(path) and not os.path.getsize(path)


def _is_named_after(path: str, others: set[str]) -> bool:
    stem = os.path.splitext(path)[0]
    return any(
        each != path and stem in (each, os.path.splitext(each)[0]) and not _is_empty(each) for each in others
    )


def names_in(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def _undone(folder: Path, wanted: Iterable[Segment]) -> dict[Segment, set[int]]:
    """The places of the records that rollbacks have undone."""
    found: dict[Segment, set[int]] = {each: set() for each in wanted}
    by_name = {each.name: places for each, places in found.items()}
    for rollback in rollbacks(folder):
        for name in rollback["undone"].keys() & by_name.keys():
            by_name[name].update(rollback["undone"][name])
    return found
