"""One node as the coordinator sees it, and which spare suits which node."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, get_args

from torchpass_hpc.wire import messages as m
from torchpass_launcher.coordinator import events as e
from torchpass_launcher.protocol import messages as p
from torchpass_launcher.protocol.findings import Finding, Key
from torchpass_launcher.protocol.scheduler import NodeFlag

_LEVELS: tuple[m.ProtectionLevel, ...] = get_args(m.ProtectionLevel)


@dataclass(eq=False, slots=True)
class Node:
    """What the coordinator knows of one node. A spare is a node with no `slot`."""

    name: str
    hello: p.Hello
    host: str
    agent_status: p.AgentStatus
    heard_at: float
    answered_at: float = 0.0
    """The `real_time` of the latest echo that it is known to have got. It stays for a lease after that."""
    heartbeat: p.Heartbeat | None = None
    slot: p.Slot | None = None
    is_gone: bool = False
    has_workers: bool = False
    has_left: bool = False
    """It has trained and been vacated."""
    flag: NodeFlag | None = None
    is_flag_routine: bool = False
    deferred_flag: NodeFlag | None = None
    """A routine flag on the batch host. It takes the place of `flag`, and moves no ranks."""
    leave_by: float | None = None
    """When the job is to be off it because of a reservation, which starts `lead` seconds later."""
    lead: float = 0.0
    is_requeue_tried: bool = False
    release: Literal["", "checking", "exiting", "asked", "refused"] = ""
    request: e.Requested | None = None
    terminated: tuple[int, float] | None = None
    """The signal that asked this node alone to stop, and when."""
    is_quarantined: bool = False
    """A rank kept failing on it."""
    backup_peer: tuple[m.Address, ...] | None = None
    failed_attempts: int = 0
    retry_at: float = 0.0
    health: p.Health = field(default_factory=p.Health)
    peer_findings: tuple[Finding, ...] | None = None
    """What it lacks beside the other nodes. None until it has been compared with them."""
    found_at: dict[Key, float] = field(default_factory=dict)
    confirmed: dict[Key, Finding] = field(default_factory=dict)
    """The findings that are no noise."""
    worst_finding: Finding | None = None
    """The worst of those for which it is to hold no ranks."""
    failed_for: set[Key] = field(default_factory=set)
    known_taint: p.Taint | None = None
    pin: m.Boundary | None = None
    """As last reported."""
    retains: tuple[m.Boundary, ...] = ()
    pace: float | None = None
    lags_since: float | None = None
    lag: Finding | None = None
    """Once that has lasted."""
    suspected_since: float | None = None
    """When the last silence began for which a replacement was started."""
    prepared_in: int = 0
    refused_in: int = 0
    """The last attempts with those answers. A speculative replacement gives them while nobody waits."""

    @property
    def is_being_released(self) -> bool:
        return self.release not in ("", "refused")

    @property
    def is_free(self) -> bool:
        return not self.flag and self._is_idle_and_fit

    @property
    def is_standby(self) -> bool:
        return bool(self.flag) and self.is_flag_routine and self._is_idle_and_fit

    @property
    def _is_idle_and_fit(self) -> bool:
        is_unfit = self.is_gone or self.is_quarantined or self.terminated or self.worst_finding
        return not (self.slot or is_unfit or self.is_being_released)

    @property
    def addresses(self) -> tuple[m.Address, ...]:
        hosts = dict.fromkeys(filter(None, (self.hello.contact.fast_host, self.host)))
        return tuple(m.Address(host, self.hello.contact.port) for host in hosts)


def best_first(spares: Iterable[Node], model: str, leaver: Node | None) -> list[Node]:
    """Another model may round differently. Nearness counts only among spares that give no cause for doubt."""

    def rank(spare: Node) -> tuple[object, ...]:
        is_suspect = bool(spare.health.suspected) or any(each.acts for each in spare.health.findings)
        distance = _distance(spare, leaver) if leaver else ()
        return bool(model) and not spare.health.model, is_suspect, spare.failed_attempts, distance

    return sorted((spare for spare in spares if not model or spare.health.model in ("", model)), key=rank)


def _distance(spare: Node, leaver: Node) -> tuple[bool, int]:
    paths = zip(spare.hello.switches, leaver.hello.switches, strict=False)
    shared = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], paths)))
    domain = leaver.health.nvlink_domain
    return bool(domain) and spare.health.nvlink_domain != domain, -shared


def weakest(reports: Iterable[m.ProtectionReport]) -> m.ProtectionReport:
    return min(
        reports, key=lambda protection: _LEVELS.index(protection.level), default=m.ProtectionReport("absent")
    )
