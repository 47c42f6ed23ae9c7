"""Tells a buffer from a cache, among the containers in a loader's worker that cannot be carried.

A cache gains and loses entries, and a new worker fills it again. A buffer depends on what was loaded before:
it is a sequence that is added to, or its entries are overwritten.
"""

from collections import Counter
from typing import Any

from torchpass_hpc.loop.data.walk import Path

_ITEMS_PER_BATCH = 4096
_FEW = 64
_CHANGES = 3
_NUMBERS = (int, float)

_Entries = dict[Any, tuple[bool, Any]]
"""By key or index: whether it is a number, and that number or the object's id."""


class Buffers:
    """Keeps none of the entries alive. A long container is read less often, so each batch costs the same."""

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
