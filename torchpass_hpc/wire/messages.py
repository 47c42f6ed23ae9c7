"""What a worker and its agent say to each other. The agent passes most of it on, to or from the coordinator.

Every order and reply carries the number of the attempt that it belongs to; one from another attempt is
dropped. An attempt that changes the membership gives its number to the new generation.
"""

from typing import Literal

import msgspec

from torchpass_hpc.wire.packets import Message

Boundary = tuple[int, int]
"""Which step loop, and which turn of it."""

Origin = Literal["fresh", "live", "warm"]
"""How a worker gets its state: from the script, or from a snapshot beside running or restarted peers."""

Level = Literal["absent", "starting", "refused", "over", "restart", "live"]
"""What a move would do to a rank, from worst to best."""

PieceKind = Literal["record", "snapshot"]

KEY_BYTES = 32
MAX_REASON = 2000


class Address(msgspec.Struct, frozen=True):
    host: str
    port: int


class Attach(Message, frozen=True):
    pid: int


class Welcome(Message, frozen=True):
    """Attached: a live replacement's set-up record, or a restarted worker's snapshot."""

    rank: int
    origin: Origin
    attempt: int
    record_limit: int


class Coverage(Message, frozen=True):
    level: Level
    reason: str = ""


class Notice(Message, frozen=True):
    """Something that the user should read, once however many ranks say it."""

    text: str


class Keep(Message, frozen=True):
    """The attached memory is the agent's from now on."""

    kind: PieceKind
    size: int


class Order(Message, frozen=True):
    attempt: int


class Connect(Order, frozen=True):
    """Build new backends beside the old: the set-up's while training goes on, later groups' in the pause."""

    store: Address
    late: bool


class Promise(Order, frozen=True):
    """Pass no further boundary until told where to stop."""


class StopAt(Order, frozen=True):
    """Stop at the first safe boundary from this one on."""

    boundary: Boundary
    save: bool


class Restore(Order, frozen=True):
    """The snapshot is attached."""


class Commit(Order, frozen=True):
    pass


class Cancel(Order, frozen=True):
    pass


class Raise(Order, frozen=True):
    """Deliver this signal to the script, here at the boundary, and go on."""

    signum: int


class Leave(Order, frozen=True):
    """Exit without running any more of the script."""


class Probe(Order, frozen=True):
    """Answer with `Waiting` if the script is inside torch.distributed."""


class Reply(Message, frozen=True):
    attempt: int


class Prepared(Reply, frozen=True):
    """A replacement has run the set-up and waits for its state."""


class Connected(Reply, frozen=True):
    pass


class Promised(Reply, frozen=True):
    boundary: Boundary


class Passed(Reply, frozen=True):
    """The agreed boundary will not do: this is the earliest that can."""

    boundary: Boundary


class Stopped(Reply, frozen=True):
    boundary: Boundary
    step: int


class Restored(Reply, frozen=True):
    pass


class Resumed(Reply, frozen=True):
    pass


class Waiting(Reply, frozen=True):
    pass


class Refused(Reply, frozen=True):
    reason: str
    restart_would_help: bool = False


WorkerOrder = Connect | Promise | StopAt | Restore | Commit | Cancel | Raise | Leave | Probe
WorkerReply = Prepared | Connected | Promised | Passed | Stopped | Restored | Resumed | Waiting | Refused
ToWorker = Welcome | WorkerOrder
FromWorker = Attach | Coverage | Notice | Keep | WorkerReply
