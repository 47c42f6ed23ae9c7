"""The stored form of a graph. It has parts, so that what has not changed need not be pickled again.

A graph of version 1 or 2 is a single part, with no chunks and no addresses.
"""

import io
import pickle
import sys
from array import array
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any

from torchpass_hpc import stored
from torchpass_hpc.search.graph.nodes import HOLE, VERSION, Block, Graph, Node, Value, is_interned

_RECORDS = ("list", "dict")


def dumps(contents: Any, keys: Iterable[Any]) -> bytes:
    """A pickle holds an object once. Addresses do the same across pickles, whose objects lived at once.

    `keys` are those of the dicts in it.
    """
    file = io.BytesIO()
    pickler = pickle.Pickler(file, 5)
    pickler.dump(contents)
    memo = pickler.memo.copy()
    interned = [key for key in set(filter(str.__instancecheck__, keys)) if is_interned(key)]
    pickler.dump((array("Q", memo).tobytes(), list(map(itemgetter(1), memo.values())), interned))
    return file.getvalue()


def pack_nodes(graph: Graph, objects: list[Any], numbers: Sequence[int], blocks: list[Block]) -> bytes:
    """Only the payloads need the archive's pickler, which is slow."""
    nodes = [tuple(graph.nodes[each]) for each in numbers]
    from_setup = {each: graph.from_setup[each] for each in numbers if each in graph.from_setup}
    records = {id(objects[each]): each for each in numbers if graph.nodes[each].codec in _RECORDS}
    keys = [key for each in numbers for key in graph.nodes[each].keys or ()]
    return dumps((list(numbers), nodes, from_setup, list(map(tuple, blocks)), records), keys)


def pack(
    graph: Graph, earlier: Sequence[bytes], latest: bytes, wrap: Callable[[bytes], object]
) -> dict[str, Any]:
    chunks = {number: [list(map(wrap, each)) for each in both] for number, both in graph.chunks.items()}
    return {
        "nodes": latest,
        "earlier": list(map(wrap, earlier)),
        "chunks": chunks,
        "payloads": graph.payloads,
        "version": VERSION,
    }


def unpack(packed: dict[str, Any]) -> Graph:
    graph = Graph(payloads=packed["payloads"], version=packed["version"])
    if graph.version < 3:
        nodes, graph.from_setup, blocks = stored.loads(packed["nodes"])
        graph.nodes, graph.blocks = [*map(Node._make, nodes)], [*map(Block._make, blocks)]
        keys = packed.get("interned", ())
    else:
        keys = _Joiner(graph).join([*packed["earlier"], packed["nodes"]], packed["chunks"])
    interned = {key: sys.intern(key) for key in keys}
    for number, node in enumerate(graph.nodes):
        if node.codec == "named":
            graph.nodes[number] = node._replace(data=stored.migrated(*node.data))
        if node.keys and interned:
            node.keys[:] = [interned.get(key, key) if type(key) is str else key for key in node.keys]
    return graph


class _Joiner:
    """Makes of the parts the graph that one walk would have given, apart from its numbering."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._loaded: list[Any] = []
        self._addresses: dict[int, int] = {}
        """By the id of an object that has been loaded."""
        self._values: dict[object, Any] = {}
        self._records: dict[int, int] = {}
        """The nodes of lists and dicts. Like the values, they go by their addresses."""
        self._interned: list[str] = []

    def join(self, parts: list[Any], chunks: dict[int, list[list[Any]]]) -> list[str]:
        """Returns the keys that were interned."""
        graph = self._graph
        for part in parts:
            numbers, nodes, from_setup, blocks, records = self._load(part)
            graph.nodes += [HOLE] * (max(numbers, default=-1) + 1 - len(graph.nodes))
            for number, node in zip(numbers, map(Node._make, nodes), strict=True):
                graph.nodes[number] = self._with_shared_values(node) if chunks or len(parts) > 1 else node
            graph.from_setup |= from_setup
            graph.blocks += map(Block._make, blocks)
            self._records |= records
        for number, both in chunks.items():
            node = graph.nodes[number]
            items, *keys = ([self._item(item) for part in each for item in self._load(part)] for each in both)
            for position, value in zip(node.keys or (), node.items, strict=True):
                items[position] = value
            graph.nodes[number] = node._replace(items=items, keys=keys[0] if keys else None)
        for number, node in enumerate(graph.nodes if chunks else ()):
            if node.codec == "number" and node.data in self._records:
                graph.nodes[number] = Node("number", "int", items=[[self._records[node.data]]])
        return self._interned

    def _load(self, part: Any) -> Any:
        unpickler = stored.Unpickler(io.BytesIO(part))
        contents, (addresses, things, interned) = unpickler.load(), unpickler.load()
        self._loaded.append(things)
        self._addresses.update(zip(map(id, things), array("Q", addresses), strict=True))
        self._interned += interned
        return contents

    def _with_shared_values(self, node: Node) -> Node:
        attributes = dict(zip(node.attributes, self._shared(node.attributes.values()), strict=True))
        keys = node.keys and self._shared(node.keys)
        return node._replace(attributes=attributes, items=self._shared(node.items), keys=keys)

    def _shared(self, values: Iterable[Value]) -> list[Value]:
        return list(map(self._value, values))

    def _value(self, value: Value) -> Value:
        """The bytes of the script's own pickles depend on which strings and tuples are one object."""
        if type(value) is list or (address := self._addresses.get(id(value))) is None:
            return value
        # Equal texts of one character are loaded as one object. Its address may be that of a copy which
        # the pickler has made and freed, and so also that of some other value.
        key = (address, type(value), value) if type(value) in (str, bytes) else address
        if key not in self._values:
            self._values[key] = tuple(self._shared(value)) if type(value) is tuple else value
        return self._values[key]

    def _item(self, item: Any) -> Value:
        if type(item) not in (list, dict):
            return self._value(item)
        nodes = self._graph.nodes
        number = self._records.setdefault(self._addresses[id(item)], len(nodes))
        if number == len(nodes):
            nodes.append(
                Node("list", "list", None, {}, self._shared(item))
                if type(item) is list
                else Node("dict", "dict", False, {}, self._shared(item.values()), self._shared(item))
            )
        return [number]
