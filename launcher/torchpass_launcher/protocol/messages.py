"""What agents and the coordinator say to each other, beside the orders and replies that agents pass on."""

import itertools
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct, field, msgpack

from torchpass_hpc.wire import messages as m
from torchpass_hpc.wire.packets import Message
from torchpass_launcher.protocol.findings import Finding, Port
from torchpass_launcher.protocol.scheduler import SpareJob

ExitHang = Literal["waiting", "stuck"]
"""A rank that is waiting at its exit can be interrupted. One that is stuck can only be killed."""


class Slot(Struct, frozen=True):
    """The ranks of one training node. They stay together, whichever node holds them."""

    index: int
    first_rank: int
    nproc: int
    slots: int
    world_size: int

    @property
    def ranks(self) -> range:
        return range(self.first_rank, self.first_rank + self.nproc)


class Exit(Struct, frozen=True):
    rank: int
    status: int
    """Negative: killed by that signal."""


class AgentStatus(Message, frozen=True):
    """All that an agent knows of its part in the job. A new coordinator needs nothing else."""

    slot: Slot | None = None
    generation: int = 0
    attempt: int = 0
    restarts: int = 0
    has_workers: bool = False
    is_settled: bool = False
    """Whether its workers have run undisturbed since that generation began."""
    faults: tuple[m.Fault, ...] = ()
    """What has disturbed them, until a coordinator acts on it. The one that was told may have resigned."""
    has_left: bool = False
    is_quarantined: bool = False
    snapshots_are_stale: bool = False
    holds_copies: bool = True
    """False if it has no memory for those of another node."""
    replica_signature: str | None = None
    """Equal on nodes whose ranks use the same replicated state. None until each has taken a snapshot."""
    protection: m.ProtectionReport = m.ProtectionReport("absent")
    protection_in_loop: m.ProtectionReport = m.ProtectionReport("absent")
    """The same, but a rank that has left its step loop counts as it was before."""
    exits: tuple[Exit, ...] = ()
    setup_seconds: float | None = None
    """How long its slowest rank took to come to its first step. None until all have, once."""
    pin: m.Boundary | None = None
    """The last boundary before a signal handler ran on any of its ranks, while its effect may last."""
    retains: tuple[m.Boundary, ...] = ()
    """The last snapshots of its ranks that take none, because of a write in flight."""
    mismatch: m.Fault | None = None
    """Never withdrawn, so that no later coordinator lets training go on."""
    has_trained: bool = False
    """Whether any worker here has, in any generation."""
    is_in_loop: bool = False
    """Whether any of its ranks is in a step loop, or has died in one."""
    endings: dict[int, m.EndingStage] = field(default_factory=dict)
    """By rank, for those that are near their end."""
    exit_hangs: dict[int, ExitHang] = field(default_factory=dict)
    pids: dict[int, int] = field(default_factory=dict)
    """By rank, for those that run."""

    def faults_with(self, fault: m.Fault) -> tuple[m.Fault, ...]:
        """One that comes in the middle of a change does not explain why the workers are not settled."""
        return (*self.faults, fault) if self.is_settled or self.faults else ()


class Taint(Struct, frozen=True):
    """A GPU may have computed with wrong data, and through their collectives so may all ranks."""

    trusted: m.Boundary | None
    """The latest that is known to be from before."""
    text: str


class Health(Message, frozen=True):
    """All that a node's watcher knows. Each replaces the one before."""

    findings: tuple[Finding, ...] = ()
    suspected: tuple[str, ...] = ()
    """Topics of signs that have not lasted long enough yet."""
    gaps: tuple[str, ...] = ()
    has_gpus: bool = False
    model: str = ""
    nvlink_domain: str = ""
    taint: Taint | None = None
    """Until a generation has begun that is free of it."""
    is_blind: bool = False
    """Its GPUs are not watched at all."""
    lacks_driver: bool = False
    ports: tuple[Port, ...] = ()


class ConfirmFinding(Message, frozen=True):
    """This finding is no noise. Keep it, for later coordinators too."""

    finding: Finding


class CheckGpus(m.Order, frozen=True):
    """Look at the GPUs now."""


class GpusChecked(m.Reply, frozen=True):
    pass


class Contact(Struct, frozen=True):
    host: str
    """The address from which this agent reaches the coordinator."""
    port: int
    dialled: str
    """The address at which it does."""
    fast_host: str | None = None
    """Its address on the interface for state transfers."""


class Hello(Message, frozen=True):
    node: str
    contact: Contact
    node_rank: int | None = None
    nproc: int = 1
    max_restarts: int = 0
    grace: float = 30.0
    stop_signals: tuple[int, ...] = ()
    problem: str = ""
    """Bad input that this agent found."""
    is_users_task: bool = False
    """Whether the user's own srun started it. That srun fails the job if a release kills the agent."""
    exit_hazard: str | None = ""
    """Why no agent of that srun may exit early, either. None if this agent cannot tell."""
    loss_hazard: str = ""
    """Why that srun would not outlive a node."""
    agent_status: AgentStatus = AgentStatus()
    is_rejoining: bool = False
    leaving_on: int = 0
    """The signal that asked this node to stop under an earlier coordinator."""
    switches: tuple[str, ...] = ()
    """Above the node in Slurm's topology, from the top down."""
    health: Health = Health()
    spare_job: SpareJob | None = None
    has_budget: bool = False
    """Whether the coordinator is to set the interval between snapshots."""
    block: str = ""
    """The node's, under Slurm's block topology."""


class AlertMoves(Struct, frozen=True):
    """The nodes that one slot's ranks have left, one after another, for the same health signal."""

    slot: int
    topic: str
    nodes: tuple[str, ...]


class Claim(Struct, frozen=True):
    """One term: who coordinates, and who belongs to the job. It is a file in the state directory."""

    term: int
    node: str
    addresses: tuple[m.Address, ...]
    since: int = 0
    """The term in which this node took the role."""
    members: tuple[str, ...] = ()
    slots: tuple[Slot, ...] = ()
    holders: tuple[str, ...] = ()
    """Who had each slot, for naming a node that is gone."""
    models: tuple[str, ...] = ()
    """Of each slot's GPUs."""
    taints: tuple[tuple[int, Taint], ...] = ()
    """Each with its generation. The node that reported one may be lost next."""
    trails: tuple[AlertMoves, ...] = ()
    has_started_over: bool = False
    """Since it was resumed. The stored snapshot then belongs to a run that this one need not repeat."""
    told: tuple[str, ...] = ()
    """The latest findings that are in the record."""
    mismatch: str = ""
    """What came out differently after a recovery. The node that reported it may be lost next."""
    no_lone_setup: str = ""
    """Why no replacement is to run the set-up beside running peers."""
    has_trained: bool = False
    cold_restarts: int = 0
    is_on_trial: bool = False

    @property
    def brief(self) -> "Claim":
        """Only whom to follow, since a whole claim names all nodes."""
        return Claim(self.term, self.node, self.addresses, self.since)


class Heartbeat(Message, frozen=True):
    sent_at: float
    """By the agent's clock. The coordinator sends it back."""
    lease: float = 0.0
    """For how long after that nobody will give this node up."""
    echoed_at: float = 0.0
    """By the coordinator's clock. The agent sends back the latest that it has got."""


class LogOnly(Message, frozen=True):
    """srun is dead. Output that is left waiting for it would get this node drained when the job ends."""


class EndExitHangs(Message, frozen=True):
    """No rank is at work any more."""

    kills: bool
    """Otherwise it interrupts those that are waiting."""


class Fence(Message, frozen=True):
    """The job has given this node up."""


class Signalled(Message, frozen=True):
    signum: int


class PutFilesBack(m.Order, frozen=True):
    """Those that a recovery has removed, and that a script which starts over may want to load."""

    is_for_all: bool
    """Whether this node also sees to the disks that all share."""


class FilesPutBack(m.Reply, frozen=True):
    pass


class OpenStore(m.Order, frozen=True):
    pass


class StoreOpened(m.Reply, frozen=True):
    port: int
    host: str | None = None
    """The user's --master-addr, where that names this node."""


class BlobKey(Message, frozen=True):
    """A rank's snapshot, or a slice that it needs; with no boundary, its set-up record."""

    rank: int
    boundary: m.Boundary | None
    slice_key: str = ""


class Source(Struct, frozen=True):
    want: BlobKey
    mark: m.SnapshotId | None
    addresses: tuple[m.Address, ...]
    """Ways to one agent, the best first."""


class StepInventory(Struct, frozen=True):
    """A node's holdings of one boundary; with no mark, its set-up records.

    Slices' keys are the lines of a text. Most nodes have the same, which is then split only once.
    """

    mark: m.SnapshotId | None
    needs: dict[str, list[int]]
    """With the ranks that need those slices. Their rank-local states are held."""
    lacks: str
    """Those of all these slices that are not."""
    sizes: bytes
    """Of the rank-local states, then of the other slices. Packed, since only a snapshot's storing asks."""

    def ranks(self) -> Iterable[int]:
        return itertools.chain.from_iterable(self.needs.values())

    def slices(self) -> list[str]:
        lacks = set(self.lacks.splitlines())
        return [key for key in keys_in(self.needs) if key not in lacks]

    def unpack_sizes(self) -> dict[int | str, int]:
        """By rank, and by key."""
        pieces: list[int | str] = [*self.ranks(), *self.slices()]
        return dict(zip(pieces, msgpack.decode(self.sizes, type=list[int]), strict=True))


def keys_in(texts: Iterable[str]) -> Iterable[str]:
    return dict.fromkeys(itertools.chain.from_iterable(map(str.splitlines, texts)))


class SetBackupPeer(Message, frozen=True):
    """Send copies of this node's snapshots to that agent."""

    addresses: tuple[m.Address, ...]


class ListSnapshots(m.Order, frozen=True):
    pass


class DropSnapshots(m.Order, frozen=True):
    """The script starts over, so those of its earlier run are void."""


class SnapshotsListed(m.Reply, frozen=True):
    holdings: tuple[StepInventory, ...]


class Halted(m.Reply, frozen=True):
    """The answer to an abort. A rank that is not parked has no process any more."""

    parked: dict[int, m.Parked]
    hung: tuple[int, ...]
    """Killed for not parking, although they were in no collective."""
    holdings: tuple[StepInventory, ...]
    finished: int = 0
    """The most optimizer steps that any of its ranks had behind it, dead ones too."""


class CollectSlices(m.Order, frozen=True):
    """Have these parked ranks donate what their small snapshot lacks. The number is that of the halt."""

    boundary: m.Boundary
    donors: tuple[int, ...]


class Donated(m.Reply, frozen=True):
    fingerprints: m.Fingerprints


class SettleDonation(m.Order, frozen=True):
    """Keep the donated slices or drop them, and list the snapshots."""

    is_accepted: bool


class Fetch(m.Order, frozen=True):
    sources: tuple[Source, ...]
    is_move: bool = False
    """Then a snapshot's slices come from the same node, and a record has the spare make room for them all."""
    store: m.Address | None = None
    """If given, large pieces go over the job's fabric. Workers find each other there."""


class FabricUse(Struct, frozen=True):
    backend: str = ""
    size: int = 0
    failure: str = ""
    """Why the rest has gone over TCP."""


class Fetched(m.Reply, frozen=True):
    size: int
    seconds: float
    interface: str
    fabric: FabricUse = FabricUse()


class Start(m.Order, frozen=True):
    slot: Slot
    ranks: tuple[int, ...]
    boundary: m.Boundary | None
    """Of the snapshot that a warm start loads."""
    store: m.Address
    origin: m.Origin
    restarts: int
    is_replacement: bool
    """Whether all ranks have once completed the set-up."""
    is_repeat: bool = False
    """Whether workers may have been started before."""
    is_trial: bool = False
    setup_seconds: float = 0.0
    """How long the set-up took with all ranks in it. A later coordinator may have no other node to ask."""


class Signal(m.Order, frozen=True):
    signum: int


class StopWorkers(m.Order, frozen=True):
    signum: int
    """0 if they are already on their way out. After the grace period they are killed."""
    vacate: bool = False
    quarantine: bool = False


class WorkersStopped(m.Reply, frozen=True):
    pass


class Part(Struct, frozen=True):
    piece: int | str
    """A rank, or the key of a slice of replicated state."""
    size: int
    checksum: str


class OpenFolder(m.Order, frozen=True):
    size: int


class FolderOpened(m.Reply, frozen=True):
    path: str


class Write(m.Order, frozen=True):
    folder: str
    boundary: m.Boundary
    ranks: tuple[int, ...]
    slices: tuple[str, ...] = ()


class Written(m.Reply, frozen=True):
    parts: tuple[Part, ...]


class Publish(m.Order, frozen=True):
    folder: str
    mark: m.SnapshotId
    parts: tuple[Part, ...]
    is_wanted: bool = False
    """Whether the user has asked to have it. It then outlasts the end of training."""


class Published(m.Reply, frozen=True):
    pass


class Discard(Message, frozen=True):
    """Delete this launch's stored snapshot."""


class Load(m.Order, frozen=True):
    slot: Slot


class Loaded(m.Reply, frozen=True):
    mark: m.SnapshotId | None


class HandOver(Message, frozen=True):
    claim: Claim


class End(Message, frozen=True):
    status: int
    reason: str = ""
    ends_srun: bool = False
    """Whether the user's srun has to be told to stop waiting for a lost node."""


class Migrate(Message, frozen=True):
    """From `torchpass migrate`."""

    node: str
    to: str | None


class StoreSnapshot(Message, frozen=True):
    """From `torchpass snapshot`."""

    requeue: bool = False
    by_admin: bool = False


RequeueKind = Literal["chain", "planned"]
"""Why a healthy job requeues itself: for --chain, or for a command or maintenance."""


class Outcome(Message, frozen=True):
    """How a request, or the whole job, ended."""

    status: Literal[0, 1, 2, 75]
    reason: str
    ended_by: Literal["", "signal", "requeue"] = ""


StorageOrder = OpenFolder | Write | Publish | Load
StorageReply = FolderOpened | Written | Published | Loaded
NodeOrder = (
    OpenStore
    | Fetch
    | ListSnapshots
    | DropSnapshots
    | PutFilesBack
    | Start
    | Signal
    | StopWorkers
    | CollectSlices
    | SettleDonation
)
NodeReply = (
    StoreOpened | Fetched | SnapshotsListed | Halted | WorkersStopped | GpusChecked | Donated | FilesPutBack
)
ToSupervisor = (
    m.WorkerOrder
    | NodeOrder
    | StorageOrder
    | Discard
    | SetBackupPeer
    | LogOnly
    | EndExitHangs
    | m.LoopEnded
    | m.Pin
    | m.Retained
    | m.RoundOrder
)
ToNode = ToSupervisor | ConfirmFinding | CheckGpus
ToAgent = ToNode | HandOver | End | Fence | Heartbeat
_Report = m.Notice | m.Fault | m.LoopEnded | m.ComputeTime | AgentStatus | Health | Heartbeat | Signalled
FromAgent = (
    m.Progress
    | m.SmallReport
    | m.RoundReply
    | m.WorkerReply
    | m.ReadyToAbort
    | NodeReply
    | StorageReply
    | _Report
)
