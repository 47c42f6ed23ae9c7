"""Tells whether many objects are exactly as they were, with no Python for each, and without holding them.

It starts from a few objects that the caller has at hand, and reads its way down, one level at a time. Each
level must have the addresses that it had. An address alone proves nothing, since a freed object's goes to a
new one. So an immutable value is held, a weak reference tells of the end of any object that allows one, and
the rest must have the same type and the same contents.
"""

import sys
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from operator import eq, itemgetter
from typing import Any, NamedTuple

import torch

from torchpass_hpc.catalog import kinds
from torchpass_hpc.search.graph import addresses

Picker = Callable[[Sequence[Any]], Sequence[Any]]


class Reader(NamedTuple):
    """Reads one thing from each of many objects, and runs none of the script's code."""

    read: Callable[[Sequence[Any]], Iterable[Any]]
    is_by_identity: bool = True
    """If so, what it gives is watched in turn. Otherwise it gives one plain value for each, to stay equal."""


def picker(positions: Sequence[int]) -> Picker:
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


class Watch:
    def __init__(self, starts: list[Any], readers: Mapping[int, Iterable[Reader]]) -> None:
        """`readers` are by an object's id. Of any other object only the identity counts."""
        self.positions: dict[int, int] = {}
        """By an object's id: where it is in what `read` returns."""
        self._levels: list[tuple[list[tuple[Any, Picker]], bytes]] = []
        self._held: list[Any] = []
        self._references: list[weakref.ref[Any]] = []
        self._ended: list[object] = []
        found, done = list(starts), 0
        typed: list[int] = []
        by_value: dict[Reader, list[int]] = {}
        while done < len(found):
            by_identity: dict[Reader, list[int]] = {}
            for position, thing in enumerate(found[done:], done):
                is_new = self.positions.setdefault(id(thing), position) == position
                # An immutable tuple is still read where that is the way to another node's object.
                if is_new and (not self._hold(thing) or readers.get(id(thing))):
                    typed.append(position)
                    for reader in readers.get(id(thing), ()):
                        (by_identity if reader.is_by_identity else by_value).setdefault(reader, []).append(
                            position
                        )
            done = len(found)
            if steps := [(reader.read, picker(each)) for reader, each in by_identity.items()]:
                level = [each for read, pick in steps for each in read(pick(found))]
                self._levels.append((steps, addresses.of(level).tobytes()))
                found += level
        self._typed = picker(typed)
        types = list(map(type, self._typed(found)))
        self._types = addresses.of(types).tobytes()
        self._references += (weakref.ref(each, self._ended.append) for each in set(types))
        steps = [(reader.read, picker(each)) for reader, each in by_value.items()]
        self._values = [(read, pick, list(read(pick(found)))) for read, pick in steps]

    def read(self, starts: Sequence[Any]) -> list[Any] | None:
        """All the objects, given those at the addresses of the first `starts`. None if any has changed."""
        if self._ended:
            return None
        found = list(starts)
        for steps, expected in self._levels:
            level: list[Any] = []
            for read, pick in steps:
                level += read(pick(found))
            if addresses.of(level).tobytes() != expected:
                return None
            found += level
        types = list(map(type, self._typed(found)))
        if addresses.of(types).tobytes() != self._types:
            return None
        for read, pick, values in self._values:
            if not all(map(eq, read(pick(found)), values)):
                return None
        return found

    def _hold(self, thing: Any) -> bool:
        """Whether it is immutable, and so needs no more than that."""
        kind = type(thing)
        if is_immutable(thing):
            self._held.append(thing)
            return True
        # With a weak reference, torch will not swap a tensor, and NumPy will not resize an array.
        array = getattr(sys.modules.get("numpy"), "ndarray", ())
        if kind.__weakrefoffset__ and not issubclass(kind, (torch.Tensor, array, dict, set)):
            with suppress(TypeError):
                self._references.append(weakref.ref(thing, self._ended.append))
        return False


def is_immutable(thing: Any) -> bool:
    kind = type(thing)
    return kind in kinds.ATOMS or kind is int or (kind is tuple and all(map(is_immutable, thing)))
