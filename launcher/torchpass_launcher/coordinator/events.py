"""What goes into the coordinator, and what comes out."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from torchpass_hpc.wire.packets import Message
from torchpass_launcher.protocol import messages as p
from torchpass_launcher.protocol.scheduler import JobFacts, NodeFlag, Remark, SpareDemand, SparesReport


class Joined(Struct, frozen=True):
    hello: p.Hello


class Heard(Struct, frozen=True):
    node: str
    message: p.FromAgent


class Disconnected(Struct, frozen=True):
    node: str


class Tick(Struct, frozen=True):
    pass


class Requested(Struct, frozen=True):
    ticket: int
    request: p.Migrate


class StoreRequested(Struct, frozen=True):
    ticket: int
    request: p.StoreSnapshot


class Rejected(Message, frozen=True):
    """Bad input, from an agent that cannot even find the coordinator. The launcher passes it on."""

    reason: str


class Polled(Message, frozen=True):
    """This and the next four are the scheduler's answers, as the launcher sends them to the coordinator."""

    flags: dict[str, NodeFlag] | None
    """None if the scheduler could not be asked."""
    trouble: str = ""
    remarks: tuple[Remark, ...] = ()


class Released(Message, frozen=True):
    nodes: tuple[str, ...]
    kept: dict[str, str]
    not_held: tuple[str, ...] = ()
    """Lost nodes that had left the allocation already."""


class JobQueried(Message, frozen=True):
    facts: JobFacts | None
    """None if the scheduler could not be asked."""
    lacks_no_kill: bool | None = None
    """None if that was not asked, or cannot be seen."""


class Requeued(Message, frozen=True):
    refusal: str = ""
    is_too_early: bool = False


class SparesArranged(Message, frozen=True):
    report: SparesReport | None
    trouble: str = ""


class Claimed(Struct, frozen=True):
    is_ours: bool


_FromScheduler = Polled | Released | JobQueried | Requeued | SparesArranged
_FromCommand = Requested | StoreRequested
# A bare `Signalled` is the launcher's. An agent's comes inside `Heard`.
Event = (
    Joined | Heard | Disconnected | Tick | Claimed | _FromScheduler | _FromCommand | p.Signalled | Rejected
)


class Send(Struct, frozen=True):
    node: str
    message: p.ToAgent


class Log(Struct, frozen=True):
    event: str
    reason: str
    level: Literal["quiet", "info", "warning", "error"] = "info"
    """A quiet event is recorded, but not printed."""
    details: Mapping[str, object] = {}


class Poll(Message, frozen=True):
    """This and the next four are calls to the scheduler. The leader fills in `nodes` and `about_no_kill`."""

    nodes: tuple[str, ...] = ()


class QueryJob(Message, frozen=True):
    about_no_kill: bool = False


class Requeue(Message, frozen=True):
    """Close the record first, since success kills the job."""

    has_trained: bool = True
    """Note it for the next run, which must then not start over unasked."""
    kind: p.RequeueKind | None = None
    """None after a failure."""
    lost: tuple[str, ...] = ()
    """The job's nodes that have no agent in it."""


class Release(Message, frozen=True):
    nodes: tuple[str, ...]
    only_check: bool = False
    are_lost: bool = False


class ArrangeSpares(Message, frozen=True):
    demand: SpareDemand


class RecordSetUp(Struct, frozen=True):
    """Note for later runs of this launch that all ranks have completed the set-up."""


class Claim(Struct, frozen=True):
    claim: p.Claim
    """Its addresses are for the agent to fill in."""


class StepDown(Struct, frozen=True):
    """Hang up on every agent, and record nothing more. An election will settle who goes on."""


class Answer(Struct, frozen=True):
    ticket: int
    outcome: p.Outcome


class Resign(Struct, frozen=True):
    """Close the record, make the successor's claim, then tell every agent."""

    order: p.HandOver


class Finish(Struct, frozen=True):
    """Record the outcome, then end every agent."""

    outcome: p.Outcome
    members: tuple[str, ...] = ()
    ends_srun: bool = False


_ToScheduler = Poll | Release | QueryJob | ArrangeSpares | Requeue
Action = Send | Log | _ToScheduler | RecordSetUp | Claim | Answer | StepDown | Resign | Finish
