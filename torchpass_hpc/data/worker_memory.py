"""What a map-style dataset or a collate function remembers inside a worker, such as a buffer of samples.

Small plain values are saved. Anything else that keeps changing may be a cache or may decide the next batch,
so the loader is then replayed from the start of its pass. Counters beside it are saved for the next pass.
Persistent workers' next pass would lack the rest, which is refused unless it behaves as a cache.
"""

import pickle
from collections import Counter, deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import xxhash

from torchpass_hpc import stored
from torchpass_hpc.data import attributes
from torchpass_hpc.data.walk import Path, attributes_of, globals_named, walk
from torchpass_hpc.values import rng
from torchpass_hpc.values.torch_internals import writes_to

Carried = dict[Path, tuple[bytes, bool]]
"""Each changed attribute's value, and whether it is still the set-up's object."""

_MOST_ITEMS, _MOST_BYTES = 4096, 1 << 18
_MOST_HASHED_BYTES = 1 << 22
_NUMBER_BYTES = 32
_SCALARS = (type(None), bool, int, float, str)
_CONTAINERS = (list, tuple, dict, set, deque)

_ITEMS_PER_BATCH = 4096
_FEW = 64
_CHANGES = 3
_NUMBERS = (int, float)

_Entries = dict[Any, tuple[bool, Any]]
"""By key or index: whether it is a number, and that number or the object's id."""


class _Look(NamedTuple):
    identity: int
    size: int
    """Or, of a large tensor or array, a number that changes with it."""
    contents: bytes | None


class WorkerMemory:
    """Compares the dataset's attributes and globals with those at the worker's start, after each batch."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        self._owners = {path: attributes_of(thing) for path, thing in walk(roots) if attributes_of(thing)}
        self._names: dict[Path, set[str]] = {}
        """Of a module's globals, only those that the dataset's code names."""
        for space, name in globals_named(roots):
            self._owners[path := ("module", space["__name__"])] = space
            self._names.setdefault(path, set()).add(name)
        self._unreadable: set[Path] = set()
        self._buffers = BufferDetector()
        self._first = {path: self._look(path) for path in self._owners}
        self._latest = dict(self._first)
        self._has_lost: set[Path] = set()
        self._keeps_changing = False
        self._counters: set[Path] = set()
        self._no_counters: set[Path] = set()

    def capture(self) -> tuple[Carried, bool, str]:
        """Also whether that is all, and the name of something that is left out though it is no cache.

        A new worker opens a file on first use as this one did.
        """
        carried: Carried = {}
        is_complete = True
        for path, first in self._first.items():
            before, now = self._latest[path], self._look(path)
            self._latest[path] = now
            changed = {name: look for name, look in now.items() if look != first.get(name)}
            if any(look.contents is None for look in changed.values()):
                if now != before:
                    self._keeps_changing |= path in self._has_lost
                    self._has_lost.add(path)
                    is_complete = False
                    self._note_counters(path, before, now)
                changed = {name: look for name, look in changed.items() if (*path, name) in self._counters}
            for name, look in changed.items():
                is_in_place = name in first and look.identity == first[name].identity != 0
                carried[(*path, name)] = (look.contents or b"", is_in_place)
        return carried, is_complete and not (self._keeps_changing or self._buffers.found), self._buffers.found

    def restore(self, carried: Carried) -> None:
        mixed = {path[:-1] for path, (contents, _) in carried.items() if _number(contents) is None}
        self._counters.update(path for path in carried if path[:-1] not in mixed)
        for path, (contents, is_in_place) in carried.items():
            members, name, value = self._owners[path[:-1]], str(path[-1]), stored.loads(contents)
            old = members.get(name)
            if not is_in_place or isinstance(old, tuple):
                members[name] = value
            elif isinstance(old, dict | set):
                old.clear()
                old.update(value)
            elif isinstance(old, list | deque):
                old.clear()
                old.extend(value)
            else:
                members[name][...] = value

    def _note_counters(self, path: Path, before: dict[str, _Look], now: dict[str, _Look]) -> None:
        """A number that only grows, also while no handle or cache changes, is not the key of one."""
        moved = {name: look for name, look in now.items() if look != before.get(name)}
        is_alone = all(look.contents is not None for look in moved.values())
        for name, look in moved.items():
            old, new = _number(before[name].contents) if name in before else 0, _number(look.contents)
            if old is None or new is None or new < old:
                self._no_counters.add((*path, name))
            elif is_alone:
                self._counters.add((*path, name))
        self._counters -= self._no_counters

    def _look(self, path: Path) -> dict[str, _Look]:
        looks, generators = {}, rng.rng_types()
        for name, value in list(self._owners[path].items()):
            if path in self._names and name not in self._names[path]:
                continue
            if type(value) in _SCALARS:
                looks[name] = _Look(0, 0, pickle.dumps(value))
            elif not isinstance(value, generators):  # `AttributeState` has those.
                size = len(value) if isinstance(value, _CONTAINERS) else 0
                contents = self._contents((*path, name), value, size)
                if contents is None and isinstance(value, list | deque | dict):
                    self._buffers.look((*path, name), value)
                looks[name] = _Look(id(value), size if contents else size or _version(value), contents)
        return looks

    def _contents(self, path: Path, value: Any, size: int) -> bytes | None:
        if path not in self._unreadable and size <= _MOST_ITEMS and _is_private_and_small(value):
            contents = attributes.freeze_plain(value)
            if contents is not None and len(contents) <= _MOST_BYTES:
                return contents
        self._unreadable.add(path)
        return None


def _number(contents: bytes | None) -> float | None:
    value = stored.loads(contents) if contents and len(contents) <= _NUMBER_BYTES else None
    return value if type(value) in (int, float) else None


def _version(value: Any) -> int:
    if isinstance(value, torch.Tensor):
        return writes_to(value)
    is_array = type(value).__name__ == "ndarray" and value.flags.owndata and value.flags.c_contiguous
    is_hashed = is_array and value.dtype.kind in "biufc" and value.nbytes <= _MOST_HASHED_BYTES
    return xxhash.xxh3_64_intdigest(value) if is_hashed else 0


def _is_private_and_small(value: Any) -> bool:
    """Shared memory is the training process's to change."""
    if isinstance(value, torch.Tensor):
        return value.layout is torch.strided and value.nbytes <= _MOST_BYTES and not value.is_shared()
    if type(value).__name__ == "ndarray":
        return bool(value.nbytes <= _MOST_BYTES and value.flags.owndata)
    return isinstance(value, _CONTAINERS) or type(value).__module__ == "numpy"


class BufferDetector:
    """Tells a buffer from a cache, among the containers that cannot be saved. Keeps no entry alive.

    A cache gains and loses entries, and a new worker fills it again. A buffer depends on what was loaded
    before: it is added to, or its entries are overwritten. A long container is read less often.
    """

    def __init__(self) -> None:
        self.found = ""
        """The name of the first buffer."""
        self._latest: dict[Path, _Entries] = {}
        self._looks: Counter[Path] = Counter()
        self._changes: Counter[Path] = Counter()

    def look(self, path: Path, container: Any) -> None:
        self._looks[path] += 1
        if self.found or self._looks[path] % (1 + len(container) // _ITEMS_PER_BATCH):
            return
        is_dict = isinstance(container, dict)
        pairs = list(dict.items(container) if is_dict else enumerate(container))
        now = {
            key: (True, each) if type(each) in _NUMBERS and each == each else (False, id(each))
            for key, each in pairs
            if each is not None
        }
        before, self._latest[path] = self._latest.get(path, now), now
        if now == before:
            return
        if _is_overwritten(before, now) or (not is_dict and _is_added_to(before, now, len(pairs))):
            self._changes[path] += 1
            if self._changes[path] >= _CHANGES:
                self.found = ".".join(map(str, path[1:] if path[0] == "module" else path))


def _is_overwritten(before: _Entries, now: _Entries) -> bool:
    """A small cache may have dropped an entry and loaded it again. A new shard replaces all of them."""
    changed = [old for key, old in before.items() if now.get(key, old) != old]
    if not changed or not before.keys() <= now.keys() or len(changed) > len(before) / 2:
        return False
    return len(before) > _FEW or any(is_number for is_number, _ in changed)


def _is_added_to(before: _Entries, now: _Entries, length: int) -> bool:
    """Of a sequence without gaps, which keeps most of its objects as it grows or moves along."""
    old, new = set(before.values()), set(now.values())
    is_moved = len(now) > len(before) or all(now.get(key) != before[key] for key in list(before)[:_FEW])
    return len(now) == length and is_moved and len(old & new) > len(old) / 2
