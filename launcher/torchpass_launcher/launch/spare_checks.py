"""Refuses a launch whose spares would change what is trained, or would not be real."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import psutil
from msgspec.structs import replace

from torchpass_launcher.assignment import Assignment
from torchpass_launcher.config.command_line import CommandLine
from torchpass_launcher.config.settings import Settings
from torchpass_launcher.errors import UsageError
from torchpass_launcher.launch import typed_commands
from torchpass_launcher.launch.batch import host_lists, source
from torchpass_launcher.launch.batch.corrections import correct
from torchpass_launcher.launch.batch.counts import Flow, Trace
from torchpass_launcher.launch.batch.places import TASK_COUNTS, Size, counts_with_spares
from torchpass_launcher.launch.batch.programs import passes_on
from torchpass_launcher.launch.batch.values import UNKNOWN, Variables, as_number, untagged
from torchpass_launcher.launch.layout import lay_out
from torchpass_launcher.protocol.scheduler import SchedulerError
from torchpass_launcher.scheduler import options
from torchpass_launcher.scheduler.allocation import Allocation, asked_nodes, first_nodes
from torchpass_launcher.scheduler.gpus import scale_total
from torchpass_launcher.scheduler.jobs import read_submit_line
from torchpass_launcher.wording import count

# Set by the site's plugin, where it has taken the spares out of the batch script's counts.
_HIDDEN_SPARES = "SLURM_TORCHPASS_SPARES"
_NO_SCRIPT = "scontrol does not give the batch script here, so its counts cannot be checked for the spares."


def lay_out_checked(
    command: CommandLine, settings: Settings, allocation: Allocation | None, argv: Sequence[str]
) -> Assignment:
    """`lay_out`, after a look at the batch script. It also corrects counts in the environment."""
    env = os.environ
    if not allocation:
        assignment = lay_out(command, settings, None, env)
        if (
            assignment.scheduler == "local"
            and command.spares
            and not command.standalone
            and _lost_variables()
        ):
            raise UsageError(
                "this is a Slurm job, but its SLURM_* variables are gone, so each node would train alone. "
                "Take --cleanenv, --containall or `env -i` off the command that starts torchpass-run."
            )
        return assignment

    total, launched = len(first_nodes(env)), _Launched(allocation, command, argv)
    is_batch = env.get("ENVIRONMENT") == "BATCH"
    if is_batch and (command.spares or (command.nnodes and command.nnodes[0] > total)):
        _refuse_dropped_nodes(allocation, command, launched.script, total)
    named = command.spares or 0
    is_all_nodes = 0 < named < total and command.nnodes == (total, total) and not asked_nodes(env)
    if is_all_nodes and any(flow.nnodes for flow in launched.flows(named)):
        command = replace(command, nnodes=(total - named,) * 2)  # --nnodes $SLURM_NNODES --spares 1
    assignment = lay_out(command, settings, allocation, env)
    spares = total - assignment.slots
    is_whole_job = assignment.scheduler == "slurm" and len(assignment.nodes or ()) == len(
        allocation.job_nodes
    )
    if spares > 0 and (command.spares or is_whole_job or asked_nodes(env)):
        launched.refuse_flows(spares)
        launched.refuse_counting_parents(spares)
        if is_batch and not source.batch_script(allocation.job_id):
            if not allocation.step and not launched.script:
                raise UsageError(f"{_NO_SCRIPT} Start the job again when `scontrol` answers.")
            if allocation.step and assignment.node in assignment.watched[:1]:
                assignment = replace(assignment, problem=_unseen_by_others(allocation, command, argv, spares))
        flows = launched.flows(spares)
        if not (is_batch or source.batch_script(allocation.job_id)):
            for text in source.parent_commands():
                (outer := _Launched(allocation, command, argv, text)).refuse_flows(spares)
                flows += outer.flows(spares)
            if not allocation.step:
                if problem := typed_commands.problem(allocation, argv, total, spares):
                    raise UsageError(problem)
            elif assignment.node in assignment.watched[:1]:
                assignment = replace(
                    assignment, problem=typed_commands.problem(allocation, argv, total, spares)
                )
        for name in {name for flow in flows for name in flow.copies} & env.keys():
            env[name] = str(assignment.slots)
        lists = {name for flow in flows for name in flow.host_lists}
        env.update(host_lists.without_spares(env, lists, spares))
        host_lists.refuse_in_arguments(env, argv)
    if not allocation.step and (hidden := as_number(env.get(_HIDDEN_SPARES, ""))) and "SLURM_GPUS" in env:
        # The launcher's srun inherits it, and runs on the spares too.
        env["SLURM_GPUS"] = scale_total(env["SLURM_GPUS"], total, total - hidden)
    return assignment


class _Launched:
    """This call of torchpass-run, as the job's script shows it."""

    def __init__(
        self, allocation: Allocation, command: CommandLine, argv: Sequence[str], script: str = ""
    ) -> None:
        self._job_id, self._command, self._argv = allocation.job_id, command, set(argv)
        self._nodes = len(first_nodes(os.environ))
        self._in_step = allocation.step is not None
        self._traces: dict[int, Trace] = {}
        self._given = script

    @cached_property
    def script(self) -> str:
        """Every node of a step must come to the same one, since it decides what they correct."""
        return (
            self._given
            or source.batch_script(self._job_id)
            or ("" if self._in_step else source.running_batch_script(self._job_id))
            or source.parent_script()
        )

    def _trace(self, spares: int) -> Trace:
        if spares not in self._traces:
            script = self.script
            self._traces[spares] = Trace({"": script}, self._variables(script), self._size(spares))
        return self._traces[spares]

    def flows(self, spares: int) -> list[Flow]:
        return self._pick(self._trace(spares).flows())

    def refuse_flows(self, spares: int) -> None:
        if not (self._trace(spares).unread or any(flow.places for flow in self.flows(spares))):
            return
        script = self.script
        if found := correct({"": script}, self._variables(script), self._size(spares), self._pick):
            lines = "; and ".join(
                f"line {each.line} of {each.path or 'the batch script'} as: {each.corrected}"
                for each in found
                if each.corrected
            )
            ways = [f"{each.advice}." for each in found if each.advice] + [f"Write {lines}"] * bool(lines)
            raise UsageError(
                f"{found[0].problem}, so the result {'would' if lines else 'could'} differ from that of "
                f"{count(self._nodes - spares, 'node')}. {' '.join(ways)}"
            )

    def refuse_counting_parents(self, spares: int) -> None:
        """A program between the batch script and the launcher may look a count up by itself."""
        size = self._size(spares)
        for path, text in source.parent_programs() if self._in_step or not size.is_hidden else ():
            for name, total in size.counts.items():
                if passes_on(name, text):
                    raise UsageError(
                        f"{path} reads ${name}, which counts the spares too, so the result could differ from "
                        f"that of {count(self._nodes - spares, 'node')}. Subtract {size.excess(total)} there."
                    )

    def _size(self, spares: int) -> Size:
        env = dict(os.environ)
        hidden = as_number(env.get(_HIDDEN_SPARES, "")) or 0
        for name in TASK_COUNTS if hidden and not self._in_step else ():
            env.pop(name, None)
        workers = as_number(self._command.nproc_per_node)
        return Size(self._nodes, spares, counts_with_spares(env, self._nodes, spares, workers), hidden > 0)

    def _variables(self, script: str) -> Variables:
        """As at the script's start: what it may have exported since is left out."""
        own = set(re.findall(r"\w+", " ".join(re.findall(r"\bexport\b.*", re.sub(r"\$\{?\w+", "", script)))))
        inherited = {name: text for name, text in os.environ.items() if name not in own}
        unset = dict.fromkeys(("SLURM_TORCHPASS_NODES", *TASK_COUNTS), "")
        return unset | inherited | {"PWD": _first_directory(script)}

    def _pick(self, flows: list[Flow]) -> list[Flow]:
        """A script may hold several launches. This is the one whose words fit best."""
        if not all(flow.launch.program for flow in flows):
            return flows

        def misfit(flow: Flow) -> int:
            words = {untagged(word) for word in flow.launch.arguments if UNKNOWN not in word}
            return len(words - self._argv) - len(words & self._argv)

        best = min(map(misfit, flows), default=0)
        return [flow for flow in flows if misfit(flow) == best]


def _first_directory(script: str) -> str:
    return os.path.join(os.environ.get("SLURM_SUBMIT_DIR", ""), _directives(script).get("chdir", ""))


def _directives(script: str) -> dict[str, str]:
    lines = options.read_directives(script).values()
    return {name: text for words in lines for name, text in options.parse(words, options.SBATCH)[0].items()}


def _unseen_by_others(allocation: Allocation, command: CommandLine, argv: Sequence[str], spares: int) -> str:
    """Why the job must not start, in a step whose nodes cannot get the batch script from Slurm."""
    way_out = f"Put `export {source.VARIABLE}=PATH` into it, with a path to it that every node can read."
    if not (script := source.running_batch_script(allocation.job_id)):
        return f"{_NO_SCRIPT} {way_out}"
    launched = _Launched(allocation, command, argv, script)
    try:
        launched.refuse_flows(spares)
    except UsageError as error:
        return str(error)
    if names := [name for flow in launched.flows(spares) for name in (*flow.copies, *flow.host_lists)]:
        return f"{names[0]} counts the spares too, and each node needs the batch script to mend it. {way_out}"
    return ""


def _refuse_dropped_nodes(allocation: Allocation, command: CommandLine, script: str, total: int) -> None:
    """sbatch gives a job no more nodes than it has tasks."""
    asked = _directives(script)
    if "ntasks" not in asked and (allocation.step or os.environ.get("SLURM_NTASKS") != str(total)):
        return
    submitted = []
    with suppress(SchedulerError, ValueError):
        submitted = shlex.split(read_submit_line(source.selector(allocation.job_id)))
    asked |= options.parse(submitted[1:], options.SBATCH)[0]
    is_inferred = not (submitted or command.nnodes or asked.keys() & {"ntasks", "ntasks-per-node"})
    if is_inferred:  # Only sbatch's command line can have set SLURM_NTASKS, and Slurm does not show that.
        asked["ntasks"] = str(total)
    nodes, tasks, per_node = (
        as_number(asked.get(name, "")) for name in ("nodes", "ntasks", "ntasks-per-node")
    )
    if nodes and tasks and nodes > total and tasks == total * (per_node or 1):
        raise UsageError(
            f"--ntasks={tasks} made sbatch lower --nodes={nodes} to {total}, so fewer nodes would train. "
            f"Write `#SBATCH --ntasks={tasks // total * nodes}`, or use --ntasks-per-node instead."
            + f" If you meant {count(total, 'node')}, give torchpass-run --nnodes."
            * is_inferred
        )


def _lost_variables(env: Mapping[str, str] = os.environ) -> bool:
    """Whether this process runs in a Slurm job whose variables a wrapper has removed."""
    if any(name.startswith("SLURM_") for name in env):
        return False
    with suppress(OSError):  # A container may hide its parents, but seldom its control group.
        if re.search(r"slurm.*/job_\d+/", Path("/proc/self/cgroup").read_text()):
            return True
    with suppress(psutil.Error):
        return any(parent.name() == "slurmstepd" for parent in psutil.Process().parents())
    return False
