"""Slurm's variables: where in a job this process runs, and what `--slurm-tasks` shows a worker."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from torchpass_launcher.errors import UsageError
from torchpass_launcher.scheduler.hostlist import expand, expand_counts

T = TypeVar("T")

# The batch, extern and interactive steps have ids above this, which some releases print as negative.
_LAST_ORDINARY_STEP = 0xFFFFFFF0
_ASKED_NODES = "SLURM_TORCHPASS_NODES"

_CPUS = "SLURM_CPUS_PER_TASK"
_CPUS_ASKED_FOR = "TORCHPASS_CPUS_PER_TASK"


@dataclass(frozen=True)
class Step:
    """The user's `srun`, of which this process is one task."""

    id: str
    nodes: list[str]
    node: str
    tasks: int
    most_tasks_per_node: int


@dataclass(frozen=True)
class Allocation:
    job_id: str
    restart_count: int
    job_nodes: list[str]  # as at the job's start: Slurm does not update the environment after a release
    step: Step | None = None  # None where this is the only launcher, which has to start the others
    inside_step: bool = False  # also in an `srun --pty` shell, whose step holds the job's resources

    @classmethod
    def from_environment(cls, env: Mapping[str, str]) -> Allocation | None:
        """None outside a Slurm job. Raises UsageError for a job that cannot be understood or served."""
        if not env.get("SLURM_JOB_ID"):
            return None
        job_id = str(read_variable(env, "SLURM_JOB_ID", _count))
        if read_variable(env, "SLURM_HET_SIZE", _count, default="1") > 1:
            raise UsageError(
                f"job {job_id} is heterogeneous, which is not supported. "
                "Ask for all nodes, spares included, in one component."
            )
        job_nodes = first_nodes(env)
        step = _read_step(env, job_nodes)
        return cls(
            job_id=job_id,
            restart_count=read_variable(env, "SLURM_RESTART_COUNT", _count, default="0"),
            job_nodes=job_nodes,
            step=None if step and _in_pty_shell(env) else step,
            inside_step=step is not None,
        )


def read_variable(env: Mapping[str, str], name: str, parse: Callable[[str], T], default: str = "") -> T:
    """Parse one of Slurm's variables. Raises UsageError if it is missing or malformed."""
    text = env.get(name) or default
    way_out = "Pass Slurm's variables on unchanged, or unset SLURM_JOB_ID to run outside Slurm."
    if not text:
        raise UsageError(f"SLURM_JOB_ID is set, but {name} is not. {way_out}")
    try:
        return parse(text)
    except ValueError:
        raise UsageError(f"{name}={text!r} is not a value that Slurm sets. {way_out}") from None


def first_nodes(env: Mapping[str, str]) -> list[str]:
    """The job's nodes before any release."""
    return read_variable(env, "SLURM_JOB_NODELIST", _hosts)


def asked_nodes(env: Mapping[str, str]) -> int | None:
    """The job's size before the site's plugin added spares and set --no-kill. None if it did neither."""
    return read_variable(env, _ASKED_NODES, _size) if env.get(_ASKED_NODES) else None


def _read_step(env: Mapping[str, str], job_nodes: list[str]) -> Step | None:
    step_id = read_variable(env, "SLURM_STEP_ID", int, default="-1")
    if not 0 <= step_id <= _LAST_ORDINARY_STEP:
        return None
    step = Step(
        id=str(step_id),
        nodes=read_variable(env, "SLURM_STEP_NODELIST", _hosts),
        node=read_variable(env, "SLURMD_NODENAME", str),
        tasks=read_variable(env, "SLURM_STEP_NUM_TASKS", _count),
        most_tasks_per_node=max(read_variable(env, "SLURM_STEP_TASKS_PER_NODE", expand_counts)),
    )
    # A job submitted from inside a step inherits that step's variables. They give themselves away by
    # disagreeing with the ones that Slurm has set afresh.
    inherited = (
        step.node not in step.nodes
        or not set(step.nodes) <= set(job_nodes)
        or (env.get("ENVIRONMENT") == "BATCH" and env.get("SLURM_NNODES") != str(len(step.nodes)))
    )
    return None if inherited else step


def _in_pty_shell(env: Mapping[str, str]) -> bool:
    # The variable is not enough: every step started from such a shell inherits it, though not the
    # terminal. And under `srun --pty torchpass-run` there is no shell: this process is the task.
    return "SLURM_PTY_PORT" in env and env.get("SLURM_TASK_PID") != str(os.getpid()) and _has_terminal()


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


def _count(text: str) -> int:
    if not text.isdecimal():
        raise ValueError(text)
    return int(text)


def _size(text: str) -> int:
    if not (size := _count(text)):
        raise ValueError(text)
    return size


def _hosts(text: str) -> list[str]:
    if not (hosts := expand(text)):
        raise ValueError(text)
    return hosts


def remember_request(env: Mapping[str, str]) -> dict[str, str]:
    """For the launcher to export: its own srun gives one task all of a node's CPUs."""
    return {_CPUS_ASKED_FOR: env.get(_CPUS_ASKED_FOR, env.get(_CPUS, ""))}


def as_task(env: Mapping[str, str], local_rank: int) -> dict[str, str]:
    """`env` is a worker's, with torchrun's variables in it."""
    rank, nproc, nodes = (int(env[name]) for name in ("RANK", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE"))
    first_rank = rank - local_rank
    values = {
        "PROCID": rank,
        "LOCALID": local_rank,
        "NODEID": env["GROUP_RANK"],
        "GTIDS": ",".join(map(str, range(first_rank, first_rank + nproc))),
        "NNODES": nodes,
        "NTASKS_PER_NODE": nproc,
        **dict.fromkeys(("NTASKS", "NPROCS", "STEP_NUM_TASKS"), env["WORLD_SIZE"]),
        **dict.fromkeys(
            ("TASKS_PER_NODE", "STEP_TASKS_PER_NODE"), f"{nproc}(x{nodes})" if nodes > 1 else nproc
        ),
    }
    task = {**env, **{f"SLURM_{name}": str(value) for name, value in values.items()}}
    task.pop(_CPUS, None)
    if cpus := env.get(_CPUS_ASKED_FOR):
        task[_CPUS] = cpus
    return task
