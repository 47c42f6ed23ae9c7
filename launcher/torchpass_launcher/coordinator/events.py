"""What goes into the coordinator, and what comes out."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct

from torchpass_launcher.protocol import messages as p
from torchpass_launcher.protocol.scheduler import JobFacts as JobFacts
from torchpass_launcher.protocol.scheduler import JobQueried as JobQueried
from torchpass_launcher.protocol.scheduler import Polled as Polled
from torchpass_launcher.protocol.scheduler import Released as Released
from torchpass_launcher.protocol.scheduler import Requeued as Requeued
from torchpass_launcher.protocol.scheduler import SparesArranged as SparesArranged
from torchpass_launcher.protocol.scheduler import SparesWish


@dataclass(frozen=True)
class Joined:
    hello: p.Hello


class Heard(Struct, frozen=True):
    """This and `Send` come several times for each node, and a Struct is made much more quickly."""

    node: str
    message: p.FromAgent


@dataclass(frozen=True)
class Disconnected:
    node: str


@dataclass(frozen=True)
class Tick:
    pass


@dataclass(frozen=True)
class Requested:
    ticket: int
    request: p.Migrate


@dataclass(frozen=True)
class LauncherSignalled:
    signum: int


@dataclass(frozen=True)
class Rejected:
    """Bad input, found outside the agents that have joined."""

    reason: str


@dataclass(frozen=True)
class Claimed:
    is_ours: bool


_FromScheduler = Polled | Released | JobQueried | Requeued | SparesArranged
Event = (
    Joined | Heard | Disconnected | Tick | Claimed | _FromScheduler | Requested | LauncherSignalled | Rejected
)


class Send(Struct, frozen=True):
    node: str
    message: p.ToAgent


@dataclass(frozen=True)
class Log:
    event: str
    reason: str
    level: Literal["quiet", "info", "warning", "error"] = "info"
    """A quiet event is recorded, but not printed."""
    details: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Poll:
    pass


@dataclass(frozen=True)
class Release:
    nodes: tuple[str, ...]
    only_check: bool = False


@dataclass(frozen=True)
class QueryJob:
    pass


@dataclass(frozen=True)
class ArrangeSpares:
    wish: SparesWish


@dataclass(frozen=True)
class Requeue:
    """Close the record first, since success kills the job."""

    has_trained: bool = True
    """Note it for the next run, which must then not start over unasked."""


@dataclass(frozen=True)
class RecordSetUp:
    """Note for later runs of this launch that all ranks have completed the set-up."""


@dataclass(frozen=True)
class Claim:
    claim: p.Claim
    """Its addresses are for the agent to fill in."""


@dataclass(frozen=True)
class StepDown:
    """Hang up on every agent, and record nothing more. An election will settle who goes on."""


@dataclass(frozen=True)
class Answer:
    ticket: int
    outcome: p.Outcome


@dataclass(frozen=True)
class Resign:
    """Close the record, make the successor's claim, then tell every agent."""

    order: p.HandOver


@dataclass(frozen=True)
class Finish:
    """Record the outcome, then end every agent."""

    outcome: p.Outcome
    members: tuple[str, ...] = ()


_ToScheduler = Poll | Release | QueryJob | ArrangeSpares | Requeue
Action = Send | Log | _ToScheduler | RecordSetUp | Claim | Answer | StepDown | Resign | Finish
