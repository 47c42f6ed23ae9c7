"""What goes into the coordinator, and what comes out."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from torchpass_launcher.rendezvous import protocol as p
from torchpass_launcher.scheduler.interface import NodeFlag


@dataclass(frozen=True)
class Joined:
    hello: p.Hello


@dataclass(frozen=True)
class Heard:
    node: str
    message: p.FromAgent


@dataclass(frozen=True)
class Disconnected:
    node: str


@dataclass(frozen=True)
class Tick:
    pass


@dataclass(frozen=True)
class Polled:
    flags: Mapping[str, NodeFlag] | None
    """None if the scheduler could not be asked."""
    trouble: str = ""


@dataclass(frozen=True)
class Released:
    nodes: tuple[str, ...]
    kept: Mapping[str, str]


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


Event = Joined | Heard | Disconnected | Tick | Polled | Released | Requested | LauncherSignalled | Rejected


@dataclass(frozen=True)
class Send:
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
class Answer:
    ticket: int
    outcome: p.Outcome


@dataclass(frozen=True)
class Resign:
    """Close the record, then tell every agent."""

    order: p.HandOver


@dataclass(frozen=True)
class Finish:
    """Record the outcome, then end every agent."""

    outcome: p.Outcome


Action = Send | Log | Poll | Release | Answer | Resign | Finish
