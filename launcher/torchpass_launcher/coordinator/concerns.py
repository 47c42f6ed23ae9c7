"""The parts of the coordinator's state, one for each concern. `Job` holds one of each."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from torchpass_hpc.wire import messages as m
from torchpass_launcher.protocol import messages as p
from torchpass_launcher.protocol.scheduler import NodeFlag, SpareDemand

_ON_ONE_NODE = 3
_IN_ALL = 10
_FORGIVEN_AFTER_STEPS = 10
_MOVE_IS_RECENT = 600.0

Judgement = Literal["retry", "move", "give up"]


@dataclass
class _Run:
    """Failures with hardly any training between them."""

    count: int = 0
    finished: int = 0
    at: float = 0.0
    has_moved: bool = False
    furthest: int = 0
    """The latest snapshot may lie far behind the step at which the job failed."""

    def has_got_on(self, finished: int, reached: int, steps: int) -> bool:
        return finished >= self.finished + steps or reached >= self.furthest + steps

    def extended(self, finished: int, reached: int, now: float, forgiven_after: int) -> "_Run":
        # Only steps forgive. An attempt may last for hours, and still get nowhere.
        run = _Run() if self.has_got_on(finished, reached, forgiven_after) else self
        return _Run(run.count + 1, finished, now, run.has_moved, max(run.furthest, finished, reached))


class RetryBudget:
    """Tells a stray death from a sick node, and a sick node from a broken program.

    `finished` counts the steps in the latest snapshot, and `reached` those before the failure.
    """

    def __init__(self) -> None:
        self._ranks: dict[int, _Run] = {}
        self._job = _Run()
        self._furthest = 0
        """A rank may fail early in a replay, although the job has got far since its last failure."""

    def judge(self, rank: int, finished: int, now: float, reached: int = 0) -> Judgement:
        self._furthest = max(self._furthest, reached)
        run = self._ranks.get(rank, _Run()).extended(finished, self._furthest, now, _FORGIVEN_AFTER_STEPS)
        self._ranks[rank] = run
        if run.has_moved:
            return "give up"
        run.has_moved = run.count >= _ON_ONE_NODE
        return "move" if run.has_moved else "retry"

    def is_trying_a_move(self, now: float) -> bool:
        """Whether a rank's next failure would show that its node was not the cause."""
        return any(run.has_moved and now <= run.at + _MOVE_IS_RECENT for run in self._ranks.values())

    def is_going_nowhere(self, finished: int, now: float, reached: int = 0) -> bool:
        """For failures that strike a different rank each time. Any finished step is progress."""
        self._job = self._job.extended(finished, reached, now, forgiven_after=1)
        return self._job.count > _IN_ALL


class Leadership:
    """This coordinator's term as the leader, and the leases that keep a second leader out."""

    def __init__(self, claim: p.Claim, now: float) -> None:
        self.term = claim.term
        self.since = claim.since
        """The term in which this node became the leader."""
        self.members = frozenset(claim.members)
        self.holders = claim.holders
        self.pending_claims: list[p.Claim] = []
        """Those that are not yet known to be in the state directory, oldest first."""
        self.is_lost = False
        self.was_suspended = False
        """Its own node has stood still, and the others may have gone on without it."""
        self.lease = 0.0
        self.real_time = now
        """Unlike `Job.now`, it includes the time in which the coordinator did not run."""
        self.own_lease_ends = now
        """Until that `real_time`, no quorum can have left for an election."""
        self.doubted_until = now
        """Until that `real_time`, some agents may have."""


@dataclass
class Pin:
    """The snapshot from before the script's signal handler ran, which is the one to store."""

    boundary: m.Boundary
    since: float
    nodes: set[str]
    """Those on which the handler's effect lasts."""
    is_tried: bool = False
    """Whether storing it has been tried."""


@dataclass(frozen=True, eq=False)
class StoreRequest:
    occasion: str
    requeue: p.RequeueKind | None
    since: float
    ticket: int | None = None


@dataclass
class Snapshots:
    """Which snapshots the job has, must keep, or is to store."""

    stale_slots: set[int] = field(default_factory=set)
    """Their ranks have trained on without snapshots."""
    replica_signatures: dict[int, str] = field(default_factory=dict)
    """By slot, so that a replacement is paired with a backup peer before it has taken a snapshot."""
    have_groups_changed: bool = False
    """The last node of a replica group has a new signature, so the backup peers must be chosen again."""
    backup_basis: object = None
    """All that the backup peers were last chosen by."""
    pin: Pin | None = None
    retained: tuple[int, tuple[m.Boundary, ...]] = (0, ())
    """The generation in which it was ordered, and the order."""
    paused_at: m.SnapshotId | None = None
    """The snapshot that an announced warm restart has saved, until a generation has begun."""
    stored: m.SnapshotId | None = None
    """The snapshot that this coordinator has last written to disk."""
    folder: str = ""
    """Where it has written that."""
    is_stored_for_signal: bool = False
    requests: list[StoreRequest] = field(default_factory=list)
    save_at: float | None = None
    """When to store one because of the time limit, which is `lead` seconds later."""
    lead: float = 0.0


@dataclass
class SmallBudget:
    """Whether the ranks take a small snapshot at each step."""

    is_on: bool | None = None
    """None until this coordinator has decided."""
    reports: dict[str, m.SmallReport] = field(default_factory=dict)
    """By node."""
    retry_at: float = 0.0
    told: str = ""


@dataclass
class Budget:
    """The rounds in which ranks agree on their snapshots. A successor learns all of it in its first."""

    round: m.Round | None = None
    """None while a stop or a recovery is under way."""
    count: int = 0
    is_planned: bool = False
    """Whether the round only waits for the ranks' offers."""
    is_ordered: bool = False
    offers: dict[str, m.SnapshotOffer] = field(default_factory=dict)
    reports: dict[str, m.SnapshotDone] = field(default_factory=dict)
    complete: m.SnapshotId | None = None
    """The latest snapshot of which every piece is on two nodes."""
    lead: float = 0.0
    """How many seconds an order is given to reach all ranks."""
    misses: int = 0
    """Rounds in a row that have given no complete snapshot."""
    cost: float = 0.0
    delays: float = 0.0
    """By how many seconds all its snapshots together have slowed the steps after them."""
    step_seconds: float = 0.0
    interval: int = 0
    told: float = 0.0
    """The interval that the log has last given, in seconds."""
    small: SmallBudget = field(default_factory=SmallBudget)


class HealthHistory:
    """What the coordinator remembers of the nodes' findings, beyond each node's own."""

    def __init__(self, claim: p.Claim) -> None:
        self.widespread_until: dict[str, float] = {}
        self.unexplained: dict[str, str] = {}
        self.told = dict.fromkeys(claim.told)
        self.times_told: Counter[str] = Counter()
        self.trails = {trail.slot: trail for trail in claim.trails}
        self.alert_seen_at: dict[int, float] = {}
        self.taints = list(claim.taints)


class Restarts:
    """How often the script has been started again, and how much more it may fail."""

    def __init__(self, claim: p.Claim) -> None:
        self.count = 0
        """Those that count against --max-restarts."""
        self.uncounted = claim.cold_restarts
        self.retry_budget = RetryBudget()
        self.has_started_over = claim.has_started_over
        self.is_on_trial = claim.is_on_trial
        self.checkpoint_written_at = 0
        """Of the latest that a trial has loaded."""


@dataclass
class Setup:
    """What is known of the script's set-up."""

    is_complete: bool
    """Whether all ranks have once completed it."""
    not_alone: str
    """Why no replacement is to run it beside running peers."""
    complete_slots: set[int] = field(default_factory=set)
    seconds: float = 0.0


@dataclass
class Releases:
    """What a coordinator remembers of handing lost nodes back. Its successor asks Slurm again."""

    is_queried: bool = False
    has_no_kill: bool = False
    """Whether the job is known to have that flag."""
    flags: dict[str, NodeFlag] = field(default_factory=dict)
    """Of the last poll, which covers lost nodes too."""
    asked: tuple[str, ...] = ()
    done: set[str] = field(default_factory=set)
    refusals: int = 0
    retry_at: float = 0.0


@dataclass
class SpareRequestState:
    """What a coordinator remembers of asking the queue for spares. Its successor needs none of it."""

    demand: SpareDemand | None = None
    """The last that was sent."""
    unanswered: int = 0
    ask_at: float = 0.0
    coming: tuple[str, ...] = ()
    tries: int = 0
    """Submissions since the slots last changed hands."""
    tried_at: float = 0.0
    holders: tuple[str, ...] = ()
    refusal: str = ""
    quarantined: tuple[str, ...] = ()
    knows_flags: bool = False
    is_closed: bool = False
    requests_since: dict[int, float] = field(default_factory=dict)
