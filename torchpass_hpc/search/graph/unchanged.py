"""The nodes of an earlier graph that a walk takes over, once it has seen that their objects are unchanged.

They keep their numbers. The other objects are walked as ever. Those that a kept node leads to are *pinned*:
they keep their numbers too. A walk may have to pass a pinned object to come to more kept nodes, so these are
checked in *waves*.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from torchpass_hpc.search.graph import packing, process_local
from torchpass_hpc.search.graph.nodes import ABSENT, HOLE, Graph, Node
from torchpass_hpc.search.graph.watch import Reader, Watch, picker
from torchpass_hpc.snapshot.known import Forms
from torchpass_hpc.values.torch_internals import COMM_HOOKS

Readers = Sequence[tuple[Any, Sequence[Reader]]]
"""All that a node was made from: its object and the parts of that, each with what is read from it."""

_DESCRIBED_LAST = ("set", "number", "weakref", "handle")


class Changed(Exception):
    """The walk must start over, and take nothing over."""


class Wave:
    def __init__(
        self, entries: list[int], kept: list[int], pinned: list[int], objects: list[Any], watch: Watch
    ) -> None:
        self.entries = entries
        """The nodes by which the walk comes to it."""
        self.kept, self.pinned = kept, pinned
        self._watch = watch
        self._pick = picker([watch.positions[id(objects[each])] for each in (*kept, *pinned)])

    def objects(self, entries: list[Any]) -> Sequence[Any]:
        """Those of the kept nodes, and then those of the pinned ones."""
        if (found := self._watch.read(entries)) is None:
            raise Changed
        return self._pick(found)


class UnchangedPart:
    """It holds none of the script's objects but immutable values."""

    def __init__(self, graph: Graph, objects: list[Any], readers: Mapping[int, Readers]) -> None:
        """Of the nodes that have `readers`. Raises LookupError if those miss an object that a node has."""
        self.waves = list(_waves(graph.nodes, objects, readers))
        kept = sorted(number for wave in self.waves for number in wave.kept)
        self.kept = {id(objects[each]) for each in kept}
        self.pinned = {number for wave in self.waves for number in wave.pinned}
        self.numbers = {id(objects[each]): each for each in (*kept, *self.pinned)}
        self.nodes = [HOLE] * (max(self.numbers.values(), default=0) + 1)
        self.free = sorted(set(range(len(self.nodes))).difference(self.numbers.values()), reverse=True)
        self.by_codec: dict[str, list[int]] = {}
        for number in kept:
            self.nodes[number] = graph.nodes[number]
            self.by_codec.setdefault(graph.nodes[number].codec, []).append(number)
        tensors, wholes, named = (self.by_codec.get(each, []) for each in ("tensor", "whole", "named"))
        self.tensors, self.wholes = picker(tensors), picker(wholes)
        """Of a walk's objects. They are its first payloads, in this order."""
        self.forms = Forms(self.tensors(objects))
        blocks = {
            graph.nodes[number].recipe: graph.blocks[graph.nodes[number].recipe]._replace(detail=payload)
            for payload, number in enumerate((*tensors, *wholes))
        }
        self.blocks = [blocks.get(each, ABSENT) for each in range(max(blocks, default=-1) + 1)]
        self.packed = packing.pack_nodes(graph, objects, kept, self.blocks)
        self.wrappers = [each for each in self.by_codec.get("model", ()) if _has_hook_states(objects[each])]
        self.derived: dict[object, Any] = {}
        """What others have worked out from the kept objects alone. They must hold none of those here."""
        self._names = [(number, graph.nodes[number].data) for number in named]

    def check_names(self, objects: list[Any]) -> None:
        for number, (module, name) in self._names:
            if process_local.look_up(module, name) is not objects[number]:
                raise Changed

    def check_apart(self, storage: torch.UntypedStorage) -> None:
        """Tensors that share memory are laid out together."""
        if storage.data_ptr() in self.forms.positions:
            raise Changed


def _has_hook_states(model: Any) -> bool:
    return COMM_HOOKS in vars(model)


def _children(node: Node) -> list[int]:
    values = (*node.attributes.values(), *node.items, *(node.keys or ()))
    return [each[0] for each in values if type(each) is list and each]


def _waves(nodes: list[Node], objects: list[Any], readers: Mapping[int, Readers]) -> Iterator[Wave]:
    """Only of what a walk finds before it turns to the nodes that it describes last."""
    seen: set[int] = set()

    def spread(starts: list[int], is_inside: Callable[[int], bool]) -> tuple[list[int], list[int]]:
        """The new nodes that those lead to without leaving one side, and the nodes just beyond."""
        found = [each for each in dict.fromkeys(starts) if each not in seen]
        seen.update(found)
        beyond = []
        for number in found:
            for child in () if nodes[number].codec in _DESCRIBED_LAST else _children(nodes[number]):
                if not is_inside(child):
                    beyond.append(child)
                elif child not in seen:
                    seen.add(child)
                    found.append(child)
        return found, list(dict.fromkeys(beyond))

    pinned = [0]
    while met := [each for each in spread(pinned, lambda each: each not in readers)[1] if each not in seen]:
        # The fewer entries, the fewer variables whose next value would cost a whole walk.
        inner = [child for each in met for child in _children(nodes[each]) if child in readers]
        below = set(spread(inner, readers.__contains__)[0])
        seen.difference_update(below)
        entries, kept, pinned = [], [], []
        for entry in sorted(met, key=below.__contains__):
            if entry not in seen:
                inside, beyond = spread([entry], readers.__contains__)
                entries.append(entry)
                kept += inside
                pinned += beyond
        pinned = list(dict.fromkeys(pinned))
        by_id: dict[int, dict[Reader, None]] = {}
        for thing, each in (part for number in kept for part in readers[number]):
            by_id.setdefault(id(thing), {}).update(dict.fromkeys(each))
        yield Wave(entries, kept, pinned, objects, Watch([objects[each] for each in entries], by_id))
