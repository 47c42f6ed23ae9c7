"""The objects that were there when the set-up ended."""

import pickle
from collections.abc import Iterator
from typing import Any

from torchpass_hpc.search.exemptions import Exemptions
from torchpass_hpc.search.graph import nodes
from torchpass_hpc.search.graph.large_objects import LargeObjects
from torchpass_hpc.search.graph.nodes import Graph
from torchpass_hpc.search.graph.process_local import ProcessValue

_GRAPHS_REMEMBERED = 4
_ADOPTED = -1
_PASSING = ("roots", "scope", "generator", "reading", "left")


class SetupObjects:
    """Numbers the objects that every process's set-up has made, so that they can be restored in place."""

    def __init__(self) -> None:
        self.large_objects = LargeObjects()
        self.exemptions = Exemptions()
        self.own: dict[int, dict[Any, Any]] = {}
        """By an object's id: the code in it that stays this process's own."""
        self.process_values: dict[int, dict[Any, ProcessValue]] = {}
        """By an object's id: the values in it that seem to describe this process."""
        self.packed_skeleton = b""
        self.numbers: dict[int, int] = {}
        """By an object's id."""
        self.adoptions = 0
        self._objects: dict[int, Any] = {}
        self._seen: set[int] = set()
        self._graphs = 0

    def fix(self, graph: Graph, objects: list[Any]) -> None:
        """Frames and iterators are left out: holding them would keep them from ending."""
        self.packed_skeleton = pickle.dumps(nodes.skeleton(graph.nodes))
        self.large_objects.end_setup()
        for number, each in enumerate(objects):
            codec = graph.nodes[number].codec
            if codec not in _PASSING and not (codec == "reduced" and isinstance(each, Iterator)):
                self.numbers[id(each)], self._objects[id(each)] = number, each

    def adopt(self, thing: Any) -> None:
        """Another process's set-up had it."""
        self.adoptions += id(thing) not in self.numbers
        self.numbers.setdefault(id(thing), _ADOPTED)
        self._objects[id(thing)] = thing

    def counterparts(self, packed_skeleton: bytes) -> dict[int, Any]:
        """Our objects, by their numbers in the set-up of the process whose skeleton that is."""
        ours = {
            number: self._objects[identity] for identity, number in self.numbers.items() if number != _ADOPTED
        }
        if packed_skeleton == self.packed_skeleton:
            return ours
        pairs = nodes.pair(pickle.loads(packed_skeleton), pickle.loads(self.packed_skeleton), {0: 0})
        return {theirs: ours[number] for theirs, number in pairs.items() if number in ours}

    def note_seen(self, identities: dict[int, int]) -> None:
        """Lets go of what the script has let go of, once no snapshot can have it any more."""
        self._seen.update(identities)
        self._graphs += 1
        if self._graphs % _GRAPHS_REMEMBERED == 0:
            for identity in self._objects.keys() - self._seen:
                del self._objects[identity], self.numbers[identity]
                self.own.pop(identity, None)
                self.process_values.pop(identity, None)
                self.large_objects.forget(identity)
            self._seen = set()
