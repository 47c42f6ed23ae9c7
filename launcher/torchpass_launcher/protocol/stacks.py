"""The messages of `torchpass stacks`. The leader asks each node, and passes its answer on."""

from msgspec import Struct

from torchpass_hpc.wire.packets import Message

NODE_TIMEOUT = 10.0

Stack = tuple[str, ...]
"""The calls of one thread, the outermost first."""


class AskStacks(Message, frozen=True):
    of_job: bool
    """Otherwise only of the node that is asked."""


class RankStacks(Struct, frozen=True):
    rank: int
    pid: int
    note: str = ""
    threads: tuple[Stack, ...] = ()
    """The main thread comes first."""


class NodeStacks(Message, frozen=True):
    node: str
    host: str
    ranks: tuple[RankStacks, ...]


class StacksDone(Message, frozen=True):
    silent: tuple[str, ...]
    """The nodes that have not answered."""
