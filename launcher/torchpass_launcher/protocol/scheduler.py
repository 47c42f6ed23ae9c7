"""Whoever owns the nodes, and what it can tell the coordinator."""

from collections.abc import Sequence
from typing import Literal

import msgspec


class NodeFlag(msgspec.Struct, frozen=True):
    """The scheduler wants a node emptied. `reason` is an admin's text, and may hold anything."""

    kind: Literal["drain", "fail", "reboot", "maintenance", "down", "expiry"]
    reason: str = ""
    can_wait: bool = False
    """Whether the node is wanted only later: at a reservation's start, or for a reboot when it is free."""
    starts_in: float | None = None
    """Seconds to the start of a maintenance reservation on it, whatever `kind` is."""
    is_on_batch_host: bool = False
    """Set only for a reboot or a reservation."""


class JobFacts(msgspec.Struct, frozen=True):
    seconds_left: float | None
    """To the time limit or a preemption's end of grace. None without a time limit, even if preempted."""
    is_preempted: bool
    can_requeue: bool
    batch_host: str | None
    """None unless it is a batch job."""
    stage: Literal["running", "cancelled", "evicted"] = "running"
    """Evicted: requeued, or ended by the scheduler. A preempted job runs on during its grace time."""
    has_timed_out: bool = False

    @property
    def is_ending(self) -> bool:
        return self.stage != "running" or self.is_preempted


class SpareJob(msgspec.Struct, frozen=True):
    """A job of one node, submitted to give the running job a spare."""

    id: str
    host: str


class SpareDemand(msgspec.Struct, frozen=True):
    term: int
    present: tuple[str, ...]
    """The spare jobs whose nodes belong to the job in that term."""
    wanted: int
    """How many more should be on their way."""
    may_submit: bool = False
    quarantined: tuple[str, ...] = ()


class SparesReport(msgspec.Struct, frozen=True):
    coming: tuple[str, ...]
    """The spare jobs that have yet to join."""
    submitted: str = ""
    refusal: str = ""
    expiring: tuple[str, ...] = ()
    """Those that have joined, and will soon reach a time limit that is not the job's."""
    is_job_over: bool = False


class Remark(msgspec.Struct, frozen=True):
    """A line for the log about how the scheduler is being asked."""

    text: str
    level: Literal["quiet", "info", "warning"]


class SchedulerError(Exception):
    """A request failed or was refused. The text says why, in one line."""


class Scheduler:
    """Whoever owns the nodes. Calls block, but each has a deadline.

    This one serves outside Slurm, where nobody flags a node, and nobody objects to getting one back.
    """

    def poll(self, nodes: Sequence[str]) -> dict[str, NodeFlag]:
        """The flags of those of `nodes` that have one."""
        return {}

    def take_remarks(self) -> list[Remark]:
        """What polls have had to say since the last call."""
        return []

    def show_idle_nodes(self, spares: Sequence[str], vacated: Sequence[str], queued: Sequence[str]) -> None:
        """Tell the admins which of the job's nodes do not train. Spare jobs hold those in `queued`."""

    def unreleasable(self, nodes: Sequence[str]) -> dict[str, str]:
        """Those of `nodes` that it is no use asking for, each with the reason."""
        return {}

    def held(self, nodes: Sequence[str]) -> list[str]:
        """Those of `nodes` that the job still holds, if it still runs."""
        return []

    def release(self, nodes: Sequence[str]) -> dict[str, str]:
        """Hand `nodes` back while the job runs. Returns those that stay allocated, each with the reason."""
        return {}

    def facts(self) -> JobFacts:
        """The job as it stands now."""
        return JobFacts(seconds_left=None, is_preempted=False, can_requeue=False, batch_host=None)

    def obstacle_to_requeue(self, lost: Sequence[str]) -> str:
        """Why a requeue must wait, if it must. `lost` are the nodes that the job has given up."""
        return ""

    def requeue(self) -> None:
        """Send the job back to the queue, which ends its processes, the caller included."""
        raise SchedulerError("there is no queue outside Slurm")

    def cancel(self) -> None:
        """End the job and its processes, the caller included."""

    def lacks_no_kill(self) -> bool | None:
        """Whether the scheduler would end the job on finding one node dead. None if that cannot be seen."""
        return False
