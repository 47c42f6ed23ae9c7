"""Finds where a count that includes the spares, such as $SLURM_NNODES, flows into a training.

Each place that reads such a count gets a variable of its own, with a tag in its value. The tags that then
turn up in the training's arguments, environment or configuration file are the places to correct.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from fractions import Fraction

from torchpass_launcher.config.command_line import OUR_FLAGS, SWITCHES
from torchpass_launcher.launch.batch.launches import OURS, Launch, find_launches
from torchpass_launcher.launch.batch.shell import Command, Shell, substitution_around
from torchpass_launcher.launch.batch.values import (
    FIRST_TAG,
    IS_NEW,
    SHARE,
    UNKNOWN,
    Variables,
    as_number,
    tags,
    untagged,
)

NODE_COUNTS = ("SLURM_NNODES", "SLURM_JOB_NUM_NODES")
TASK_COUNTS = ("SLURM_NTASKS", "SLURM_NPROCS")
_STEP_COUNTS = {"SLURM_STEP_NUM_NODES": "SLURM_NNODES", "SLURM_STEP_NUM_TASKS": "SLURM_NTASKS"}
_GPUS = "SLURM_GPUS"

_LARGEST_FILE = 1 << 18
_MOST_PLACES = 1000
_SET_FOR_WORKERS = re.compile(r"(\w+_)?WORLD_SIZE|(LOCAL_|GROUP_)?RANK|MASTER_(ADDR|PORT)|(SLURM|PET)_\w+")
_OWN_WORLD_SIZES = ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE")
_CONFIGURATION = re.compile(r"[^\s=]+\.(?:json|ya?ml|toml|ini|cfg|conf|gin|py)$")
_FLAGS_OF_LAUNCHER = re.compile(
    r"--(nnodes|standalone|rdzv|num.machines|ntasks|nodes)|-[Nn]|(\S*/)?(srun|torch)"
)
_LISTING = r"show hostname|nodeset -e|srun\b[^|;]*\bhostname\b"
_PICKING = re.compile(r"\b(?:head|tail|grep|sed|awk|cut)\b|-w\b.*hostname")
_WORD_COUNT = r"\$\((?:[^()\n]|\([^()\n]*\))*\bwc +-[lw]\b[^()\n]*\)|`[^`\n]*\bwc +-[lw]\b[^`\n]*`"


@dataclass(frozen=True)
class Size:
    """The job that the script runs in."""

    nodes: int
    spares: int
    counts: Mapping[str, int]
    """Slurm's variables that include the spares, with the values that they have in a step."""
    is_hidden: bool = False
    """Whether the site's plugin takes the spares out of them, except in a step."""
    is_new: bool = False
    """Whether the script was written for a job without spares, so that no subtraction allows for them."""


def counts_with_spares(
    env: Mapping[str, str], nodes: int, spares: int, workers: int | None
) -> dict[str, int]:
    """A total that the nodes cannot share evenly, or that is the number of workers, is without them."""
    totals = {name: as_number(env.get(name, "")) for name in (*TASK_COUNTS, _GPUS)}
    world = workers and workers * (nodes - spares)
    counts = {
        name: total for name, total in totals.items() if total and total % nodes == 0 and total != world
    }
    return counts | dict.fromkeys(NODE_COUNTS, nodes)


@dataclass(frozen=True)
class Place:
    """Where a script reads a count."""

    path: str
    """Empty for the batch script."""
    start: int
    end: int
    written: str
    corrected: str


@dataclass
class Flow:
    """What the counts lead to in one launch."""

    launch: Launch
    places: dict[Place, str] = field(default_factory=dict)
    """Each with the part of the training that it reaches."""
    nnodes: list[Place] = field(default_factory=list)
    copies: list[str] = field(default_factory=list)
    """Exported variables that only repeat the number of nodes, for --nnodes or srun."""


@dataclass(frozen=True)
class Correction:
    path: str
    line: int
    count: str
    reaches: str
    corrected: str

    @property
    def problem(self) -> str:
        return f"{self.count} counts the spares too, and flows into {self.reaches}"


class Trace:
    """One reading of a script, and of the scripts that it calls. `texts` are by path, and "" is the first."""

    def __init__(self, texts: dict[str, str], variables: Variables, size: Size) -> None:
        self.texts, self.size = texts, size
        self._places: list[Place] = []
        self.values: Variables = {}
        """Of the places' own variables, where they count the spares."""
        self._top_values: Variables = {}
        self._marked: dict[str, str] = {}
        variables = variables | {SHARE: f"{size.spares}/{size.nodes}"} | ({IS_NEW: ""} if size.is_new else {})
        shell = _TracingShell(variables, self, in_step=False)
        self._commands = list(shell.read(shell.prepare("")))

    def flows(self) -> list[Flow]:
        return [self._flow(each) for each in find_launches(self._commands) if each.program == OURS]

    def marked(self, path: str, in_step: bool) -> tuple[str, Variables]:
        """The script with a variable in each place, and the values of those."""
        if path not in self._marked:
            text, pieces, done = self.texts[path], [], 0
            for match, total, is_variable in sorted(self._find(text), key=lambda found: found[0].start()):
                if match.start() < done or len(self._places) >= _MOST_PLACES:
                    continue
                name = f"COUNT{len(self._places)}__"
                self.values[name] = f"{total}{chr(FIRST_TAG + len(self._places))}"
                hidden = total - self._excess(total)
                is_hidden = self.size.is_hidden and is_variable
                self._top_values[name] = str(hidden) if is_hidden else self.values[name]
                self._places.append(self._place(path, match, total, is_variable))
                pieces += [text[done : match.start()], name if is_variable else f"${{{name}}}"]
                done = match.end()
            self._marked[path] = "".join([*pieces, text[done:]])
        return self._marked[path], self.values if in_step else self._top_values

    def _find(self, text: str) -> Iterator[tuple[re.Match[str], int, bool]]:
        """Each place, the count there, and whether it is a variable's name."""
        counts = dict(self.size.counts)
        counts |= {name: counts.get(same, self.size.nodes) for name, same in _STEP_COUNTS.items()}
        for copy, name in re.findall(r"\b(\w+)=\"?\$\{?(\w+)}?\"?(?=[\s;]|$)", text):
            # A copy may have to keep the spares, for srun or to subtract them. Then its uses are corrected.
            is_needed = _sizes_srun(copy, text) or re.search(rf"\b{copy}}}? *- *[\w$]+ *\)", text)
            is_set_once = len(re.findall(rf"\b{copy}=", text)) == 1
            if name in counts and is_needed and is_set_once and not self.size.is_new:
                counts[copy] = counts[name]
        for name, total in counts.items():
            own = re.search(rf"(?m)^[ \t]*(?:export +)?{name}=.*", text) if name in self.size.counts else None
            for match in re.compile(rf"\b{name}\b(?!=[^=])").finditer(
                text, 0, own.end() if own else len(text)
            ):
                reader = _reader_by_name(match)
                if not (reader and reader[0].startswith(f"$({name}=")):
                    yield match, total, True
        lists = _node_lists(text)
        for match in re.finditer(rf"{_WORD_COUNT}|\$\{{#\w+\[[@*]]}}", text):
            if re.search(lists, match[0]) and not _PICKING.search(match[0]):
                yield match, self.size.nodes, False

    def _excess(self, total: int) -> int:
        return int(total * Fraction(self.size.spares, self.size.nodes))

    def _place(self, path: str, match: re.Match[str], total: int, is_variable: bool) -> Place:
        text, (start, end) = match.string, match.span()
        if is_variable and (reader := _reader_by_name(match)):
            name, start = match[0], reader.start() + len("$(")
            return Place(path, start, start, name, f"{name}=$(({name} - {self._excess(total)})); ")
        if is_variable and (dollar := re.search(r"\$(\{)?$", text[max(start - 2, 0) : start])):
            start -= len(dollar[0])
            rest = re.compile(r"(?:[^{}]|\{[^{}]*})*}").match(text, end) if dollar[1] else None
            end = rest.end() if rest else end
        escape = "\\" if text[start - 1 : start] == "\\" else ""
        written, start = text[start:end], start - len(escape)
        line = text[text.rfind("\n", 0, start) + 1 : start]
        opened = line[line.rfind("((") :] if "((" in line else ""
        is_arithmetic = opened.count("(") > opened.count(")")
        operand = escape + written if is_arithmetic else written.removeprefix("$")
        if not is_arithmetic and not operand.isidentifier():
            operand = escape + written
        difference = f"{operand} - {self._excess(total)}"
        wrong = re.compile(r" *- *\d+(?= *\))").match(text, end) if opened.rstrip().endswith("(") else None
        if wrong and not self.size.is_new:  # It allows for another number of spares.
            return Place(path, start, wrong.end(), written, difference)
        return Place(
            path, start, end, written, f"({difference})" if is_arithmetic else f"{escape}$(({difference}))"
        )

    def _tagged(self, text: str) -> list[Place]:
        numbers = (ord(tag) - FIRST_TAG for tag in tags(text))
        return [self._places[number] for number in numbers if number < len(self._places)]

    def _flow(self, launch: Launch) -> Flow:
        flags, training = split_arguments(launch.arguments)
        flow = Flow(launch, nnodes=self._tagged(flags.get("nnodes", "")))
        reached = [(word, "the training's arguments") for word in training]
        reached += [(flags.get("nproc-per-node", ""), "--nproc-per-node")]
        reached += [(flags.get("accelerate-args", "").partition("--num_")[0], "--accelerate-args")]
        if self.size.is_new:  # Otherwise the author may have meant a branch for the job with spares.
            reached.append((launch.command.deciding_tags, "the choice of the launch"))
        given = " ".join([*launch.before, flags.get("srun-args", "")])
        environment = {name: launch.variables.get(name, "") for name in sorted(launch.command.exported)}
        environment |= dict(re.findall(r"(?<![\w-])(\w+)=([^\s,]*)", given))
        for name, value in environment.items():
            is_copy = tags(value) and as_number(value) == self.size.nodes
            if is_copy and (value == flags.get("nnodes") or _sizes_srun(name, self.texts[""])):
                flow.copies.append(name)
            elif not (_is_set_for_workers(name) or _is_for_launcher(value)):
                reached.append((value, f"the training's environment as {name}"))
        files = {
            match[0] for word in (*training, *environment.values()) if (match := _CONFIGURATION.search(word))
        }
        reached += _written(self._commands[: self._commands.index(launch.command)], files)
        for text, what in reached:
            for place in self._tagged(text):
                flow.places.setdefault(place, what)
        return flow


class _TracingShell(Shell):
    """Keeps the last value that a variable may have, with the tags of all the others."""

    follows_calls = True

    def __init__(self, variables: Variables, trace: Trace, in_step: bool) -> None:
        super().__init__(variables | (trace.values if in_step else {}))
        self._trace, self._in_step = trace, in_step

    def prepare(self, path: str, in_step: bool = False) -> str:
        text, values = self._trace.marked(path, in_step or self._in_step)
        self.variables = values | self.variables
        return text

    def maybe(self, old: str, new: str, deciding: str) -> str:
        # A tag before a flag's name does no harm, and one at the end counts for the last argument.
        if _is_for_launcher(new) or _is_for_launcher(old):
            return new + tags(old.partition(".py")[2])
        return new + tags(old + deciding)

    def open(self, path: str, in_step: bool) -> str | None:
        if path not in self._trace.texts:
            if (text := read_shell_script(path)) is None:
                return None
            self._trace.texts[path] = text
        return self.prepare(path, in_step)

    def inner(self, variables: Variables, in_step: bool) -> Shell:
        return _TracingShell(self.variables | variables, self._trace, in_step or self._in_step)


def read_shell_script(path: str) -> str | None:
    """None if it is none, or is torchpass-run itself."""
    try:
        if not os.path.isfile(path) or os.path.getsize(path) > _LARGEST_FILE:
            return None
        with open(path, encoding="utf-8", errors="surrogateescape") as file:
            text = file.read()
    except (OSError, ValueError):
        return None
    is_shell = re.match(r"#!.*sh\b", text) or (text[:2] != "#!" and not _CONFIGURATION.search(path))
    return text if is_shell and "\0" not in text and os.path.basename(path) != OURS else None


def split_arguments(arguments: list[str]) -> tuple[dict[str, str], list[str]]:
    """torchpass-run's flags with their values, and the words from the script on. Tags stay in place."""
    flags, words = {}, list(arguments)
    while words:
        if not untagged(words[0]).strip(UNKNOWN) and any(re.search(r"\.py$|^-m$", each) for each in words):
            words.pop(0)  # It must hold flags, since the script is yet to come.
            continue
        if not words[0].startswith("-") or (word := words.pop(0)) == "--":
            break
        typed, equals, value = word.partition("=")
        name = untagged(typed).lstrip("-").replace("_", "-")
        is_switch = name in (*SWITCHES, "m") or (name in OUR_FLAGS and OUR_FLAGS[name][0] is None)
        flags[name] = value if equals or is_switch or not words else words.pop(0)
    return flags, words


def _reader_by_name(count: re.Match[str]) -> re.Match[str] | None:
    """The `$(command)` around it, if that looks the count up in its environment, as Python does."""
    lookup = rf"""(?:["']|printenv +){count[0]}\b"""
    around = re.search(lookup, count.string) and substitution_around(count.string, count.start())
    return around if around and re.search(lookup, around[0]) else None


def _sizes_srun(name: str, text: str) -> bool:
    return bool(re.search(rf"(?<![\w-])(?:--nodes|--ntasks|-[Nn])[= ]*\"?\$\{{?{re.escape(name)}\b", text))


def _is_set_for_workers(name: str) -> bool:
    return name in _OWN_WORLD_SIZES or bool(_SET_FOR_WORKERS.fullmatch(name) and "WORLD_SIZE" not in name)


def _is_for_launcher(value: str) -> bool:
    """Whether a variable holds a command, or flags for one. Those are judged where they are used."""
    return any(_FLAGS_OF_LAUNCHER.match(word) for word in value.split()) and bool(re.search(r"\s|^-", value))


def _written(commands: list[Command], files: set[str]) -> Iterator[tuple[str, str]]:
    """What earlier commands may have put into those files."""
    given = ""
    for command in commands:
        piped = given if command.statement.before == "|" else ""
        given = piped + " ".join(command.words) + command.input_tags
        is_writer = command.words[0] not in ("echo", "printf") and not any(find_launches([command]))
        named = [word.rpartition("=")[2] for word in command.words] if is_writer else []
        for file in files.intersection([*command.outputs, *named]):
            if file in command.outputs or not file.endswith(".py"):
                yield given, f"the training's {os.path.basename(file)}"


def _node_lists(text: str) -> str:
    """A pattern for the commands, variables and files that list the job's nodes."""
    pattern = _LISTING
    for line in text.split("\n"):
        holder = re.search(
            r"^\s*(?:export +)?(\w+)=|(?:mapfile|readarray) +(?:-t +)?(\w+)|> *\"?\$?\{?(\w+)", line
        )
        is_part = _PICKING.search(line) or re.search(r"\[\d|\bwc\b|\{#|]:", line)
        if holder and not is_part and re.search(pattern, line[holder.end() :] if holder[1] else line):
            pattern += rf"|\b{''.join(holder.groups(''))}\b"
    return pattern


def correct(
    texts: dict[str, str], variables: Variables, size: Size, pick: Callable[[list[Flow]], list[Flow]]
) -> list[Correction]:
    """Changes `texts` until no count reaches the launches that `pick` chooses.

    One correction can call for another, where two counts had cancelled out.
    """
    found: dict[tuple[str, int], tuple[str, str]] = {}
    for _ in range(len(NODE_COUNTS + TASK_COUNTS)):
        places: dict[Place, str] = {}
        for flow in pick(Trace(texts, variables, size).flows()):
            places |= dict.fromkeys(flow.nnodes if size.is_new else (), "--nnodes") | flow.places
        if not places:
            break
        for place in sorted(places, key=lambda each: -each.start):
            text = texts[place.path]
            texts[place.path] = text[: place.start] + place.corrected + text[place.end :]
            written = place.written if place.written[0] in "$`" else f"${place.written}"
            found[place.path, text.count("\n", 0, place.start) + 1] = written, places[place]
        size = Size(size.nodes, size.spares, size.counts, size.is_hidden)
    return [
        Correction(path, line, count, reaches, texts[path].split("\n")[line - 1].strip())
        for (path, line), (count, reaches) in sorted(found.items())
    ]
