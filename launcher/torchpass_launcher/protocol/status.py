"""What the coordinator says of the job for status.json. The fields are part of that format."""

from typing import Literal

from msgspec import Struct

Role = Literal["training", "spare", "vacated", "lost", "released", "absent"]
Health = Literal["ok", "warning", "unhealthy", "flagged", "unknown"]


class NodeStatus(Struct, frozen=True):
    name: str
    role: Role
    ranks: tuple[int, ...] = ()
    health: Health = "unknown"
    note: str = ""
    pids: tuple[int | None, ...] = ()
    """In the order of the ranks. None for one that has no process."""


class ExpectedRecovery(Struct, frozen=True):
    """What one kind of trouble would do to the job."""

    rung: str | None
    """None if the ranks would stay where they are, or the job would end."""
    text: str

    @property
    def is_from_memory(self) -> bool:
        return self.rung in ("live_swap", "warm_restart")


class FailureCost(Struct, frozen=True):
    """The work since the latest complete snapshot, which a failure would redo."""

    steps: int
    seconds: float | None
    """None until the job's pace is known."""
    interval_steps: int | None
    """None until the job has chosen one."""
    has_small_snapshots: bool = False
    """With one at each step, most failures redo no finished step, and the figures are the worst case."""


class Survivability(Struct, frozen=True):
    drain: ExpectedRecovery
    worker_failure: ExpectedRecovery
    node_loss: ExpectedRecovery
    spares: int
    """How many nodes can be replaced at once."""
