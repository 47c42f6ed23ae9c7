"""What goes into the coordinator, and what comes out."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from torchpass_launcher.protocol import messages as p
from torchpass_launcher.protocol.scheduler import ArrangeSpares as ArrangeSpares
from torchpass_launcher.protocol.scheduler import JobFacts as JobFacts
from torchpass_launcher.protocol.scheduler import JobQueried as JobQueried
from torchpass_launcher.protocol.scheduler import Polled as Polled
from torchpass_launcher.protocol.scheduler import Rejected as Rejected
from torchpass_launcher.protocol.scheduler import Release as Release
from torchpass_launcher.protocol.scheduler import Released as Released
from torchpass_launcher.protocol.scheduler import Requeued as Requeued
from torchpass_launcher.protocol.scheduler import SparesArranged as SparesArranged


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


class LauncherSignalled(Struct, frozen=True):
    signum: int


class Claimed(Struct, frozen=True):
    is_ours: bool


_FromScheduler = Polled | Released | JobQueried | Requeued | SparesArranged
Event = (
    Joined | Heard | Disconnected | Tick | Claimed | _FromScheduler | Requested | LauncherSignalled | Rejected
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


class Poll(Struct, frozen=True):
    pass


class QueryJob(Struct, frozen=True):
    pass


class Requeue(Struct, frozen=True):
    """Close the record first, since success kills the job."""

    has_trained: bool = True
    """Note it for the next run, which must then not start over unasked."""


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


_ToScheduler = Poll | Release | QueryJob | ArrangeSpares | Requeue
Action = Send | Log | _ToScheduler | RecordSetUp | Claim | Answer | StepDown | Resign | Finish
