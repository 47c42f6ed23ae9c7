"""What a map-style dataset or a collate function remembers inside a worker, such as a buffer of samples.

Small plain values are carried. Anything else that keeps changing may be a cache or may decide the next batch,
so the loader is then replayed from the start of its pass.
"""

import pickle
import types
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from torchpass_hpc.loop.data import frozen
from torchpass_hpc.loop.data.walk import Path, attributes, globals_reached, walk

Carried = dict[Path, tuple[bytes, bool]]
"""Each changed attribute's value, and whether it is still the set-up's object."""

_MOST_ITEMS, _MOST_BYTES = 4096, 1 << 18
_SCALARS = (type(None), bool, int, float, str)
_CONTAINERS = (list, tuple, dict, set, deque)


class _Look(NamedTuple):
    identity: int
    size: int
    contents: bytes | None


class WorkerMemory:
    def __init__(self, roots: Mapping[str, object]) -> None:
        self._owners = {path: attributes(thing) for path, thing in walk(roots) if attributes(thing)}
        self._names: dict[Path, set[str]] = {}
        """Of a module's globals, only those that the dataset's code names."""
        for _, thing in walk(roots):
            for space, name in globals_reached(thing if type(thing) is types.FunctionType else type(thing)):
                self._owners[path := ("module", space["__name__"])] = space
                self._names.setdefault(path, set()).add(name)
        self._unreadable: set[Path] = set()
        self._first = {path: self._look(path) for path in self._owners}
        self._latest = dict(self._first)
        self._has_lost: set[Path] = set()
        self._keeps_changing = False

    def capture(self) -> tuple[Carried, bool]:
        """Also whether that is all. A new worker opens a file on first use as this one did."""
        carried: Carried = {}
        is_complete = True
        for path, first in self._first.items():
            before, now = self._latest[path], self._look(path)
            self._latest[path] = now
            changed = {name: look for name, look in now.items() if look != first.get(name)}
            if all(look.contents is not None for look in changed.values()):
                for name, look in changed.items():
                    is_in_place = name in first and look.identity == first[name].identity != 0
                    carried[(*path, name)] = (look.contents or b"", is_in_place)
            elif now != before:
                self._keeps_changing |= path in self._has_lost
                self._has_lost.add(path)
                is_complete = False
        return carried, is_complete and not self._keeps_changing

    def restore(self, carried: Carried) -> None:
        for path, (contents, is_in_place) in carried.items():
            members, name, value = self._owners[path[:-1]], str(path[-1]), pickle.loads(contents)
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

    def _look(self, path: Path) -> dict[str, _Look]:
        looks, generators = {}, frozen.generator_types()
        for name, value in list(self._owners[path].items()):
            if path in self._names and name not in self._names[path]:
                continue
            if type(value) in _SCALARS:
                looks[name] = _Look(0, 0, pickle.dumps(value))
            elif not isinstance(value, generators):  # `Holdings` has those.
                size = len(value) if isinstance(value, _CONTAINERS) else 0
                looks[name] = _Look(id(value), size, self._contents((*path, name), value, size))
        return looks

    def _contents(self, path: Path, value: Any, size: int) -> bytes | None:
        if path not in self._unreadable and size <= _MOST_ITEMS and _is_private_and_small(value):
            contents = frozen.freeze_plain(value)
            if contents is not None and len(contents) <= _MOST_BYTES:
                return contents
        self._unreadable.add(path)
        return None


def _is_private_and_small(value: Any) -> bool:
    """Shared memory is the training process's to change."""
    if isinstance(value, torch.Tensor):
        return value.layout is torch.strided and value.nbytes <= _MOST_BYTES and not value.is_shared()
    if type(value).__name__ == "ndarray":
        return bool(value.nbytes <= _MOST_BYTES and value.flags.owndata)
    return isinstance(value, _CONTAINERS) or type(value).__module__ == "numpy"
