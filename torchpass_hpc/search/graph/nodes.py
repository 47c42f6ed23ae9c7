"""A graph of an object graph, as plain data."""

import ctypes
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torchpass_hpc.parallel import compiler

Value = Any
"""An immutable value as it is, or a list: `[n]` is node n, and `[]` is what this process's set-up gave."""

OWN: Value = []
MISSING: Any = type("Missing", (), {})()
"""Stands for an object that this process lacks."""
CLASS = "__class__"
VERSION = 3
"""Of the stored form of a graph."""

_SPECIAL = frozenset(
    f"__{name}__"
    for name in """
        name qualname doc module package loader spec file cached builtins path all annotations annotate
        conditional_annotations warningregistry wrapped dict weakref slots slotnames firstlineno type_params
        static_attributes orig_class signature class defaults kwdefaults default_factory grad self state
    """.split()  # noqa: SIM905
)
_SPECIAL_PREFIXES = ("__cell ", "__torchpass", compiler.MODULE_ALIAS)
_TENSORS = ("Tensor", "Parameter", "DTensor")


def is_special(name: str) -> bool:
    """Python's or the compiler's own, or one under which a codec keeps something that is no attribute."""
    if name in compiler.own_globals:
        return True
    return name[:2] == "__" and (name in _SPECIAL or name.startswith(_SPECIAL_PREFIXES))


def is_interned(text: str) -> bool:
    """Then it is one object with the same word in the script, and a pickle holds it only once."""
    flags = id(text) + object.__basicsize__ + 2 * ctypes.sizeof(ctypes.c_ssize_t)
    return bool(ctypes.c_uint.from_address(flags).value & 3)


class Node(NamedTuple):
    codec: str
    kind: str
    """The name of its type."""
    data: Any = None
    attributes: dict[str, Value] = {}  # noqa: RUF012
    items: list[Value] = []  # noqa: RUF012
    keys: list[Value] | None = None
    recipe: Any = None
    """What it takes to build one, where that may differ between two that are alike."""

    def edges(self) -> Iterator[tuple[Any, int]]:
        """The nodes that it leads to, under labels that do not depend on the process."""
        for name, value in self.attributes.items():
            if type(value) is list and value:
                yield name, value[0]
        if self.codec == "set" or list not in map(type, (*self.items, *(self.keys or ()))):
            return
        for position, value in enumerate(self.items):
            key = position if self.keys is None else self.keys[position]
            if type(key) is list:
                yield ("key", position), key[0]
            if type(value) is list and value:
                yield ((position,) if type(key) is list else (key,)), value[0]


class Block(NamedTuple):
    """The memory that some tensors share, or an array's."""

    how: str
    """`view`: the payload is its only tensor. `span`: its bytes. `constant` and `absent` have no payload.

    `borrowed`: it is part of an array, and `detail` is that array's node, an offset and a size.
    """
    detail: Any = None


HOLE = Node("left", "")
"""For a number that no object has, or whose node is yet to be made."""
ABSENT = Block("absent")


@dataclass
class Graph:
    """The saved form of all that the script's variables lead to: nodes, and the tensors' memory."""

    nodes: list[Node] = field(default_factory=list)
    """The first is the root."""
    from_setup: dict[int, int] = field(default_factory=dict)
    """For each set-up object's node, its number in the graph of the set-up."""
    blocks: list[Block] = field(default_factory=list)
    payloads: list[Any] = field(default_factory=list)
    version: int = VERSION
    chunks: dict[int, list[list[bytes]]] = field(default_factory=dict)
    """Until it is packed: for a long container's node, the chunks of its items, and then of any keys.

    The node itself then has only the loose items, with their positions as its keys.
    """


Skeleton = list[tuple[str, dict[Any, int]]]
"""Each node's kind and edges."""


def skeleton(nodes: list[Node]) -> Skeleton:
    return [(node.kind, dict(node.edges())) for node in nodes]


def pair(
    theirs: Skeleton,
    ours: Skeleton,
    pairs: dict[int, int],
    may_pair: Callable[[int, int], bool] | None = None,
) -> dict[int, int]:
    """Extends `pairs`, nearest first, by the nodes of one kind that the same way leads to.

    Names count before positions, since a list that was made from a set has another order in each process.
    """
    by_name, by_position, tensors_by_position = (deque[tuple[int, int]]() for _ in range(3))
    taken = set(pairs.values())

    def offer_children(their: int, our: int) -> None:
        for label, child in theirs[their][1].items():
            if (match := ours[our][1].get(label)) is None or theirs[child][0] != ours[match][0]:
                continue
            if type(label) is str or type(label[-1]) is str:
                by_name.append((child, match))
            else:
                (tensors_by_position if theirs[child][0] in _TENSORS else by_position).append((child, match))

    for seed in pairs.items():
        offer_children(*seed)
    while waiting := by_name or by_position or tensors_by_position:
        child, match = waiting.popleft()
        if child not in pairs and match not in taken and (may_pair is None or may_pair(child, match)):
            pairs[child] = match
            taken.add(match)
            offer_children(child, match)
    return pairs


def way_to(nodes: list[Node], target: int) -> list[tuple[int, Any]]:
    """From the root: each node that it passes, with the label by which it leaves."""
    came_from: dict[int, tuple[int, Any]] = {}
    waiting = deque([0])
    while waiting and target not in came_from:
        node = nodes[number := waiting.popleft()]
        members = [
            (("item", 0), each[0]) for each in node.items if node.codec == "set" and type(each) is list
        ]
        for label, child in (*node.edges(), *members):
            if child and child not in came_from:
                came_from[child] = (number, label)
                waiting.append(child)
    way = []
    while target in came_from:
        way.append(came_from[target])
        target = way[-1][0]
    return way[::-1]
