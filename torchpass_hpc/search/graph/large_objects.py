"""Large things from the set-up, such as a data set in memory, are not carried unless they change.

Each is checked for every snapshot. The first few megabytes of them are carried all the same, so that it does
not matter whether a replacement's set-up makes those alike.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from torchpass_hpc.catalog import kinds
from torchpass_hpc.search.graph import baseline, hashing, version1
from torchpass_hpc.search.graph.baseline import Baseline

LARGE_BYTES = 1 << 18
WIDE = 512
ALWAYS_CARRIED_BYTES = 1 << 23
_BYTES_PER_ITEM, _BYTES_PER_OBJECT = 64, 1 << 12
"""As many bytes of a tensor take as long to carry as one of these."""


@dataclass
class _LargeObject:
    thing: Any
    fingerprint: str
    baseline: Baseline


class LargeObjects:
    """Those that are still as the set-up left them."""

    def __init__(self) -> None:
        self.texts: set[int] = set()
        """The ids of those that are strings or bytes."""
        self._known: dict[int, _LargeObject] = {}
        self._carried: dict[int, Any] = {}
        self._changed: set[int] = set()
        self._room = ALWAYS_CARRIED_BYTES
        self._owners: dict[int, _LargeObject] = {}
        """By the id of each object inside one."""

    def note(self, thing: Any) -> None:
        if id(thing) in self._known or id(thing) in self._carried:
            return
        if (found := hashing.fingerprint(thing)) is None:
            return
        before, is_text = Baseline(), type(thing) in (str, bytes)
        inside = [] if is_text else before.add([thing])[1:]
        items = sum(len(each) for each in (thing, *inside) if type(each) in (list, tuple, dict, set))
        # A tensor that is carried takes along all that shares its memory.
        size = thing.untyped_storage().nbytes() if isinstance(thing, torch.Tensor) else hashing.size_of(found)
        cost = size + items * _BYTES_PER_ITEM + len(inside) * _BYTES_PER_OBJECT
        # A DTensor's placement has nothing that a set-up could make differently.
        if cost <= self._room and not kinds.module_of(type(thing)).startswith("torch.distributed"):
            self._room -= cost
            self._carried[id(thing)] = thing
            return
        self._known[id(thing)] = known = _LargeObject(thing, found, before)
        self._owners.update((id(each), known) for each in inside if id(each) not in self._owners)
        if is_text:
            self.texts.add(id(thing))

    def end_setup(self) -> None:
        self._carried = {}

    def fingerprint(self, thing: Any) -> str | None:
        """None for what is not known to be constant."""
        known = self._known.get(id(thing))
        return known.fingerprint if known else None

    def count(self) -> int:
        return len(self._known)

    def has_none_of(self, identities: list[int]) -> bool:
        """Whether none of those objects is one of them, or inside one."""
        return self._known.keys().isdisjoint(identities) and self._owners.keys().isdisjoint(identities)

    def has_changed(self, thing: Any) -> bool:
        return id(thing) in self._changed

    def fingerprint_in(self, version: int, thing: Any) -> str | None:
        """As a graph of that version would have it."""
        return version1.fingerprint(thing) if version == 1 else self.fingerprint(thing)

    def home_of(self, thing: Any) -> tuple[Any, Any] | None:
        """For an object inside a large one: what holds it there, and under which key."""
        if not (owner := self._owners.get(id(thing))) or id(thing) in self._known:
            return None
        home = step = owner.baseline.parents[id(thing)]
        while step[0] is not owner.thing and step[1] is not None:
            step = owner.baseline.parents[id(step[0])]
        with suppress(LookupError):
            if step[1] is not None and baseline.child(*home) is thing:
                return home
        return None

    def forget(self, identity: int) -> None:
        if known := self._known.pop(identity, None):
            self.texts.discard(identity)
            self._owners = {each: owner for each, owner in self._owners.items() if owner is not known}

    def review(self) -> bool:
        """Drops those that have changed, and says whether there were any."""
        changed = [key for key, each in self._known.items() if any(True for _ in each.baseline.changed())]
        for identity in changed:
            self.forget(identity)
        self._changed.update(changed)
        return bool(changed)
