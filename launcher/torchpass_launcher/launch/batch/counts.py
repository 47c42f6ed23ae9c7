"""Finds where a count that includes the spares, such as $SLURM_NNODES, flows into a training.

Each place that reads such a count gets a variable of its own, with a tag in its value. The tags that then
turn up in the training's arguments, environment or configuration file are the places to correct.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from torchpass_launcher.config.command_line import OUR_FLAGS, SWITCHES
from torchpass_launcher.launch.batch.launches import OURS, Launch, find_launches, possible_launches
from torchpass_launcher.launch.batch.places import (
    PICKING,
    Kind,
    Place,
    Size,
    assignment,
    find_places,
    sizes_srun,
)
from torchpass_launcher.launch.batch.programs import LARGEST_FILE, read_text, slurm_names_in
from torchpass_launcher.launch.batch.shell import Command, Statement
from torchpass_launcher.launch.batch.streams import (
    CONFIGURATION,
    EVALUATED,
    StreamingShell,
    configurations_in,
    file_key,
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

_MOST_PLACES = 1000
_SET_FOR_WORKERS = re.compile(r"(\w+_)?WORLD_SIZE|(LOCAL_|GROUP_)?RANK|MASTER_(ADDR|PORT)|(SLURM|PET)_\w+")
_OWN_WORLD_SIZES = ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE")
_FLAGS_OF_LAUNCHER = re.compile(
    r"--(nnodes|standalone|rdzv|num.machines|ntasks|nodes)|-[Nn]|(\S*/)?(srun|torch)"
)


@dataclass
class Flow:
    """What the counts lead to in one launch."""

    launch: Launch
    places: dict[Place, str] = field(default_factory=dict)
    """Each with the part of the training that it reaches."""
    nnodes: list[Place] = field(default_factory=list)
    copies: list[str] = field(default_factory=list)
    """Exported variables that only repeat the number of nodes, for --nnodes or srun."""
    host_lists: list[str] = field(default_factory=list)
    """Exported variables that have an entry for each host."""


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
        self.may_hide_counts = False
        """Whether that part may read counts itself."""
        variables = variables | {SHARE: f"{size.spares}/{size.nodes}"} | ({IS_NEW: ""} if size.is_new else {})
        shell = _TracingShell(variables, self, in_step=False)
        self._commands: list[Command] = []
        try:
            self._commands.extend(shell.read(shell.prepare("")))
        except RecursionError:
            self.unread, self.may_hide_counts = "it is nested too deeply", True
        self._functions = shell.functions

    @property
    def reads_counts(self) -> bool:
        return self.may_hide_counts or any(
            place.kind != "hosts"
            or not PICKING.search(self.texts.get(place.path, "")[place.end :].partition("\n")[0])
            for place in self._places
        )

    def flows(self) -> list[Flow]:
        ours = [each for each in find_launches(self._commands) if each.program == OURS]
        return [self._flow(each) for each in ours or possible_launches(self._commands, self._functions)]

    def marked(self, path: str, in_step: bool) -> tuple[str, Variables]:
        """The script with a variable in each place, and the values of those."""
        if path not in self._marked:
            text, pieces, done = self.texts[path], [], 0
            for match, total, kind, place in find_places(path, text, self.size):
                name, tag = f"COUNT{len(self._places)}__", self._add(place)
                self.values[name] = (UNKNOWN if kind in ("hosts", "numbers") else str(total)) + tag
                hidden = total - self.size.excess(total)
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
                f"$({name}=" in each or assignment(name, each) for each in self.texts.values()
            )
            if not is_set and re.search(rf"""(?m)^[^#\n]*["'${{.]{name}\b(?!.*\) *- *\w)""", text):
                setting = f"{name}=$(({name} - {self.size.excess(total)}))"
                advice = f"Start {program} with `{setting}` before its command"
                found += self._add(
                    Place(path, 0, 0, f"${name} in {program} or its modules", "", advice=advice)
                )
        if re.search(r"show\W+hostname", text) and not re.search(r"\[(?:0]|:)|\bhead\b", text):
            advice = f"Have {program} cut the spares off the end of that list, as with [:-{self.size.spares}]"
            found += self._add(Place(path, 0, 0, f"the list of hosts in {program}", "", "hosts", advice))
        return found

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
                is_copy = number == self.size.nodes and (is_nnodes or sizes_srun(name, self.texts[""]))
            if is_copy and tags(without_lists(value)):
                flow.copies.append(name)
            elif not (is_set_for_workers(name) or _is_for_launcher(value)):
                others = self._without_hosts(value)
                reached.append((others, f"the training's environment as {name}"))
                flow.host_lists += [name] * (list_tags(others) != list_tags(value))
        reached.append((launch.variables.get(EVALUATED, ""), "code that the script runs before the training"))
        reached += _files_read(launch, [*training, flags.get("accelerate-args", "")], [*environment.values()])
        for text, what in reached:
            for place in self._tagged(text):
                flow.places.setdefault(place, what)
        return flow

    def _without_hosts(self, value: str) -> str:
        """Scripts export the job's hosts to print them. The launcher takes the spares out of those."""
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
                    named = slurm_names_in(path)
                    self._trace.may_hide_counts |= any(
                        each in named for each in (*self._trace.size.counts, "hostname")
                    )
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


def _stand_in(name: str, written: str, kind: Kind) -> str:
    """What the marked script has in a place."""
    if kind == "variable":
        return name
    program = "seq " if written.startswith("seq") else "echo " if written.startswith("nodeset") else ""
    return f"{program}${{{name}}}"


def is_set_for_workers(name: str) -> bool:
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
