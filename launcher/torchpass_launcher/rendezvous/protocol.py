"""What agents and the coordinator say to each other, beside the orders and replies that agents pass on."""

from typing import Literal

from msgspec import Struct

from torchpass_hpc.wire import messages as m
from torchpass_hpc.wire.packets import Message


class Seat(Struct, frozen=True):
    """The ranks of one training node. They stay together, whichever node holds them."""

    index: int
    first_rank: int
    nproc: int
    seats: int
    world_size: int

    @property
    def ranks(self) -> range:
        return range(self.first_rank, self.first_rank + self.nproc)


class Exit(Struct, frozen=True):
    rank: int
    status: int
    """Negative: killed by that signal."""


class Standing(Message, frozen=True):
    """All that an agent knows of its part in the job. A new coordinator needs nothing else."""

    seat: Seat | None = None
    generation: int = 0
    attempt: int = 0
    restarts: int = 0
    has_left: bool = False
    coverage: m.Coverage = m.Coverage("absent")
    exits: tuple[Exit, ...] = ()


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
    standing: Standing = Standing()
    is_rejoining: bool = False
    leaving_on: int = 0
    """The signal that asked this node to stop under an earlier coordinator."""


class Beat(Message, frozen=True):
    pass


class Signalled(Message, frozen=True):
    signum: int


class OpenStore(m.Order, frozen=True):
    pass


class StoreOpened(m.Reply, frozen=True):
    port: int
    host: str | None = None
    """The user's --master-addr, where that names this node."""


class Fetch(m.Order, frozen=True):
    kind: m.PieceKind
    ranks: tuple[int, ...]
    sources: tuple[m.Address, ...]
    """Ways to one agent, the best first."""


class Fetched(m.Reply, frozen=True):
    size: int
    seconds: float
    interface: str


class Start(m.Order, frozen=True):
    seat: Seat
    store: m.Address
    origin: m.Origin
    restarts: int
    is_replacement: bool


class Signal(m.Order, frozen=True):
    signum: int


class StopWorkers(m.Order, frozen=True):
    signum: int
    """0 if they are already on their way out. After the grace period they are killed."""
    vacate: bool = False


class WorkersStopped(m.Reply, frozen=True):
    pass


class HandOver(Message, frozen=True):
    term: int
    node: str
    address: m.Address


class End(Message, frozen=True):
    status: int
    reason: str = ""


class Migrate(Message, frozen=True):
    """From `torchpass migrate`."""

    node: str
    to: str | None


class Outcome(Message, frozen=True):
    """How a request, or the whole job, ended."""

    status: Literal[0, 1, 2, 75]
    reason: str


ToAgent = m.WorkerOrder | OpenStore | Fetch | Start | Signal | StopWorkers | HandOver | End | Beat
FromAgent = m.WorkerReply | m.Notice | Standing | Beat | Signalled | StoreOpened | Fetched | WorkersStopped
