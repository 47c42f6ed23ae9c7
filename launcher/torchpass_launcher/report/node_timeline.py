"""What each node was to the job, and when, as the events tell it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torchpass_launcher.protocol.status import Role
from torchpass_launcher.report.entries import Event

EVENTS = frozenset(
    {"job_started", "move_finished", "move_impossible", "recovery_finished", "spare_joined"}
    | {"node_lost", "node_set_aside", "node_flagged", "node_cleared", "node_released", "node_left"}
)
HELD_ROLES: tuple[Role, ...] = ("training", "spare", "vacated")


class Span(NamedTuple):
    role: Role
    began: float
    ended: float


class Failure(NamedTuple):
    node: str
    kind: str
    time: float


@dataclass(slots=True)
class Member:
    role: Role
    since: float
    ranks: tuple[int, ...] = ()
    note: str = ""


@dataclass
class NodeTimeline:
    """Each node's roles over time. `History` gives it the events in order."""

    members: dict[str, Member] = field(default_factory=dict)
    """Of the latest launch."""
    spans: dict[str, list[Span]] = field(default_factory=dict)
    used_up: int = 0
    """How often a node has become unfit for service, however many events say so each time."""
    _unfit: set[str] = field(default_factory=set)
    _unhealthy: dict[str, Failure] = field(default_factory=dict)
    _once_unhealthy: list[Failure] = field(default_factory=list)
    _vacant: list[tuple[int, ...]] = field(default_factory=list)

    def role_of(self, name: str) -> Role | None:
        return self.members[name].role if name in self.members else None

    def holder(self, event: Event) -> str:
        """A new coordinator may know a lost node only by its ranks."""
        if event.node in self.members or not event.ranks:
            return event.node
        return next((name for name, each in self.members.items() if each.ranks == event.ranks), event.node)

    def take(self, event: Event) -> None:
        name, now, role = event.node, event.time, self.role_of(event.node)
        self._count_use(event)
        self._note_unhealthy(event)
        match event.event:
            case "job_started":
                self.members, self._vacant = {}, []
                for each, ranks in (event.nodes or {}).items():
                    self._assign(each, "training", now, ranks)
                for each in event.spares if isinstance(event.spares, tuple) else ():
                    self._assign(each, "spare", now)
            case "move_finished" if event.to != name:
                note = self.members[name].note if role else ""
                self._assign(name, "spare" if event.trigger == "migrate" else "vacated", now, note=note)
                for each in event.destinations:
                    self._assign(each, "training", now, event.ranks)
            case "recovery_finished":
                # With several, the event does not say which has taken which.
                ranks = self._vacant[0] if len(self._vacant) == 1 else ()
                for each in event.destinations:
                    self._assign(each, "training", now, ranks)
                self._vacant = []
            case "spare_joined":
                self._assign(name, "spare", now)
            case "node_lost" | "node_set_aside":
                name = self.holder(event)
                if self.role_of(name) == "training":
                    self._vacant.append(self.members[name].ranks)
                self._assign(name, "lost" if event.event == "node_lost" else "vacated", now, (), event.reason)
            case "node_flagged" | "node_cleared" if role:
                is_flagged = event.event == "node_flagged"
                if role in ("spare", "vacated"):
                    self._assign(name, "vacated" if is_flagged and not event.stands_by else "spare", now)
                self.members[name].note = event.reason if is_flagged else ""
            case "node_released" | "node_left":
                self._assign(name, "released", now, note=event.reason)

    def close(self, now: float) -> None:
        """The launch has ended, or the record has."""
        for name in self.members:
            self._close_span(name, now)

    def seconds(self, *roles: Role) -> float:
        return sum(
            span.ended - span.began for own in self.spans.values() for span in own if span.role in roles
        )

    def unhealthy(self) -> list[Failure]:
        """Failures that neither a move nor a loss has followed."""
        return [*self._once_unhealthy, *self._unhealthy.values()]

    def _note_unhealthy(self, event: Event) -> None:
        name, kind = event.node, event.flag or event.trigger
        match event.event:
            case "node_flagged" | "move_impossible" if kind in ("fail", "down", "health"):
                if self.role_of(name) in ("training", "spare"):
                    self._unhealthy.setdefault(name, Failure(name, kind, event.time))
            case "move_finished" | "node_lost" | "node_set_aside":
                self._unhealthy.pop(name, None)
            case "node_cleared" if name in self._unhealthy:
                self._once_unhealthy.append(self._unhealthy.pop(name))
            case "job_started":
                self._once_unhealthy += self._unhealthy.values()
                self._unhealthy.clear()

    def _count_use(self, event: Event) -> None:
        name = self.holder(event)
        if event.event == "job_started":
            self._unfit.clear()
        elif event.event in ("node_cleared", "spare_joined"):
            self._unfit.discard(name)
        elif _costs_a_node(event) and self.role_of(name) in ("training", "spare") and name not in self._unfit:
            self._unfit.add(name)
            self.used_up += 1

    def _assign(self, name: str, role: Role, now: float, ranks: tuple[int, ...] = (), note: str = "") -> None:
        if name in self.members:
            self._close_span(name, now)
        self.spans.setdefault(name, [])
        self.members[name] = Member(role, now, ranks, note)

    def _close_span(self, name: str, now: float) -> None:
        member = self.members[name]
        if now > member.since:
            self.spans[name].append(Span(member.role, member.since, now))
            member.since = now


def _costs_a_node(event: Event) -> bool:
    """A change of GPU does not, and a spare job's time limit is no fault."""
    match event.event:
        case "node_lost" | "node_set_aside":
            return True
        case "node_flagged":
            return event.flag != "expiry"
        case "move_finished" | "move_impossible":
            return event.trigger in ("health", "signal") and event.to != event.node
    return False
