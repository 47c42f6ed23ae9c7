"""What a map-style dataset or a collate function remembers inside a worker, such as a buffer of samples.

Small plain values are carried. Anything else that keeps changing may be a cache or may decide the next batch,
so the loader is then replayed from the start of its pass. Counters beside it are carried to the next pass.
Persistent workers' next pass would lack the rest, which is refused unless it behaves as a cache.
"""

import pickle
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import xxhash

from torchpass_hpc import stored
from torchpass_hpc.loop.data import frozen
from torchpass_hpc.loop.data.buffers import Buffers
from torchpass_hpc.loop.data.walk import Path, attributes, globals_named, walk

Carried = dict[Path, tuple[bytes, bool]]
"""Each changed attribute's value, and whether it is still the set-up's object."""

_MOST_ITEMS, _MOST_BYTES = 4096, 1 << 18
_MOST_HASHED_BYTES = 1 << 22
_NUMBER_BYTES = 32
_SCALARS = (type(None), bool, int, float, str)
_CONTAINERS = (list, tuple, dict, set, deque)


class _Look(NamedTuple):
    identity: int
    size: int
    """Or, of a large tensor or array, a number that changes with it."""
    contents: bytes | None


class WorkerMemory:
    def __init__(self, roots: Mapping[str, object]) -> None:
        self._owners = {path: attributes(thing) for path, thing in walk(roots) if attributes(thing)}
        self._names: dict[Path, set[str]] = {}
        """Of a module's globals, only those that the dataset's code names."""
        for space, name in globals_named(roots):
            self._owners[path := ("module", space["__name__"])] = space
            self._names.setdefault(path, set()).add(name)
        self._unreadable: set[Path] = set()
        self._buffers = Buffers()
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
        looks, generators = {}, frozen.generator_types()
        for name, value in list(self._owners[path].items()):
            if path in self._names and name not in self._names[path]:
                continue
            if type(value) in _SCALARS:
                looks[name] = _Look(0, 0, pickle.dumps(value))
            elif not isinstance(value, generators):  # `Holdings` has those.
                size = len(value) if isinstance(value, _CONTAINERS) else 0
                contents = self._contents((*path, name), value, size)
                if contents is None and isinstance(value, list | deque | dict):
                    self._buffers.look((*path, name), value)
                looks[name] = _Look(id(value), size if contents else size or _version(value), contents)
        return looks

    def _contents(self, path: Path, value: Any, size: int) -> bytes | None:
        if path not in self._unreadable and size <= _MOST_ITEMS and _is_private_and_small(value):
            contents = frozen.freeze_plain(value)
            if contents is not None and len(contents) <= _MOST_BYTES:
                return contents
        self._unreadable.add(path)
        return None


def _number(contents: bytes | None) -> float | None:
    value = stored.loads(contents) if contents and len(contents) <= _NUMBER_BYTES else None
    return value if type(value) in (int, float) else None


def _version(value: Any) -> int:
    if isinstance(value, torch.Tensor):
        return 0 if value.is_inference() else value._version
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
