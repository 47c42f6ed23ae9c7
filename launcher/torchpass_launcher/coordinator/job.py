"""The job's phases, all else that the coordinator knows of it, and the ways to act on it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal

from torchpass_hpc.wire import messages as m
from torchpass_launcher.config.settings import Settings
from torchpass_launcher.coordinator import events as e
from torchpass_launcher.coordinator.concerns import (
    Budget,
    HealthHistory,
    Leadership,
    Releases,
    Restarts,
    Setup,
    Snapshots,
    SpareRequestState,
)
from torchpass_launcher.coordinator.node import Node, best_first, weakest
from torchpass_launcher.protocol import messages as p
from torchpass_launcher.protocol.scheduler import JobFacts

_FINDINGS_HANDED_OVER = 500
_MOST_COLD_RESTARTS = 10
"""Beside those that --max-restarts allows."""


class Phase(Enum):
    """Where the job stands. A job can end, or pass to another coordinator, in any phase."""

    FORMING = auto()
    """The first coordinator waits for the nodes, and has given out no ranks."""
    REJOINING = auto()
    """A successor waits for the agents to say what they hold."""
    STARTING = auto()
    """All ranks are to start, from the top of the script or from a stored snapshot."""
    RUNNING = auto()
    """A generation has begun. It goes on while a live swap is prepared, and until a recovery halts it."""
    RESTARTING = auto()
    """An announced warm restart has let the workers go, so it can no longer be cancelled."""
    RECOVERING = auto()
    """The workers have been halted after a failure."""

    @property
    def needs_start(self) -> bool:
        """Whether training waits for a new generation."""
        return self in (Phase.STARTING, Phase.RESTARTING, Phase.RECOVERING)

    @property
    def knows_holders(self) -> bool:
        """Whether it is settled which node holds which ranks."""
        return self not in (Phase.FORMING, Phase.REJOINING)


TRANSITIONS = {
    Phase.FORMING: {Phase.STARTING},
    Phase.REJOINING: {Phase.RUNNING},
    Phase.STARTING: {Phase.RUNNING, Phase.STARTING, Phase.RECOVERING},
    Phase.RUNNING: {Phase.RUNNING, Phase.STARTING, Phase.RECOVERING, Phase.RESTARTING},
    Phase.RESTARTING: {Phase.RUNNING, Phase.STARTING, Phase.RECOVERING},
    Phase.RECOVERING: {Phase.RUNNING, Phase.STARTING, Phase.RECOVERING},
}
"""A commit leads to RUNNING, a fault to RECOVERING, and a failure of the script to STARTING."""


@dataclass(frozen=True)
class JobSpec:
    job_id: str
    slots: int
    nodes: tuple[str, ...] | None
    """In rank order, spares last. None where hosts make themselves known by joining."""
    settings: Settings = field(default_factory=Settings)
    requeues: int = 0
    """Without the planned ones, which recovery.max_requeues does not count."""
    resume: Literal["", "asked", "requeued"] = ""
    state_dir: str = ""
    has_queue: bool = False
    """Whether Slurm is asked for more spares."""
    is_set_up: bool = False
    """Whether all ranks have completed the set-up in an earlier run, or under an earlier coordinator."""
    stalled: str = ""
    """Why there is no use in starting again after this requeue."""
    has_trained: bool = False
    """Whether the run before this one had, and then requeued the job itself."""
    is_finished: bool = False
    chain: int = 0
    chained: int = 0
    """How many requeues --chain has made."""
    is_long_run: bool = False
    """Whether the command line says that a later run is to go on from this one."""

    @property
    def has_links_left(self) -> bool:
        return self.chained < self.chain


@dataclass(frozen=True)
class Failure:
    node: str
    exit: p.Exit | None
    """None if its workers wait for a rank that has finished."""
    is_secondary: bool = False
    """Whether a fault came first, and may have caused it."""


@dataclass(frozen=True)
class Fault:
    node: str
    rank: int
    kind: m.FaultKind
    text: str
    is_sick: bool = False
    """Whether the rank is lost only because the health watcher says so."""

    @property
    def is_certain(self) -> bool:
        """Whether it is a failure itself, and cannot be the echo of one elsewhere."""
        return self.kind not in ("communication", "hang")


class Job:
    """All that the coordinator knows of the job. The procedures read it, change it, and add to `actions`.

    Only the state machine touches it, on the event loop of the leader's agent.
    """

    def __init__(self, spec: JobSpec, claim: p.Claim, now: float) -> None:
        self.spec = spec
        self.phase = Phase.REJOINING if claim.slots else Phase.FORMING
        self.settings = spec.settings
        self.now = self.started_at = now
        self.actions: list[e.Action] = []
        self._said: set[str] = set()

        self.leadership = Leadership(claim, now)
        self.snapshots = Snapshots()
        self.budget = Budget()
        self.health = HealthHistory(claim)
        self.restarts = Restarts(claim)
        self.setup = Setup(spec.is_set_up, claim.no_lone_setup)
        self.spare_requests = SpareRequestState()
        self.facts: JobFacts | None = None
        """What the scheduler said last."""
        self.releases = Releases()

        # The nodes, and which ranks they hold.
        self.host = claim.node
        self.host_address = ""
        self.is_successor = bool(claim.slots)
        self.nodes: dict[str, Node] = {}
        self.places = {name: number for number, name in enumerate(spec.nodes or ())}
        self.slots = claim.slots
        self.last_nodes: dict[int, Node] = {}
        """Who had each slot last."""
        self._models = dict(enumerate(claim.models))
        self.lost: list[str] = []

        # How far training has come.
        self.attempt = 0
        self.generation = 0
        self.has_trained = spec.has_trained or claim.has_trained
        self.uses_library = False
        self.loop_ends: dict[int, set[str]] = {}
        self.unfinished: set[str] = set()
        """Training nodes on which a worker still runs."""
        self.first_finish: tuple[int, float] | None = None
        """The first rank to exit with status 0, and when."""

        # What waits to be dealt with. lifecycle.py takes the most urgent first.
        self.problem = ""
        self.mismatch = claim.mismatch
        self.stop_signal: int | None = None
        self.loss = ""
        """Why the job cannot go on, where nobody is to blame."""
        self.faults: list[Fault] = []
        self.no_warm_restart = ""
        """Why a move or a requeued job cannot go on from its snapshot, until a recovery deals with it."""
        self.failure: Failure | None = None
        self.signals: list[int] = []
        self.is_requeuing = False

    def enter(self, phase: Phase) -> None:
        assert phase in TRANSITIONS[self.phase], f"a job cannot go from {self.phase.name} to {phase.name}"
        self.phase = phase

    @property
    def open_claims(self) -> int:
        return len(self.leadership.pending_claims)

    @property
    def is_troubled(self) -> bool:
        return bool(self.failure or self.faults or self.loss or self.stop_signal or self.mismatch)

    @property
    def first(self) -> p.Hello:
        """The job-wide settings of torchrun are those of the first node."""
        return next(iter(self.nodes.values())).hello

    @property
    def is_before_first_start(self) -> bool:
        return not (self.generation or self.has_trained)

    @property
    def is_untrained(self) -> bool:
        """Whether it is known that a start from the top would repeat no training."""
        return not self.has_trained and (self.uses_library or not self.generation)

    @property
    def has_restarts_left(self) -> bool:
        return (
            self.settings.recovery.cold_restart != "never" and self.restarts.count < self.first.max_restarts
        )

    @property
    def is_cold_restart_allowed(self) -> bool:
        """By the user, whatever the script then does."""
        return self.has_restarts_left or self.settings.recovery.cold_restart == "always"

    def obstacle_to_cold_restart(self) -> str:
        """What rules out even a trial, if anything."""
        if self.is_before_first_start or self.has_restarts_left:
            return ""
        if self.settings.recovery.cold_restart == "never":
            return "recovery.cold_restart is never"
        if self.restarts.uncounted >= _MOST_COLD_RESTARTS:
            return f"the job has had {self.restarts.uncounted} cold restarts (--max-restarts N allows N more)"
        return ""

    def present(self) -> list[Node]:
        return [node for node in self.nodes.values() if not node.is_gone]

    def training(self) -> list[Node]:
        slot_holders = {node.slot.index: node for node in self.nodes.values() if node.slot}
        return [slot_holders[index] for index in sorted(slot_holders)]

    def ranks_by_node(self) -> dict[str, range]:
        return {node.name: node.slot.ranks for node in self.training() if node.slot}

    def slot_holders(self) -> tuple[str, ...]:
        """Who has each slot. Empty for a vacant one."""
        names = [""] * len(self.slots)
        for node in self.nodes.values():
            if node.slot:
                names[node.slot.index] = node.name
        return tuple(names)

    def next_claim(self, node: str, addresses: tuple[m.Address, ...] = ()) -> p.Claim:
        # A tied election goes to the side with the first of these.
        members = tuple(each.name for each in sorted(self.present(), key=self._place_of()))
        since = self.leadership.since if node == self.host else self.leadership.term + 1
        models = tuple(map(self.model_of, self.slots))
        return p.Claim(
            self.leadership.term + 1,
            node,
            addresses,
            since,
            members,
            self.slots,
            self.slot_holders(),
            models,
            (*self.health.taints,),
            (*self.health.trails.values(),),
            self.restarts.has_started_over,
            tuple(self.health.told)[-_FINDINGS_HANDED_OVER:],
            self.mismatch,
            self.setup.not_alone,
            self.has_trained,
            self.restarts.uncounted,
            self.restarts.is_on_trial,
        )

    def renew_claim(self, claim: p.Claim) -> None:
        self.leadership.term = claim.term
        self.leadership.members, self.leadership.holders = frozenset(claim.members), claim.holders
        self.leadership.pending_claims.append(claim)
        if len(self.leadership.pending_claims) == 1:
            self.actions.append(e.Claim(claim))

    def settle_claim(self, is_ours: bool) -> None:
        """One at a time: after a term that is another's, a later one may still be free, but is not ours."""
        del self.leadership.pending_claims[0]
        if not is_ours:
            self.leadership.is_lost = True
        elif self.leadership.pending_claims:
            self.actions.append(e.Claim(self.leadership.pending_claims[0]))
        else:
            self.leadership.was_suspended = False

    def echo(self, node: Node) -> None:
        """No lease is given while an absent member may yet win the next term, or may have won it."""
        if node.heartbeat:
            is_in_doubt = self.phase is Phase.REJOINING or self.leadership.was_suspended
            lease = 0.0 if is_in_doubt else self.leadership.lease
            if node.name == self.host:
                lease = max(0.0, min(lease, self.leadership.own_lease_ends - self.leadership.real_time))
            self.send([node], p.Heartbeat(node.heartbeat.sent_at, lease, self.leadership.real_time))

    def welcome(self, latecomer: Node) -> None:
        """A backup peer takes copies only of a generation that it knows, so this is its first order."""
        if self.generation and self.phase is not Phase.REJOINING:
            self.send([latecomer], m.Commit(self.generation, None, is_member=False))

    def vacant(self) -> list[p.Slot]:
        taken = {node.slot.index for node in self.nodes.values() if node.slot}
        return [slot for slot in self.slots if slot.index not in taken]

    def lose_slot(self, name: str, slot: p.Slot | None, cause: str) -> None:
        if self.is_requeuing:  # Slurm kills the agents in any order, and no node is to blame.
            return
        self.lost.append(name)
        self.warn("node_lost", f"{name} is lost: {cause}", node=name, ranks=list(slot.ranks) if slot else [])
        # A node whose ranks have all finished is missed only if the job has to start again.
        is_done = self.first_finish and name not in self.unfinished
        if slot and (not is_done or self.is_troubled or self.phase is not Phase.RUNNING):
            self.faults.append(Fault(name, slot.first_rank, "lost", cause))

    def spares(self, leaver: Node | None = None) -> list[Node]:
        """The best first. With a leaver, those that can take its ranks."""
        place_of = self._place_of()
        free = [node for node in self.nodes.values() if not node.slot and node.is_free]
        free.sort(key=lambda node: (node.failed_attempts, node.has_left, place_of(node)))
        return best_first(free, leaver.health.model, leaver) if leaver else free

    def standbys(self) -> list[Node]:
        """Idle nodes with a routine flag. They take no move, but replace a lost node if no spare can."""
        return sorted((node for node in self.nodes.values() if node.is_standby), key=lambda n: n.has_left)

    @property
    def asks_on_demand(self) -> bool:
        return self.spec.has_queue and self.settings.spares.on_demand

    @property
    def reserve(self) -> int:
        """As many spares as the job began with, and at least one if it asks the queue ahead of need."""
        return max(
            int(self.spec.has_queue and not self.asks_on_demand),
            len(self.spec.nodes or self.nodes) - self.spec.slots,
        )

    def fill_vacancies(self) -> dict[p.Slot, Node] | None:
        """A spare or a standby for each vacant slot, or None if there are too few."""
        chosen: dict[p.Slot, Node] = {}
        for slot in self.vacant():
            model, last = self.model_of(slot), self.last_nodes.get(slot.index)
            ranked = (*best_first(self.spares(), model, last), *best_first(self.standbys(), model, last))
            if not (best := next((node for node in ranked if node not in chosen.values()), None)):
                return None
            chosen[slot] = best
        return chosen

    def _place_of(self) -> Callable[[Node], int]:
        """In Slurm's order; else in that of joining."""
        order = self.places or {name: number for number, name in enumerate(self.nodes)}
        return lambda node: order.get(node.name, len(order))

    def model_of(self, slot: p.Slot) -> str:
        """Of the GPUs that it has trained on. A successor may never have met the node that had them."""
        last_node = self.last_nodes.get(slot.index)
        return (last_node.health.model if last_node else "") or self._models.get(slot.index, "")

    def distrust(self, taint: p.Taint) -> None:
        self.health.taints = [
            *(each for each in self.health.taints if each[0] == self.generation),
            (self.generation, taint),
        ]
        self.renew_claim(self.next_claim(self.host))

    def doubt(self, boundary: m.Boundary) -> str:
        """Why that snapshot must not be used, if so."""
        if self.restarts.is_on_trial:
            return "a cold restart has been cut short"
        for generation, taint in self.health.taints:
            if generation == self.generation and (taint.trusted is None or boundary > taint.trusted):
                return taint.text
        return ""

    def protection(self) -> m.ProtectionReport:
        return weakest({node.agent_status.protection: None for node in self.nodes.values() if node.slot})

    def is_movable(self) -> bool:
        return self.protection().level in ("live", "restart") and not self.first_finish

    def begin_attempt(self) -> int:
        self.attempt += 1
        return self.attempt

    def send(self, nodes: Iterable[Node], message: p.ToAgent) -> None:
        self.actions += [e.Send(node.name, message) for node in nodes if not node.is_gone]

    def log(self, event: str, reason: str, **details: object) -> None:
        self.actions.append(e.Log(event, reason, "info", details))

    def note(self, event: str, reason: str, **details: object) -> None:
        self.actions.append(e.Log(event, reason, "quiet", details))

    def warn(self, event: str, reason: str, **details: object) -> None:
        self.actions.append(e.Log(event, reason, "warning", details))

    def warn_once(self, event: str, reason: str, **details: object) -> None:
        if self.is_news(reason):
            self.warn(event, reason, **details)

    def has_said(self, topic: str) -> bool:
        return topic in self._said

    def is_news(self, topic: str) -> bool:
        is_new = topic not in self._said
        self._said.add(topic)
        return is_new

    def answer(self, node: Node, status: Literal[0, 1, 2], reason: str) -> None:
        if node.request:
            self.actions.append(e.Answer(node.request.ticket, p.Outcome(status, reason)))
            node.request = None
