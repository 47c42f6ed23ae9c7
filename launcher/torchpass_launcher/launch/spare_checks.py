"""Refuses a launch whose spares would change what is trained, or would not be real."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
from msgspec.structs import replace

from torchpass_launcher.assignment import Assignment
from torchpass_launcher.config.command_line import CommandLine
from torchpass_launcher.config.settings import Settings
from torchpass_launcher.console import complain
from torchpass_launcher.errors import UsageError
from torchpass_launcher.launch.batch import counts
from torchpass_launcher.launch.batch.corrections import correct
from torchpass_launcher.launch.batch.counts import Flow, Trace
from torchpass_launcher.launch.batch.places import TASK_COUNTS, Size, counts_with_spares
from torchpass_launcher.launch.batch.values import UNKNOWN, Variables, as_number, untagged
from torchpass_launcher.launch.layout import lay_out
from torchpass_launcher.protocol.scheduler import SchedulerError
from torchpass_launcher.scheduler import options
from torchpass_launcher.scheduler.allocation import Allocation, asked_nodes, first_nodes
from torchpass_launcher.scheduler.jobs import read_batch_script, read_job, read_submit_line
from torchpass_launcher.wording import count

# Set by the site's plugin, where it has taken the spares out of the batch script's counts.
_HIDDEN_SPARES = "SLURM_TORCHPASS_SPARES"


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
    if command.spares or (command.nnodes and command.nnodes[0] > total):
        _refuse_dropped_nodes(allocation, total)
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
        if (doubt := launched.doubt(spares)) and assignment.node in ("", *assignment.watched[:1]):
            complain(
                f"{doubt}, so nothing has checked that no count with the spares in it reaches the training. "
                f"Where the script computes from $SLURM_NNODES or the list of hosts, subtract {spares}.",
                "warning",
            )
        for name in (name for flow in launched.flows(spares) for name in flow.copies if name in env):
            env[name] = str(assignment.slots)
    if not allocation.step and (hidden := as_number(env.get(_HIDDEN_SPARES, ""))) and "SLURM_GPUS" in env:
        # The launcher's srun inherits it, and runs on the spares too.
        env["SLURM_GPUS"] = re.sub(
            r"\b\d+(?=,|$)", lambda gpus: str(int(gpus[0]) * total // (total - hidden)), env["SLURM_GPUS"]
        )
    return assignment


class _Launched:
    """This call of torchpass-run, as the job's script shows it."""

    def __init__(self, allocation: Allocation, command: CommandLine, argv: Sequence[str]) -> None:
        self._job_id, self._command, self._argv = allocation.job_id, command, set(argv)
        self._nodes = len(first_nodes(os.environ))
        self._in_step = allocation.step is not None
        self._traces: dict[int, Trace] = {}

    def _trace(self, spares: int) -> Trace:
        if spares not in self._traces:
            script = _script(self._job_id)
            self._traces[spares] = Trace({"": script}, self._variables(script), self._size(spares))
        return self._traces[spares]

    def flows(self, spares: int) -> list[Flow]:
        return self._pick(self._trace(spares).flows())

    def doubt(self, spares: int) -> str:
        """Why the script could not be checked, if it could not."""
        trace = self._trace(spares)
        if trace.unread:
            return f"the batch script cannot be followed ({trace.unread})"
        if trace.reads_counts and not trace.flows():
            return "the batch script starts torchpass-run in a way that cannot be followed"
        is_unread = os.environ.get("ENVIRONMENT") == "BATCH" and not _script(self._job_id)
        return (
            "scontrol does not give the batch script here" if is_unread and not trace.size.is_hidden else ""
        )

    def refuse_flows(self, spares: int) -> None:
        if not (self._trace(spares).unread or any(flow.places for flow in self.flows(spares))):
            return
        script = _script(self._job_id)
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


@cache
def _selector(job_id: str) -> str:
    """Under a user's srun every node comes here, so Slurm is asked only about a job array."""
    return read_job(job_id).selector if "SLURM_ARRAY_JOB_ID" in os.environ else job_id


@cache
def _script(job_id: str) -> str:
    """The batch script, or else the shell script that this process runs under. Empty if there is neither."""
    with suppress(SchedulerError):
        if script := read_batch_script(_selector(job_id)):
            return script
    with suppress(psutil.Error):
        for parent in psutil.Process().parents():
            if parent.name() in ("salloc", "slurmstepd"):
                break
            program, *words = parent.cmdline() or [""]
            if program.endswith("sh") and words and not words[0].startswith("-"):
                return counts.read_shell_script(os.path.join(parent.cwd(), words[0])) or ""
    return ""


def _refuse_dropped_nodes(allocation: Allocation, total: int) -> None:
    """sbatch gives a job no more nodes than it has tasks."""
    if os.environ.get("ENVIRONMENT") != "BATCH":
        return
    asked = _directives(_script(allocation.job_id))
    if "ntasks" not in asked and (allocation.step or os.environ.get("SLURM_NTASKS") != str(total)):
        return
    with suppress(SchedulerError, ValueError):
        submitted = shlex.split(read_submit_line(_selector(allocation.job_id)))
        asked |= options.parse(submitted[1:], options.SBATCH)[0]
    nodes, tasks, per_node = (
        as_number(asked.get(name, "")) for name in ("nodes", "ntasks", "ntasks-per-node")
    )
    if nodes and tasks and nodes > total and tasks == total * (per_node or 1):
        raise UsageError(
            f"--ntasks={tasks} made sbatch lower --nodes={nodes} to {total}, so fewer nodes would train. "
            f"Write `#SBATCH --ntasks={tasks // total * nodes}`, or use --ntasks-per-node instead."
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
