"""What a worker and its agent say to each other. The agent passes most of it on, to or from the coordinator.

Every order and reply carries the number of the attempt that it belongs to; one from another attempt is
dropped. An attempt that changes the membership gives its number to the new generation.
"""

from collections.abc import Container
from typing import Literal

import msgspec

from torchpass_hpc.stored import stored_as
from torchpass_hpc.wire.packets import Message

Boundary = tuple[int, int]
"""Which step loop, and which iteration of it."""

Round = tuple[int, int]
"""Of agreeing on a snapshot: the term in which the coordinator took its role, and a count."""

Fingerprints = dict[str, dict[str, list[int]]]
"""For each thing that replicas should have alike: the fingerprints found, each with its ranks."""

SnapshotEvery = int | Literal["auto"]

Origin = Literal["fresh", "live", "warm"]
"""How a worker gets its state: from the script, or from a snapshot beside running or restarted peers."""

ProtectionLevel = Literal["absent", "starting", "refused", "over", "restart", "live"]
"""What a move would do to a rank, from worst to best."""

FaultKind = Literal["killed", "frozen", "device", "communication", "hang", "lost", "mismatch"]
"""A mismatch is a step that came out differently after a recovery. The job must stop."""

EndingStage = Literal["", "closed", "returned"]
"""How near a script is to its end: it has destroyed its process group, or has run its last line."""

KEY_BYTES = 32
STACK_SIGNAL_OFFSET = 7
"""A worker writes down its stacks on this real-time signal."""
FATAL_STACK_SIGNAL_OFFSET = 8
"""On this one it does the same, and dies."""
FENCE_SIGNAL_OFFSET = 9
"""With this one it interrupts its own step after a failure."""
EXIT_SIGNAL_OFFSET = 10
"""This one interrupts an exit that hangs. It has a handler only once the script has ended."""
MAX_REASON = 2000
NEGLIGIBLE_BYTES = 16 << 20
"""On one node. No protection is given up to save so little memory."""
MAX_SMALL_SNAPSHOT = 8 << 20
SMALL_SNAPSHOTS_IN_A_PROBE = 5
LONGEST_PIN = 1800.0
"""Seconds. A script that trains on for so long after a signal has not taken it as a request to stop."""


class Address(msgspec.Struct, frozen=True):
    host: str
    port: int


@stored_as("snapshot_id")
class SnapshotId(msgspec.Struct, frozen=True):
    """Where a snapshot was taken."""

    boundary: Boundary
    step: int
    finished: int
    """Optimizer steps before it."""


class Attach(Message, frozen=True):
    """Attached: the file for this worker's stacks."""

    pid: int


class Welcome(Message, frozen=True):
    """Attached: the rank's three kinds of notes, then its set-up record if live, or its snapshot."""

    rank: int
    origin: Origin
    attempt: int
    record_limit: int
    snapshot_every: SnapshotEvery
    hang_timeout: float | None
    heartbeat_timeout: float
    first_rank: int
    nproc: int
    """Of its node."""
    may_swap: bool
    abort_timeout: float
    trial: tuple[int, int] | None = None
    """In a trial: the times, as files have them, between which the job has written its checkpoints."""
    has_warm_up: bool = False
    """Whether the rank's warm-up is attached too, as the last."""
    has_spare_gpus: bool = False


class ProtectionReport(Message, frozen=True):
    level: ProtectionLevel
    reason: str = ""
    has_snapshots: bool = False
    is_guess: bool = False
    """Only the script's source suggests that it trains. What it has done so far may be its real work."""
    has_loop: bool = False
    """It has begun a step loop, though it is still starting."""


class Progress(Message, frozen=True):
    """How far training has come. It goes to the job's record, and nothing waits for it."""

    step: int
    time: float
    """When the rank began that step, in Unix seconds."""
    is_absolute: bool
    """Whether the number is the script's own. Otherwise a cold restart counts from 0 again."""
    finished: int = 0
    """Optimizer steps before it."""
    snapshot_every: SnapshotEvery = 0
    protection_seconds: float = 0.0
    """For how long this process has kept the script waiting, at boundaries and for copies."""
    uses_gpu: bool = False


class Notice(Message, frozen=True):
    """Something that the user should read, once however many ranks say it."""

    text: str
    topic: str = ""
    """Stands for the text where that holds a rank's own figures."""


class SnapshotReady(Message, frozen=True):
    """The attached memory is the agent's from now on: a snapshot, or with no mark the set-up record."""

    size: int
    mark: SnapshotId | None = None
    slices: dict[str, int] = msgspec.field(default_factory=dict)
    """The sizes of the further attachments, by their keys."""
    replica_signature: str = ""
    """The replica sets that reach beyond the node."""
    is_warm_up: bool = False
    """Neither of the two, but what gives the rank's next process the same compiled kernels."""


class RoomWanted(Message, frozen=True):
    """The memory that a rank's snapshots will take."""

    own: int
    sent: int
    """On its backup peer."""
    for_move: int
    """If it keeps none, and takes one only for a move."""
    is_waiting: bool = False
    """For the answer."""


class Room(Message, frozen=True):
    """What the node's memory allows. It comes unasked when the job itself has come to need more."""

    free: int | None
    """In an answer: this rank's share of what snapshots could take at this moment."""
    no_snapshots: str = ""
    """Why it must keep none, if so."""
    no_record: str = ""
    """Why its set-up record is not kept."""


class SmallReady(Message, frozen=True):
    """A small snapshot lies in the attached memory, until the rank takes its next."""

    mark: SnapshotId
    size: int
    checksum: int


class SmallReport(Message, frozen=True):
    """What a small snapshot costs, or why there are none until the next full one."""

    seconds: float
    step_seconds: float
    obstacle: str = ""

    @property
    def share(self) -> float:
        return self.seconds / self.step_seconds if self.step_seconds else 0.0


class ReplicaMismatch(Message, frozen=True):
    """The ranks of this node differ in these replica sets, so none can copy a slice for another."""

    sets: tuple[str, ...]


class Pin(Message, frozen=True):
    """From a worker: its last snapshot before a signal handler ran. To a worker: keep that one."""

    boundary: Boundary | None
    """None withdraws it."""


class Retain(Message, frozen=True):
    """This rank takes no snapshots for now, and that one is its last. None withdraws it."""

    boundary: Boundary | None


class Retained(Message, frozen=True):
    """Do not overwrite the first of `boundaries` that you hold. `heard` are those that ranks ask for."""

    boundaries: tuple[Boundary, ...] = ()
    heard: tuple[Boundary, ...] = ()

    def among(self, held: Container[Boundary]) -> Boundary | None:
        return next((each for each in self.boundaries if each in held), None)


class Trained(Message, frozen=True):
    """This process has begun to train, so its set-up is over, whether or not it has a step loop."""


class Ending(Message, frozen=True):
    stage: EndingStage
    """Empty if it trains on after all."""


class Exiting(Message, frozen=True):
    """The script has ended, well or not. Python now waits for its threads, and runs the exit handlers."""


class ExitWaits(Message, frozen=True):
    """What an exit is waiting for. It comes before the answer to each `WriteStacks`."""

    threads: tuple[int, ...] = ()
    """The native ids of those that may yet end by themselves."""
    is_for_child: bool = False


class Listening(Message, frozen=True):
    thread_id: int
    """Of the thread that receives orders."""


class WriteStacks(Message, frozen=True):
    """Attached: the file for them."""


class SnapshotEvicted(Message, frozen=True):
    """That snapshot's memory is about to be overwritten."""

    boundary: Boundary


class SnapshotReplicated(Message, frozen=True):
    """That snapshot is in the memory of a second node."""

    boundary: Boundary


class PlanSnapshot(Message, frozen=True):
    """Offer a boundary for the next snapshot, `steps` after your last and at least `lead` seconds away."""

    round: Round
    keep: Boundary | None
    """The latest snapshot that all ranks have."""
    steps: int
    step_seconds: float
    lead: float
    takes_small: bool | None = None
    """Whether a small snapshot is to be taken at each step in between. None leaves that as it is."""
    small_seconds: float = 0.0
    """The most that one may cost. 0 while that is not known."""


class SnapshotOffer(Message, frozen=True):
    round: Round
    boundary: Boundary


class SnapshotAt(Message, frozen=True):
    """Take one at the first safe boundary from this one on, if any is given, and report."""

    round: Round
    boundary: Boundary | None


class SnapshotDone(Message, frozen=True):
    round: Round
    held: tuple[SnapshotId, ...]
    """Those that are on a second node too."""
    stall: float
    """For how many seconds the script stood still for its latest snapshot."""
    delay: float
    """By how many a snapshot slows the steps after it."""
    step_seconds: float
    fingerprints: Fingerprints = msgspec.field(default_factory=dict)
    """Of its latest."""


class LoopEnded(Message, frozen=True):
    """From a worker: it has run the last step of this loop. To a worker: so have all."""

    loop: int


class ComputeTime(Message, frozen=True):
    seconds: float
    """For which a rank computes by itself in a step. From an agent: its slowest rank."""


class Fault(Message, frozen=True):
    rank: int
    kind: FaultKind
    text: str
    device: int | None = None
    """The index of the GPU that the rank was using."""


class Order(Message, frozen=True):
    attempt: int


class Connect(Order, frozen=True):
    """Build new backends beside the old. A move builds the set-up's early, while training goes on."""

    store: Address
    groups: Literal["early", "late", "all"]
    moved: tuple[int, ...] = ()
    """The ranks that a move replaces. A group that has none of them may stay as it is."""


class ProposeStop(Order, frozen=True):
    """Pass no further boundary until told where to stop."""

    keep: Boundary | None = None
    """As in `PlanSnapshot`."""


class StopAt(Order, frozen=True):
    """Stop at the first safe boundary from this one on."""

    boundary: Boundary
    save: bool


class Restore(Order, frozen=True):
    """The snapshot is attached."""

    boundary: Boundary


class Donate(Order, frozen=True):
    """Copy these slices of your small snapshot out of the live tensors, and fingerprint all of them."""

    slices: tuple[str, ...]


class Transfer(Order, frozen=True):
    """Send the attached memory over the job's fabric, or fill it. The other worker gets the same name."""

    name: str
    store: Address
    patience: float
    """For how many seconds the other may be silent."""
    holds_pickles: bool
    """Then its checksum must stand up to forgery, since anyone who reaches the store can pose as the peer."""
    is_sender: bool = False
    size: int = 0


class Transferred(Message, frozen=True):
    name: str
    backend: str = ""
    checksum: str = ""
    failure: str = ""


class Commit(Order, frozen=True):
    boundary: Boundary | None = None
    """Where the new generation begins. Snapshots of any other boundary are void."""
    is_member: bool = True
    """False for a node that has no ranks in it."""
    keep: Boundary | None = None
    """Except this earlier one. It serves until the snapshot at `boundary` has been backed up."""
    takes_small: bool | None = None
    """As in `PlanSnapshot`."""


class Cancel(Order, frozen=True):
    pass


class Raise(Order, frozen=True):
    """Deliver this signal to the script, here at the boundary, and go on."""

    signum: int


class Leave(Order, frozen=True):
    """Exit without running any more of the script."""


class Admit(Order, frozen=True):
    """The trial has passed. Apply the changes to files, release the output and train."""


class Abort(Order, frozen=True):
    """Something has failed. Come out of any collective, and park. On NCCL, answer `ReadyToAbort` first."""

    suspects_hang: bool = False
    is_culprit_known: bool = False
    """A worker has been found stopped, so one that is slow to park is under no suspicion."""

    @property
    def seeks_culprit(self) -> bool:
        return self.suspects_hang and not self.is_culprit_known


class AbortCommunicators(Order, frozen=True):
    """Every rank is fenced, parked or dead, so none can use what an aborted collective leaves behind."""


class Reply(Message, frozen=True):
    attempt: int


class Prepared(Reply, frozen=True):
    """A replacement has run the set-up and waits for its state."""


class Connected(Reply, frozen=True):
    pass


class EarliestStop(Reply, frozen=True):
    boundary: Boundary


class StopMissed(Reply, frozen=True):
    """The agreed boundary will not do: this is the earliest that can."""

    boundary: Boundary


class Stopped(Reply, frozen=True):
    mark: SnapshotId


class Restored(Reply, frozen=True):
    pass


class Resumed(Reply, frozen=True):
    pass


class Aborting(Reply, frozen=True):
    pass


class ReadyToAbort(Reply, frozen=True):
    """It is fenced, and waits for `AbortCommunicators`. From an agent: so are all that are not at rest."""


class Parked(Reply, frozen=True):
    earliest: Boundary | None
    """How far back this process can go. None if only a new process can go on, for the `reason`."""
    finished: int
    reason: str = ""
    intact: Boundary | None = None
    """Of a small snapshot whose slices it can donate, since their tensors have the same bits as then."""


class SlicesDonated(Reply, frozen=True):
    """Their memory is attached."""

    sizes: dict[str, int]
    fingerprints: Fingerprints


class Stuck(Reply, frozen=True):
    is_in_collective: bool


class Tried(Reply, frozen=True):
    """What a rank on trial has loaded. It waits for `Admit` or `Leave`."""

    rank: int
    checkpoint: str = ""
    written_at: int = 0


class Refused(Reply, frozen=True):
    reason: str
    restart_would_help: bool = False
    passed_over: SnapshotId | None = None
    """A stored snapshot that has not been read, although it is sound."""


HaltOrder = Abort | AbortCommunicators
WorkerOrder = Connect | ProposeStop | StopAt | Restore | Commit | Cancel | Raise | Leave | Admit | HaltOrder
WorkerReply = (
    Prepared | Connected | EarliestStop | StopMissed | Stopped | Restored | Resumed | Tried | Refused
)
HaltReply = Aborting | ReadyToAbort | Parked | Stuck
RoundOrder = PlanSnapshot | SnapshotAt
RoundReply = SnapshotOffer | SnapshotDone
ToWorker = (
    Welcome
    | Room
    | SnapshotReplicated
    | ReplicaMismatch
    | Pin
    | Retained
    | LoopEnded
    | RoundOrder
    | WorkerOrder
    | Donate
    | Transfer
    | WriteStacks
)
_News = ProtectionReport | Notice | Progress | Pin | Retain | Trained | Ending
FromWorker = (
    Attach
    | Listening
    | Exiting
    | ExitWaits
    | _News
    | RoomWanted
    | SnapshotReady
    | SmallReady
    | SmallReport
    | SlicesDonated
    | Transferred
    | SnapshotEvicted
    | RoundReply
    | LoopEnded
    | ComputeTime
    | Fault
    | WorkerReply
    | HaltReply
)
