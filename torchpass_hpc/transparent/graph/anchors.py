"""The objects that were there when the set-up ended."""

import pickle
from collections.abc import Iterator
from typing import Any

from torchpass_hpc.transparent.graph import nodes
from torchpass_hpc.transparent.graph.constants import Constants
from torchpass_hpc.transparent.graph.exemptions import Exemptions
from torchpass_hpc.transparent.graph.nodes import Picture
from torchpass_hpc.transparent.graph.own_values import Personal

_PICTURES_REMEMBERED = 4
_ADOPTED = -1
_PASSING = ("roots", "scope", "generator", "reading", "left")


class Anchors:
    def __init__(self) -> None:
        self.constants = Constants()
        self.exemptions = Exemptions()
        self.own: dict[int, dict[Any, Any]] = {}
        """By an object's id: the code in it that stays this process's own."""
        self.personal: dict[int, dict[Any, Personal]] = {}
        """By an object's id: the values in it that seem to describe this process."""
        self.packed_outline = b""
        self.numbers: dict[int, int] = {}
        """By an object's id."""
        self._objects: dict[int, Any] = {}
        self._seen: set[int] = set()
        self._pictures = 0

    def fix(self, picture: Picture, objects: list[Any]) -> None:
        """Frames and iterators are left out: holding them would keep them from ending."""
        self.packed_outline = pickle.dumps(nodes.outline(picture.nodes))
        self.constants.end_setup()
        for number, each in enumerate(objects):
            form = picture.nodes[number].form
            if form not in _PASSING and not (form == "reduced" and isinstance(each, Iterator)):
                self.numbers[id(each)], self._objects[id(each)] = number, each

    def adopt(self, thing: Any) -> None:
        """Another process's set-up had it."""
        self.numbers.setdefault(id(thing), _ADOPTED)
        self._objects[id(thing)] = thing

    def counterparts(self, packed_outline: bytes) -> dict[int, Any]:
        """Our objects, by their numbers in the set-up of the process whose outline that is."""
        ours = {
            number: self._objects[identity] for identity, number in self.numbers.items() if number != _ADOPTED
        }
        if packed_outline == self.packed_outline:
            return ours
        pairs = nodes.pair(pickle.loads(packed_outline), pickle.loads(self.packed_outline), {0: 0})
        return {theirs: ours[number] for theirs, number in pairs.items() if number in ours}

    def note_seen(self, identities: dict[int, int]) -> None:
        """Lets go of what the script has let go of, once no snapshot can have it any more."""
        self._seen.update(identities)
        self._pictures += 1
        if self._pictures % _PICTURES_REMEMBERED == 0:
            for identity in self._objects.keys() - self._seen:
                del self._objects[identity], self.numbers[identity]
                self.own.pop(identity, None)
                self.personal.pop(identity, None)
                self.constants.forget(identity)
            self._seen = set()
