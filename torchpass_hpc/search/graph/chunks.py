"""Pickles a long list or dict in chunks, and keeps them. So a history that grows costs only its new entries.

A chunk holds plain values, and records: lists and dicts of plain values that were made after the set-up.
Any other item is *loose*, and is encoded for each snapshot like any object.
"""

import gc
from collections.abc import Iterable
from itertools import chain, compress
from operator import not_
from typing import Any

from torchpass_hpc.catalog import kinds
from torchpass_hpc.search.graph import addresses, packing
from torchpass_hpc.search.graph.large_objects import WIDE
from torchpass_hpc.search.graph.setup_objects import SetupObjects

_LEAST_RECORDS = 32
_MOST_ITEMS = 1 << 14
_GROWTH = 4
"""A chunk is packed again with those after it unless it is so many times as long, which keeps them few."""
_RECORDS = frozenset((list, dict))


class Chunks:
    """Those of the containers that the latest snapshot has met."""

    def __init__(self, setup: SetupObjects) -> None:
        self._setup = setup
        self._kept: dict[object, list[Chunk]] = {}
        self._earlier: dict[object, list[Chunk]] = {}

    def begin_walk(self) -> None:
        """The last one may have been given up halfway."""
        self._earlier, self._kept = self._earlier | self._kept, {}

    def end_walk(self) -> None:
        self._earlier = {}

    def is_worthwhile(self, length: int, last: Any) -> bool:
        is_long = length > (WIDE if kinds.is_scalar(last) else _LEAST_RECORDS)
        return is_long and _can_pack(last, self._setup)

    def of(self, owner: object, items: list[Any], are_keys: bool) -> tuple[list["Chunk"], dict[int, Any]]:
        """With the loose items, by position. It tries the chunks that `owner` had.

        It reads copies of slices, which no other thread can change, and which fit in a core's cache.
        """
        chunks: list[Chunk] = []
        loose: dict[int, Any] = {}
        name, start, length = (id(owner), are_keys), 0, len(items)

        def add(chunk: Chunk | None, size: int) -> int:
            piece = items[start : start + size]
            chunk = chunk if chunk and chunk.has(piece) else Chunk(piece, self._setup, are_keys)
            chunks.append(chunk)
            loose.update((start + at, piece[at]) for at in chunk.loose)
            return chunk.length

        earlier = self._earlier.pop(name, [])
        covered = sum(each.length for each in earlier)
        while earlier and (new := length - covered):
            if new > 0 and earlier[-1].length >= min(_GROWTH * new, _MOST_ITEMS - new):
                break
            covered -= earlier.pop().length
        for chunk in earlier:
            start += add(chunk, chunk.length)
        for _ in range(start, length, _MOST_ITEMS):
            start += add(None, _MOST_ITEMS)
        self._kept[name] = chunks
        return chunks, loose


class Chunk:
    """It holds only immutable values of the script's."""

    def __init__(self, items: list[Any], setup: SetupObjects, are_keys: bool) -> None:
        self.length = len(items)
        self.loose: list[int] = []
        self._pointers = addresses.of(items).tobytes()
        if not _can_pack_all(items, setup):
            self.loose = [at for at, each in enumerate(items) if not _can_pack(each, setup)]
            items = list(items)
            for at in self.loose:
                items[at] = None
        self._is_record = bytes(map(_RECORDS.__contains__, map(type, items)))
        records = list(compress(items, self._is_record))
        self.records = len(records)
        self._held = list(compress(items, map(not_, self._is_record)))
        self._versions = self._contents = None
        if set(map(type, records)) == {dict} and addresses.counts_every_write():
            self._versions = addresses.DictVersions(records, may_be_freed=True)
        elif records:
            self._contents = _contents(records)
            self._shapes = _shapes(records)
        self.packed = packing.dumps(items, items if are_keys else chain.from_iterable(_dicts(records)))

    def has(self, items: list[Any]) -> bool:
        """Whether they are its own, and unchanged."""
        if len(items) != self.length or not self._pointers.startswith(addresses.of(items)):
            return False
        if self._versions:
            return not self._versions.written()
        if self._contents is None:
            return True
        records = list(compress(items, self._is_record))
        if not _RECORDS.issuperset(map(type, records)) or _shapes(records) != self._shapes:
            return False
        contents = _contents(records)
        return addresses.of(contents).tobytes() == addresses.of(self._contents).tobytes()


def _dicts(records: list[Any]) -> Iterable[Any]:
    return filter(dict.__instancecheck__, records)


def _contents(records: list[Any]) -> list[Any]:
    dicts = list(_dicts(records))
    lists = gc.get_referents(*filter(list.__instancecheck__, records))
    return [*lists, *chain.from_iterable(dicts), *chain.from_iterable(map(dict.values, dicts))]


def _shapes(records: list[Any]) -> object:
    return list(map(type, records)), list(map(len, records))


def _can_pack(item: Any, setup: SetupObjects) -> bool:
    kind = type(item)
    return kind in kinds.ATOMS or (
        (kind in _RECORDS or kind in (int, tuple)) and _can_pack_all([item], setup)
    )


def _can_pack_all(items: list[Any], setup: SetupObjects) -> bool:
    """Whether the encoder would leave each as it is, or give it a node that leads nowhere."""
    is_record = list(map(_RECORDS.__contains__, map(type, items)))
    records = list(compress(items, is_record))
    identities = list(map(id, records))
    if not (setup.numbers.keys().isdisjoint(identities) and setup.large_objects.has_none_of(identities)):
        return False
    contents = _contents(records)
    if setup.large_objects.texts and not setup.large_objects.texts.isdisjoint(map(id, contents)):
        return False
    values = [*compress(items, map(not_, is_record)), *contents]
    while values:
        types = list(map(type, values))
        if not kinds.ATOMS.issuperset(set(types) - {int, tuple}):
            return False
        if max(compress(values, map({int}.__contains__, types)), default=0) >= kinds.LEAST_ADDRESS:
            return False
        tuples = list(compress(values, map({tuple}.__contains__, types)))
        if max(map(len, tuples), default=0) > WIDE:
            return False
        values = list(chain.from_iterable(tuples))
    return True
