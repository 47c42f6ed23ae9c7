"""`doctor --fix`: the batch script that trains the same under torchpass-run, with a spare."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from torchpass_launcher.config.settings import Settings
from torchpass_launcher.doctor.findings import Finding, error, note
from torchpass_launcher.doctor.script import accelerate
from torchpass_launcher.doctor.script.checks import Script, check_srun, is_one_node_step
from torchpass_launcher.doctor.script.edits import BLANK, VALUE, CannotConvert, Edits
from torchpass_launcher.doctor.script.request import Request, number
from torchpass_launcher.errors import UsageError
from torchpass_launcher.launch.batch import counts
from torchpass_launcher.launch.batch.corrections import correct
from torchpass_launcher.launch.batch.launches import ACCELERATE, OURS, Launch
from torchpass_launcher.launch.batch.shell import Statement
from torchpass_launcher.launch.batch.values import UNKNOWN
from torchpass_launcher.scheduler import options
from torchpass_launcher.scheduler.options import DIRECTIVE, read_directives

_PYTHON = "python"
_INTERPRETER = rf"""(?:python[\d.]*|"?\$\{{?\w+}}?"?)(?:{BLANK}-u)?"""
_WRITTEN = {
    OURS: OURS,
    "torchrun": "torchrun",
    "torch.distributed.run": rf"{_INTERPRETER}{BLANK}-m{BLANK}torch\.distributed\.run",
    "torch.distributed.launch": rf"{_INTERPRETER}{BLANK}-m{BLANK}torch\.distributed\.launch",
    ACCELERATE: rf"accelerate(?:{BLANK}|-)launch|{_INTERPRETER}{BLANK}-m{BLANK}accelerate\.commands\.launch",
    _PYTHON: _INTERPRETER,
}
# The launcher's own srun sees to these.
_LAYOUT = frozenset(
    """nodes ntasks ntasks-per-node c cpus-per-task cpu-bind cpu_bind gres gpus gpus-per-node gpus-per-task
    gpu-bind jobid kill-on-bad-exit wait no-kill unbuffered""".split()  # noqa: SIM905
)
_USE_ENV = ("--use_env", "--use-env")
_SIZES = {"nodes": "N", "ntasks": "n", "gpus": "G"}


class Conversion:
    """`text` is the result. `findings` say what could not be converted."""

    def __init__(self, script: Script, settings: Settings, config: Mapping[str, str]) -> None:
        self._request, self._config = script.request, config
        self._added = script.added_spares(settings)
        self.findings: list[Finding] = []
        self.text = script.text if script.text.startswith("#!") else f"#!/bin/bash\n{script.text}"
        self._script = script.with_text(self.text)
        launches = self._script.launches(self._added) or list(self._plain_pythons())
        self._held = max((self._spares_in(each) for each in launches), default=0)
        lines = [self._request.lines.get(name, 0) for name in _SIZES]
        has_cover = self._held or self._request.uses_plugin or settings.spares.partition
        # A size that is given on sbatch's command line cannot be raised here.
        self._new = int(bool(launches and self._request.nodes and None not in lines and not has_cover))
        self._new *= _least_spares(self._request, settings)
        if not self._convert_launches(launches):
            self._new = 0
        self._correct_directives()
        self._correct_counts()

    def _plain_pythons(self) -> Iterator[Launch]:
        """`srun python train.py`, on all of the job's nodes."""
        for command in self._script.commands(self._added):
            words = [*command.outer, *command.words]
            names = [os.path.basename(word) for word in words]
            index = next((at for at, name in enumerate(names) if re.fullmatch(r"python[\d.]*", name)), 0)
            if "srun" in names[:index] and index >= len(command.outer):
                arguments = words[index + 1 + (words[index + 1 : index + 2] == ["-u"]) :]
                launch = Launch(command, _PYTHON, words[:index], arguments)
                is_script = arguments and (arguments[0] == "-m" or not arguments[0].startswith("-"))
                if is_script and self._covers_job(launch):
                    yield launch

    def _covers_job(self, launch: Launch) -> bool:
        nodes, srun = self._request.nodes or 1, launch.srun or {}
        return all((number(srun.get(name, "")) or nodes) >= nodes for name in ("nodes", "ntasks"))

    def _spares_in(self, launch: Launch) -> int:
        try:
            command, unknown = launch.parse()
        except UsageError:
            return 0
        if launch.program != OURS or (command.standalone and not command.spares):
            return 0
        if command.spares is not None or "nnodes" in unknown or not command.nnodes:
            return command.spares or 0
        return max((self._request.nodes or 0) - command.nnodes[0], 0)

    def _convert_launches(self, launches: list[Launch]) -> bool:
        """All or none, since the others would train on the new node."""
        edits = Edits(self.text)
        for launch in launches:
            try:
                self._convert(edits, launch)
            except (CannotConvert, UsageError) as reason:
                return self._give_up(launch, str(reason).removesuffix("."))
        converted = self._script.with_text(edits.result()).launches(self._added)
        for index, launch in enumerate(launches):
            same = converted[index] if len(converted) == len(launches) else None
            if not same or same.program != OURS or _training(same) != _training(launch):
                return self._give_up(
                    launch, "its command is put together in a way that the doctor cannot edit"
                )
        self.text = edits.result()
        return True

    def _give_up(self, launch: Launch, reason: str) -> bool:
        fix = (
            f"Write it by hand, as `{OURS} --spares 1 --nproc-per-node N SCRIPT`, and ask for one more node."
        )
        self.findings.append(error("launch", f"this launch is not converted: {reason}", fix, launch.line))
        return False

    def _convert(self, edits: Edits, launch: Launch) -> None:
        statement, nodes = launch.command.statement, self._request.nodes
        near = statement.starts[0]
        if launch.program == OURS and nodes != 1 and is_one_node_step(launch):
            self._new = 0
            return
        if nodes != 1 and (is_one_node_step(launch) or not self._covers_job(launch)):
            raise CannotConvert("its srun does not run on all of the job's nodes")
        program = edits.find(rf"(?<![\w.-])(?:{_WRITTEN[launch.program]})(?![\w./=-])", near)
        flags = [f"--spares {self._new}"] if self._new else []
        if launch.program == ACCELERATE:
            flags += accelerate.convert(edits, launch, near, nodes, self._request.gpus_per_node)
        elif launch.program == _PYTHON:
            flags += self._as_tasks(edits, launch)
        else:
            self._correct_flags(edits, launch, near)
        if launch.srun is not None:
            flags += self._convert_srun(edits, launch, program.start())
        edits.replace(*program.span(), " ".join([OURS, *flags]))

    def _correct_flags(self, edits: Edits, launch: Launch, near: int) -> None:
        def find(name: str, has_value: bool = True) -> re.Match[str]:
            rest = rf"(?:=|{BLANK}){VALUE}" if has_value else r"(?![\w-])"
            return edits.find(rf"(?<![\w-])--{name.replace('-', '[-_]')}{rest}", near)

        if launch.program == "torch.distributed.launch":
            kept = [each for each in launch.arguments if each not in _USE_ENV]
            if kept == launch.arguments:
                raise CannotConvert(
                    "without --use-env it gives the script --local-rank, which torchrun does not"
                )
            edits.remove(*find("use-env", has_value=False).span())
            launch = replace(launch, arguments=kept)
        (command, unknown), nodes = launch.parse(), self._request.nodes
        is_alone = command.standalone or command.rdzv_endpoint.endswith(":0")
        if launch.program != OURS and nodes and nodes > 1 and not unknown & {"nnodes", "script"}:
            least, most = command.nnodes or (1, 1)
            if launch.srun is None or is_alone or not least <= nodes <= most:
                raise CannotConvert(f"it does not train on all of the job's {nodes} nodes together")
        if command.standalone and (self._new or (command.spares and nodes != 1)):
            if (command.nnodes or (1, 1))[0] > 1 and self._new:
                raise CannotConvert("it simulates several nodes on one")
            edits.remove(*find("standalone", has_value=False).span())
        elif is_alone and self._new:
            edits.remove(*find("rdzv-endpoint").span())
        if command.spares == 0 and self._new:
            edits.remove(*find("spares").span())
        # torchrun takes all that come, up to the most of a range. torchpass-run trains on the least.
        if launch.program != OURS and command.nnodes and command.nnodes[0] != command.nnodes[1]:
            if not nodes:
                raise CannotConvert("--nnodes is a range, and the script does not say how many nodes it has")
            edits.replace(*find("nnodes").span(), f"--nnodes={nodes}")
        if self._new and "script" in unknown and not command.nnodes and launch.program == OURS:
            raise CannotConvert("its flags depend on what only the running script knows")

    def _as_tasks(self, edits: Edits, launch: Launch) -> list[str]:
        given, nodes = self._request.options | (launch.srun or {}), self._request.nodes
        tasks = number(given.get("ntasks", ""))
        per_node = number(given.get("ntasks-per-node", "" if "ntasks" in given else "1"))
        if tasks and nodes and tasks % nodes == 0:
            per_node = tasks // nodes
        if not per_node or launch.command.outer:
            raise CannotConvert("the number of its tasks on each node is not known, or each runs a shell")
        flags = ["--slurm-tasks", f"--nproc-per-node {per_node}"]
        gpus = number(given.get("gpus-per-task", "").rpartition(":")[2])
        if per_node > 1 and gpus and given.get("gpu-bind") != "none":
            if gpus > 1:
                raise CannotConvert("each of its tasks has several GPUs of its own")
            flags.append("--virtual-local-rank")
        cpus = number(given.get("cpus-per-task") or given.get("c", ""))
        if per_node > 1 and cpus and cpus > 1 and "OMP_NUM_THREADS" not in launch.variables:
            # torchrun's default is one thread, and the number of threads bears on the result.
            start = launch.command.statement.starts[0]
            start = edits.text.rfind("\n", 0, start) + 1
            edits.replace(start, start, f"export OMP_NUM_THREADS={cpus}\n")
        return flags

    def _convert_srun(self, edits: Edits, launch: Launch, program: int) -> list[str]:
        """Takes srun away where the launcher's own can do its work. Returns the flags to add."""
        statement, srun = launch.command.statement, launch.srun or {}
        hazards = [each for each in check_srun(launch, srun, self._config) if each.level != "ok"]
        index = next(
            (at for at, word in enumerate(statement.words) if os.path.basename(word) == "srun"), None
        )
        if launch.program == OURS and not (hazards or self._new):
            return []
        if index is None:
            raise CannotConvert("its srun is not written on that line")
        own, rest = _split_options(statement, index + 1, launch)
        wrapper = [each for each in launch.wrapper if not re.fullmatch(r"\S*python[\d.]*|-[um]", each)]
        is_written = rest < len(statement.words) and program >= statement.starts[rest]
        is_contained = wrapper or launch.command.outer or any(name.startswith("container") for name in srun)
        others = srun.keys() - _LAYOUT
        # The step's share of a node may decide how many workers there are.
        workers = counts.split_arguments(launch.arguments)[0].get("nproc-per-node")
        is_sizing = workers in ("gpu", "auto") and srun.keys() & {"gres", "gpus-per-node", "gpus-per-task"}
        if launch.program != _PYTHON and (is_contained or is_sizing or (others and not is_written)):
            for name, first, last in own:
                if name in ("kill-on-bad-exit", "wait", "no-kill"):
                    edits.remove(statement.starts[first], statement.starts[last] + len(statement.words[last]))
            added = ["--no-kill -K0 --wait=0"]
            if self._new and srun.keys() & {"nodes", "ntasks", UNKNOWN}:  # The last of each counts.
                added.append('--nodes="$SLURM_NNODES" --ntasks="$SLURM_NNODES"')
            edits.replace(statement.starts[rest], statement.starts[rest], " ".join(added) + " ")
            return []
        if not is_written and (others or wrapper):
            raise CannotConvert("its srun's options and its program are written in different places")
        end = max(at for at, start in enumerate(statement.starts) if start <= program) if is_written else rest
        kept = [
            word
            for name, first, last in own
            if name not in _LAYOUT
            for word in statement.words[first : last + 1]
        ]
        kept = [word for word in kept if others and word != "-u"] + statement.words[rest:end]
        edits.replace(statement.starts[index], statement.starts[end], "")
        # The shell fills in variables as before, and leaves the inner quotes for --srun-args to read.
        return ['--srun-args "{}"'.format(" ".join(kept).replace('"', '\\"'))] if kept else []

    def _correct_directives(self) -> None:
        request, nodes = self._request, self._request.nodes
        lines, wanted = self.text.split("\n"), dict[str, int]()
        if nodes and (self._new or self._held) and not request.uses_plugin:
            total, training = nodes + self._new, nodes - self._held
            wanted = {"nodes": total} if self._new else {}
            for name, asked in (("ntasks", request.count("ntasks")), ("gpus", request.total_gpus)):
                if asked and training > 0 and asked % training == 0 and (self._new or asked % nodes):
                    wanted[name] = asked // training * total
        directives, added = read_directives(self.text), []
        for name, value in wanted.items():
            line = self._script.request.lines.get(name)
            spelling = rf"((?:--{name}[= ]+|\s-[HOQsvW]*{_SIZES[name]} *)[\"']?(?:\w+:)?)\d+(?:-\d+)?"
            changed, found = (
                re.subn(spelling, rf"\g<1>{value}", lines[line - 1], count=1) if line else ("", 0)
            )
            if line and found:
                lines[line - 1] = changed
            else:
                added.append(f"--{name}={value}")
        added += _missing(request, self._config, (nodes or 2) + self._new > 1)
        after = max(directives, default=1)
        lines[after:after] = [f"{DIRECTIVE} {option}" for option in added]
        self.text = "\n".join(lines)
        if not (self._new or self._held or request.uses_plugin or self.findings) and not request.lines.get(
            "nodes"
        ):
            text = "no spare is added, since the script's #SBATCH lines do not give its number of nodes"
            self.findings.append(note("counts", text, "Ask sbatch for one more node, and add --spares 1."))

    def _correct_counts(self) -> None:
        converted, texts = self._script.with_text(self.text), {"": self.text}
        spares = self._new + self._held + self._added
        # A total that has just been raised counts the spare, even if it now equals the number of workers.
        launches = [] if self._new else converted.launches(self._added)
        if spares and (size := converted.size(self._added, spares, launches)):
            variables = converted.variables(self._added)
            correct(texts, variables, replace(size, is_new=bool(self._new)), lambda flows: flows)
        self.text = texts[""]


def _missing(request: Request, config: Mapping[str, str], has_peers: bool) -> Iterator[str]:
    if has_peers and not request.has_no_kill:
        yield "--no-kill"
    if config.get("JobRequeue") == "0" and "requeue" not in request.options:
        yield "--requeue"
    if not request.appends(config):
        yield "--open-mode=append"


def _split_options(
    statement: Statement, first: int, launch: Launch
) -> tuple[list[tuple[str, int, int]], int]:
    """srun's options as they are written, each with its first and last word; and the word after them."""
    words, found = statement.words, []
    while first < len(words):
        name = re.fullmatch(r'"?\$\{?(\w+)(?:\[[@*]])?}?"?', words[first])
        value = launch.variables.get(name[1], UNKNOWN).strip() if name else words[first]
        is_before_option = value == UNKNOWN and any(word[0] == "-" for word in words[first + 1 : first + 2])
        if value and not value.startswith("-") and not is_before_option:
            break
        given, rest = options.parse([words[first], "value"], options.SRUN)
        last = first + (not rest and not "".join(words[first + 1 : first + 2]).startswith("-"))
        found.append((UNKNOWN if name else next(iter(given), ""), first, last))
        first = last + 1
    return found, first


def _training(launch: Launch) -> list[str]:
    """The script and its arguments."""
    if launch.program == ACCELERATE:
        return accelerate.script_and_arguments(launch.arguments)
    return counts.split_arguments([each for each in launch.arguments if each not in _USE_ENV])[1]


def _least_spares(request: Request, settings: Settings) -> int:
    """One, or as many as make whole segments. 0 if the site does not allow that many."""
    nodes, segment = request.nodes or 0, request.count("segment") or 1
    least = 1 if nodes < segment else segment - nodes % segment
    return 0 if settings.spares.max is not None and least > settings.spares.max else least
