"""The `srun` that starts the agents, one task a node: the launcher's own, or the user's."""

import os
import signal
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import psutil

from torchpass_launcher.assignment import HeldGpus
from torchpass_launcher.protocol.scheduler import SchedulerError
from torchpass_launcher.scheduler import commands, gpus, options
from torchpass_launcher.scheduler.allocation import Allocation, first_nodes, read_variable
from torchpass_launcher.scheduler.hostlist import expand_counts
from torchpass_launcher.scheduler.jobs import read_job
from torchpass_launcher.scheduler.options import endings_of

_FIX = "Give it --no-kill -K0 --wait=0"
_TIME_FOR_OTHER_TASKS = 3.0
AGENT_CODE = "from torchpass_launcher.launch.main import main; main()"

# srun takes these for options. They describe the tasks that the job was sized for, or an enclosing step.
_TASK_LAYOUT_PREFIXES = (
    "SLURM_CPU_BIND",
    "SLURM_CPUS_PER_",
    "SLURM_DISTRIBUTION",
    "SLURM_EXACT",
    "SLURM_EXCLUSIVE",
    "SLURM_GPU_BIND",
    "SLURM_GPUS_PER_TASK",
    "SLURM_MEM_BIND",
    "SLURM_NPROCS",
    "SLURM_NTASKS",
    "SLURM_OVERCOMMIT",
    "SLURM_PTY_",
    "SLURM_TRES_BIND",
    "SLURM_TRES_PER_TASK",
    "SRUN_CPUS_PER_TASK",
)
_THREAD_LIMITS = ("SLURM_HINT", "SLURM_NTASKS_PER_CORE", "SLURM_THREADS_PER_CORE")


class Hazards(NamedTuple):
    """Each is empty if the step would live on."""

    of_exit: str | None = ""
    """None on any node but srun's own, which alone sees its arguments."""
    of_loss: str = ""


class _Srun(NamedTuple):
    pid: int
    arguments: list[str]


def hazards(env: Mapping[str, str]) -> Hazards:
    """Whether the user's own `srun` lives on when a task ends, or a node dies."""
    if not (srun := _own_srun(env)):
        return Hazards(None)
    given = options.parse(srun.arguments[1:], options.SRUN)[0]
    has_no_kill, (kills, _), (wait, _) = endings_of(given, env, _site_config())
    of_exit = "" if wait == "0" else f"srun would end the job {wait} s after any task exits. {_FIX}"
    ends_all = not has_no_kill or kills != "0"
    return Hazards(of_exit, f"srun would kill every task. {_FIX}" if ends_all else of_exit)


def end_own_srun(env: Mapping[str, str]) -> None:
    """For the last moment of the step's last task: srun kills those that still run, and reports them.

    Nobody tells srun of a dead node that has been handed back, so it would wait for that node for ever.
    """
    if srun := _own_srun(env):
        time.sleep(_TIME_FOR_OTHER_TASKS)
        with suppress(OSError):
            os.kill(srun.pid, signal.SIGTERM)


def _own_srun(env: Mapping[str, str]) -> _Srun | None:
    """A job may have several sruns. This step's listens on the port that its tasks are told."""
    with suppress(psutil.Error, OSError):
        for entry in psutil.net_connections("tcp"):
            port = entry.laddr.port if entry.laddr and entry.status == psutil.CONN_LISTEN else None
            if entry.pid and port and str(port) == env.get("SLURM_SRUN_COMM_PORT"):
                process = psutil.Process(entry.pid)
                if process.name() == "srun" and process.environ().get("SLURM_JOB_ID") == env["SLURM_JOB_ID"]:
                    return _Srun(entry.pid, process.cmdline())
    return None


def _site_config() -> dict[str, str]:
    """Without the units."""
    with suppress(SchedulerError):
        return {name: text.partition(" ")[0] for name, text in commands.site_config().items()}
    return {}


def srun_command(
    allocation: Allocation,
    env: Mapping[str, str],
    extra_args: list[str],
    command: list[str],
    held: HeldGpus | None = None,
) -> tuple[list[str], dict[str, str]]:
    """The arguments and the environment that run `command` once on each of `allocation.job_nodes`.

    `env` is the job's own, even if `job_nodes` has shrunk since. `extra_args` stand last, so they can
    override an option or end in a wrapper. Output is passed on a line at a time: --unbuffered would give
    the tasks a terminal, and mix different nodes' lines.
    """
    nodes = allocation.job_nodes
    step_env = {name: value for name, value in env.items() if not name.startswith(_TASK_LAYOUT_PREFIXES)}
    options = [f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}", "--ntasks-per-node=1"]
    # --no-kill alone does not override a site's KillOnBadExit and WaitTime.
    options += ["--no-kill", "-K0", "--wait=0"]
    # A site's OOMKillStep would end every node's task for one worker. Older sruns lack the option.
    step_env["SLURM_OOM_KILL_STEP"] = "0"
    export = "--export=ALL"
    if cpus := _cpus_per_node(env):
        options.append(f"--cpus-per-task={cpus}")
    else:
        # Without a count a step gets every CPU, but a site's default binding may pin its task to one.
        options.append("--cpu-bind=none")
        if asked := env.get("SLURM_CPUS_PER_TASK"):
            # Scripts size their data loaders by this: the tasks keep it, though srun must not see it.
            export += f",SLURM_CPUS_PER_TASK={asked}"
    options += [export, *gpus.step_options(env, nodes, held or gpus.read_held(allocation.job_id, env))]
    if allocation.inside_step:
        options.append("--overlap")
    if nodes != first_nodes(env):
        hostlist, count = ",".join(nodes), str(len(nodes))
        options.append(f"--nodelist={hostlist}")
        step_env.update(
            SLURM_JOB_NODELIST=hostlist,
            SLURM_NODELIST=hostlist,
            SLURM_JOB_NUM_NODES=count,
            SLURM_NNODES=count,
        )
        step_env.pop("SLURM_GPUS", None)
    return ["srun", *options, *extra_args, *command], step_env


def own_program(name: str, code: str, may_be_contained: bool) -> list[str]:
    """Runs `code` in this Python. A container has its own, so like `srun torchrun`, look for `name` there."""
    if not may_be_contained:
        return [sys.executable, "-c", code]
    either = f'if command -v {name} >/dev/null; then exec {name} "$@"; fi; exec "$0" -c "{code}" "$@"'
    return ["sh", "-c", either, sys.executable]


def current_nodes(job_id: str) -> list[str] | None:
    """The nodes that the job holds now, after any release. None if Slurm cannot be asked."""
    try:
        return read_job(job_id).nodes or None
    except SchedulerError:
        return None


def _cpus_per_node(env: Mapping[str, str]) -> int | None:
    """The one count that a step can ask for to get all of the job's CPUs on every node, if there is one."""
    # Under a thread limit the job's count includes threads that no step may ask for.
    if "SLURM_JOB_CPUS_PER_NODE" not in env or any(name in env for name in _THREAD_LIMITS):
        return None
    counts = set(read_variable(env, "SLURM_JOB_CPUS_PER_NODE", expand_counts))
    return counts.pop() if len(counts) == 1 else None
