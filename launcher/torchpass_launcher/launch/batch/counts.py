"""Finds where a count that includes the spares, such as $SLURM_NNODES, flows into a training.

Each place that reads such a count gets a variable of its own, with a tag in its value. The tags that then
turn up in the training's arguments, environment or configuration file are the places to correct.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Literal

from torchpass_launcher.config.command_line import OUR_FLAGS, SWITCHES
from torchpass_launcher.launch.batch.launches import OURS, Launch, find_launches
from torchpass_launcher.launch.batch.shell import Command, Statement, statements, substitution_around
from torchpass_launcher.launch.batch.streams import (
    CONFIGURATION,
    EVALUATED,
    LARGEST_FILE,
    StreamingShell,
    configurations_in,
    file_key,
    read_text,
    written_files,
)
from torchpass_launcher.launch.batch.values import (
    FIRST_LIST_TAG,
    FIRST_TAG,
    IS_NEW,
    SHARE,
    UNKNOWN,
    Variables,
    as_number,
    counted,
    list_tags,
    tags,
    untagged,
    without_lists,
)

NODE_COUNTS = ("SLURM_NNODES", "SLURM_JOB_NUM_NODES")
TASK_COUNTS = ("SLURM_NTASKS", "SLURM_NPROCS")
_STEP_COUNTS = {"SLURM_STEP_NUM_NODES": "SLURM_NNODES", "SLURM_STEP_NUM_TASKS": "SLURM_NTASKS"}
_GPUS = "SLURM_GPUS"

_MOST_PLACES = 1000
_MOST_ROUNDS = 6
_SET_FOR_WORKERS = re.compile(r"(\w+_)?WORLD_SIZE|(LOCAL_|GROUP_)?RANK|MASTER_(ADDR|PORT)|(SLURM|PET)_\w+")
_OWN_WORLD_SIZES = ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE")
_FLAGS_OF_LAUNCHER = re.compile(
    r"--(nnodes|standalone|rdzv|num.machines|ntasks|nodes)|-[Nn]|(\S*/)?(srun|torch)"
)
_LISTING = r"show hostname|nodeset -[ec]|srun\b[^|;]*\bhostname\b|squeue\b[^|;]*%D|sinfo\b[^|;]*NODELIST"
_ARGUMENT = r"\\?\$(?:\w+|\{(?:[^{}\n]|\{\w+})*}|\([^()\n]*\))"
_LISTER = r"\b(?:scontrol +show +hostnames?|nodeset +-e|hostlist +-e)\b"
_HOSTS = rf'{_LISTER}(?:[ =]+(?:{_ARGUMENT}|\\?"{_ARGUMENT}\\?"))?'
_ALL_OF_THEM = r"""(?: *\| *head +-n? *("?)\$\{?SLURM_(?:NNODES|JOB_NUM_NODES)}?\1)?"""
_ON_EACH_NODE = r"\bsrun(?: +(?!-w|--nodelist|(?:-[Nn]|--nodes=|--ntasks=)1\b)-[^\s|;)`]+)*"
_OWN_NAME = r"hostname(?: +-[\w-]+)*|(?:ba)?sh +-c +'echo [^';&\n]*(?:hostname|HOSTNAME|NODENAME)[^';&\n]*'"
_STEP_HOSTS = rf"{_ON_EACH_NODE} +(?:{_OWN_NAME})"
_LOOKUP = re.compile(r"""(?:environ\[|environ\.get\(|getenv\(|ENV[{[])\\?["']?$""")
_CUT = r" *\| *head +-n *-(\d{1,9})"
_COMMAND_END = r"""(?=["']| *(?:[|>)`;&#\n]|2>|$))"""
_PICKING = re.compile(r"\b(?:head|tail|grep|sed|awk|cut)\b|-w\b.*hostname")
_COUNTER = r"\b(?:wc +-[lw]|nodeset +-c|squeue)\b"
_WORD_COUNT = rf"\$\((?:[^()\n]|\([^()\n]*\))*{_COUNTER}[^()\n]*\)|`[^`\n]*{_COUNTER}[^`\n]*`"

Kind = Literal["variable", "length", "hosts", "numbers"]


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
    kind: Kind = "variable"
    advice: str = ""
    """The way out, where no corrected line can be given."""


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
    problem: str
    corrected: str = ""
    advice: str = ""
    """The way out, where there is no corrected line."""


class Trace:
    """One reading of a script, and of the scripts that it calls. `texts` are by path, and "" is the first."""

    def __init__(self, texts: dict[str, str], variables: Variables, size: Size) -> None:
        self.texts, self.size = texts, size
        self._places: list[Place] = []
        self.values: Variables = {}
        """Of the places' own variables, where they count the spares."""
        self._top_values: Variables = {}
        self._marked: dict[str, str] = {}
        self.unread = ""
        """Why a part of the script was not read, if one was not."""
        variables = variables | {SHARE: f"{size.spares}/{size.nodes}"} | ({IS_NEW: ""} if size.is_new else {})
        shell = _TracingShell(variables, self, in_step=False)
        self._commands: list[Command] = []
        try:
            self._commands.extend(shell.read(shell.prepare("")))
        except RecursionError:
            self.unread = "it is nested too deeply"

    @property
    def reads_counts(self) -> bool:
        return any(place.kind != "hosts" for place in self._places) or any(
            not _PICKING.search(self.texts.get(place.path, "")[place.end :].partition("\n")[0])
            for place in self._places
        )

    def flows(self) -> list[Flow]:
        return [self._flow(each) for each in find_launches(self._commands) if each.program == OURS]

    def marked(self, path: str, in_step: bool) -> tuple[str, Variables]:
        """The script with a variable in each place, and the values of those."""
        if path not in self._marked:
            text, pieces, done = self.texts[path], [], 0
            for match, total, kind in sorted(self._find(text), key=lambda found: found[0].start()):
                if match.start() < done:
                    continue
                name, tag = f"COUNT{len(self._places)}__", self._add(self._place(path, match, total, kind))
                self.values[name] = (UNKNOWN if kind in ("hosts", "numbers") else str(total)) + tag
                hidden = total - self._excess(total)
                is_hidden = self.size.is_hidden and kind == "variable"
                self._top_values[name] = str(hidden) if is_hidden else self.values[name]
                pieces += [text[done : match.start()], _stand_in(name, match[0], kind)]
                done = match.end()
            self._marked[path] = "".join([*pieces, text[done:]])
        return self._marked[path], self.values if in_step else self._top_values

    def _add(self, place: Place) -> str:
        """Returns its tag."""
        if len(self._places) >= _MOST_PLACES:
            self.unread = f"it reads such counts in more than {_MOST_PLACES} places"
            return ""
        self._places.append(place)
        return chr(
            (FIRST_LIST_TAG if place.kind in ("hosts", "numbers") else FIRST_TAG) + len(self._places) - 1
        )

    def looked_up(self, path: str, text: str, command: str, in_step: bool) -> str:
        """The tags of the counts that another program takes from its environment, or from scontrol."""
        found, program = "", os.path.basename(path)
        for name, total in self.size.counts.items() if in_step or not self.size.is_hidden else ():
            is_set = f"{name}=" in command or any(
                f"$({name}=" in each or _assignment(name, each) for each in self.texts.values()
            )
            if not is_set and re.search(rf"""(?m)^[^#\n]*["'${{.]{name}\b(?!.*\) *- *\w)""", text):
                advice = (
                    f"Start {program} with `{name}=$(({name} - {self._excess(total)}))` before its command"
                )
                found += self._add(Place(path, 0, 0, f"${name} in {program}", "", advice=advice))
        if re.search(r"show\W+hostname", text) and not re.search(r"\[(?:0]|:)|\bhead\b", text):
            advice = f"Have {program} cut the spares off the end of that list, as with [:-{self.size.spares}]"
            found += self._add(Place(path, 0, 0, f"the list of hosts in {program}", "", "hosts", advice))
        return found

    def _find(self, text: str) -> Iterator[tuple[re.Match[str], int, Kind]]:
        """Each place, and the count there."""
        counts = dict(self.size.counts)
        counts |= {name: counts.get(same, self.size.nodes) for name, same in _STEP_COUNTS.items()}
        for copy, name in re.findall(r"\b(\w+)=\"?\$\{?(\w+)}?\"?(?=[\s;]|$)", text):
            # A copy may have to keep the spares, for srun or to subtract them. Then its uses are corrected.
            is_needed = _sizes_srun(copy, text) or re.search(rf"\b{copy}}}? *- *[\w$]+ *\)", text)
            is_set_once = len(re.findall(rf"\b{copy}=", text)) == 1
            if name in counts and is_needed and is_set_once and not self.size.is_new:
                counts[copy] = counts[name]
        for name, total in counts.items():
            own = _assignment(name, text) if name in self.size.counts else None
            # Here the subtraction is for counting from 0, not for the spares.
            less_one = rf"\$?\{{?{name}}}? *- *1"
            from_zero = re.compile(
                rf"\bseq +0 +\$\(\( *{less_one} *\)\){_COMMAND_END}|(?<=0;) *\w+ *<= *{less_one}(?= *;)"
            )
            for match in () if own or self.size.is_hidden or self.size.is_new else from_zero.finditer(text):
                yield match, total, "numbers"
            for match in re.compile(rf"\b{name}\b(?!=[^=])").finditer(
                text, 0, own.end() if own else len(text)
            ):
                reader = _reader_by_name(match)
                is_lookup = _LOOKUP.search(text[max(match.start() - 16, 0) : match.start()])
                if not (reader[0].startswith(f"$({name}=") if reader else is_lookup):
                    yield match, total, "variable"
        lists = _node_lists(text)
        for match in re.finditer(rf"{_WORD_COUNT}|\$\{{#\w+\[[@*]]}}", text):
            if re.search(lists, match[0]) and not _PICKING.search(match[0]):
                yield match, self.size.nodes, "length"
        hosts = _HOSTS + ("" if self.size.is_hidden or self.size.is_new else _ALL_OF_THEM)
        for match in re.finditer(rf"(?:{hosts}|{_STEP_HOSTS})(?:{_CUT})?{_COMMAND_END}", text):
            if not (cut := re.search(_CUT, match[0])) or int(cut[1]) < self.size.spares:
                yield match, self.size.nodes, "hosts"

    def _excess(self, total: int) -> int:
        return int(total * Fraction(self.size.spares, self.size.nodes))

    def _place(self, path: str, match: re.Match[str], total: int, kind: Kind) -> Place:
        text, (start, end), is_variable = match.string, match.span(), kind == "variable"
        if kind in ("hosts", "numbers"):
            shorter = f"{re.sub(_CUT, '', match[0])} | head -n -{self._excess(total)}"
            if "<=" in match[0]:
                shorter = f"{match[0][:-1]}{1 + self._excess(total)}"
            # Its length may have the spares subtracted already, and not all print a host a line.
            is_measured = not self.size.is_new and any(each == "length" for *_, each in self._find(text))
            advice = f"Compute that from $((SLURM_NNODES - {self.size.spares})) instead"
            is_safe = not (is_measured or match[0].startswith(("srun", "nodeset")))
            return Place(path, start, end, f"`{match[0].strip()}`", shorter, kind, "" if is_safe else advice)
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
        numbers = (ord(tag) - FIRST_TAG for tag in counted(text))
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
            is_nnodes = value == flags.get("nnodes")
            if (number := as_number(value)) is None:  # Such as a loop's counter.
                given_as = rf"--nnodes[= ]+\"?\$\{{?{re.escape(name)}\b"
                is_copy = is_nnodes and bool(re.search(given_as, self.texts[""]))
            else:
                is_copy = number == self.size.nodes and (is_nnodes or _sizes_srun(name, self.texts[""]))
            if is_copy and tags(without_lists(value)):
                flow.copies.append(name)
            elif not (_is_set_for_workers(name) or _is_for_launcher(value)):
                reached.append((self._without_hosts(value), f"the training's environment as {name}"))
        reached.append((launch.variables.get(EVALUATED, ""), "code that the script runs before the training"))
        reached += _files_read(launch, [*training, flags.get("accelerate-args", "")], [*environment.values()])
        for text, what in reached:
            for place in self._tagged(text):
                flow.places.setdefault(place, what)
        return flow

    def _without_hosts(self, value: str) -> str:
        """Scripts export the job's hosts to print them. Like $SLURM_JOB_NODELIST, that is no count."""
        others = (tag for tag in list_tags(value) if all(each.kind != "hosts" for each in self._tagged(tag)))
        return without_lists(value) + "".join(others)


class _TracingShell(StreamingShell):
    """Keeps the last value that a variable may have, with the tags of all the others."""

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
        if (text := self.generated(path)) is not None:
            return text
        if UNKNOWN in path:  # As in `source "$(dirname "$0")/common.sh"`.
            near = [
                *map(os.path.dirname, filter(os.path.isfile, self._calls[::-1])),
                self.variables.get("PWD", ""),
            ]
            guesses = (os.path.join(each, path.rpartition(UNKNOWN)[2].lstrip("/")) for each in near)
            path = next(filter(os.path.isfile, guesses), path)
        if path not in self._trace.texts:
            if (text := read_shell_script(path)) is None:
                return None
            if len(text) > LARGEST_FILE:
                if text.startswith("#!") or path.endswith("sh"):
                    self.give_up(f"{path} is longer than {LARGEST_FILE >> 10} KiB")
                return None
            self._trace.texts[path] = text
        return self.prepare(path, in_step)

    def child(self, variables: Variables, in_step: bool) -> StreamingShell:
        return _TracingShell(variables, self._trace, in_step or self._in_step)

    def looked_up(self, path: str, text: str, statement: Statement) -> str:
        return self._trace.looked_up(path, text, " ".join(statement.words), self._in_step)

    def give_up(self, reason: str) -> None:
        self._trace.unread = reason


def read_shell_script(path: str) -> str | None:
    """None if it is none, or is torchpass-run itself."""
    if os.path.basename(path) == OURS or (text := read_text(path)) is None:
        return None
    is_shell = re.match(r"#!.*sh\b", text) or (text[:2] != "#!" and not CONFIGURATION.search(path))
    return text if is_shell else None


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


def _stand_in(name: str, written: str, kind: Kind) -> str:
    """What the marked script has in a place."""
    if kind == "variable":
        return name
    program = "seq " if written.startswith("seq") else "echo " if written.startswith("nodeset") else ""
    return f"{program}${{{name}}}"


def _assignment(name: str, text: str) -> re.Match[str] | None:
    """The first line that sets the variable for the rest of the script, and not for one command."""
    for line in re.finditer(rf"(?m)^[ \t]*(?:export +)?{name}=.*", text):
        words = statements(line[0])[0].words
        if words[0] == "export" or len(words) == 1:
            return line
    return None


def _sizes_srun(name: str, text: str) -> bool:
    return bool(re.search(rf"(?<![\w-])(?:--nodes|--ntasks|-[Nn])[= ]*\"?\$\{{?{re.escape(name)}\b", text))


def _is_set_for_workers(name: str) -> bool:
    return name in _OWN_WORLD_SIZES or bool(_SET_FOR_WORKERS.fullmatch(name) and "WORLD_SIZE" not in name)


def _is_for_launcher(value: str) -> bool:
    """Whether a variable holds a command, or flags for one. Those are judged where they are used."""
    return any(_FLAGS_OF_LAUNCHER.match(word) for word in value.split()) and bool(re.search(r"\s|^-", value))


def _files_read(launch: Launch, arguments: list[str], environment: list[str]) -> Iterator[tuple[str, str]]:
    """What the script has put into the files that the training is given, or that its source names."""
    held = {key: text for key, text in written_files(launch.variables).items() if tags(text)}
    names = [word.rpartition("=")[2].removeprefix("@") for word in arguments]
    names += [match[0] for value in environment if (match := CONFIGURATION.search(value))]
    if held and arguments[0].endswith(".py"):
        names += configurations_in(
            read_text(os.path.join(launch.variables.get("PWD", ""), arguments[0])) or ""
        )
    for value in re.findall(r"(?<!\S)--\S*conf[^\s=]*[= ](\S+)", " ".join(arguments)):
        start = file_key(value, launch.variables)  # A directory, or a name without its ending.
        paths = (key for key in held if start and key.startswith((f"{start}/", f"{start}.")))
        names += [value + key.removeprefix(start) for key in paths if CONFIGURATION.search(key)]
    for name in names:
        if text := held.get(file_key(name, launch.variables)):
            yield text, f"the training's {os.path.basename(untagged(name).rstrip('/')).replace(UNKNOWN, '*')}"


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
    found: dict[tuple[str, int], str] = {}
    advised: list[Correction] = []
    for _ in range(_MOST_ROUNDS):
        trace, places = Trace(texts, variables, size), dict[Place, str]()
        for flow in pick(trace.flows()):
            places |= dict.fromkeys(flow.nnodes if size.is_new else (), "--nnodes") | flow.places
        advised = [
            Correction("", 0, _problem(*each), advice=each[0].advice)
            for each in places.items()
            if each[0].advice
        ]
        if trace.unread and trace.reads_counts:
            problem = (
                f"the script reads a count that includes the spares, and cannot be followed: {trace.unread}"
            )
            advised.append(
                Correction(
                    "", 0, problem, advice="Simplify it, or write the numbers out in place of Slurm's counts"
                )
            )
        if not (editable := [each for each in places if not each.advice]):
            break
        # A shorter list corrects its length too, so lists come first.
        lists = [each for each in editable if each.kind in ("hosts", "numbers")]
        for place in sorted(lists or editable, key=lambda each: -each.start):
            text = texts[place.path]
            texts[place.path] = text[: place.start] + place.corrected + text[place.end :]
            found[place.path, text.count("\n", 0, place.start) + 1] = _problem(place, places[place])
        size = replace(size, is_new=size.is_new and bool(lists))
    return [
        Correction(path, line, problem, texts[path].split("\n")[line - 1].strip())
        for (path, line), problem in sorted(found.items())
    ] + list(dict.fromkeys(advised))


def _problem(place: Place, reaches: str) -> str:
    count = f"${place.written}" if place.written.isidentifier() else place.written
    return f"{count} counts the spares too, and flows into {reaches}"
