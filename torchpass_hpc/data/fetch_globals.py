"""The script's globals that a dataset names, such as a counter, kept for fetching a batch again."""

import copy
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from torchpass_hpc.data.walk import globals_named
from torchpass_hpc.values import trees

Changes = dict[tuple[str, str], tuple[Any, Any]]
"""By module and name: the value before the latest fetch, and the value now."""

_MOST_ITEMS = 64
_SCALARS = frozenset({type(None), bool, int, float, str})
_CONTAINERS = frozenset({list, deque, set, dict, defaultdict, Counter})


class _Look(NamedTuple):
    identity: int  # 0 for a scalar
    is_plain: bool
    value: Any  # if not plain, its length


class FetchGlobals:
    """Scalars, and short containers of them that are changed in place."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        self._spaces = {(space["__name__"], name): space for space, name in globals_named(roots)}
        self._before: dict[tuple[str, str], _Look] = {}

    @contextmanager
    def fetching(self, again: Changes) -> Iterator[None]:
        """`again` is from the first time that this batch was fetched."""
        self._assign({place: before for place, (before, _) in again.items()})
        self._before = self._look()
        try:
            yield
            # What changes along with anything else may be the key of a cache, and wrong without it.
            pairs = ((self._before[place], after) for place, after in self._look().items())
            if not all(before == after or _is_settable(before, after) for before, after in pairs):
                self._before = {}
        finally:
            self._assign({place: now for place, (_, now) in again.items()})

    def changes(self) -> Changes:
        now = self._look()
        return {
            place: (before.value, now[place].value)
            for place, before in self._before.items()
            if before != now[place] and _is_settable(before, now[place])
        }

    def _look(self) -> dict[tuple[str, str], _Look]:
        return {place: _look_at(space.get(place[1])) for place, space in self._spaces.items()}

    def _assign(self, values: dict[tuple[str, str], Any]) -> None:
        for place in values.keys() & self._spaces.keys():
            space, value = self._spaces[place], values[place]
            old: Any = space.get(place[1])
            if type(value) in _SCALARS:
                space[place[1]] = value
            elif type(old) in _CONTAINERS and isinstance(old, type(value)):
                trees.refill(old, value)


def _is_settable(before: _Look, after: _Look) -> bool:
    return before.is_plain and after.is_plain and before.identity == after.identity


def _look_at(value: Any) -> _Look:
    if type(value) in _SCALARS:
        return _Look(0, True, value)
    if type(value) not in _CONTAINERS:
        return _Look(id(value), False, 0)
    if len(value) <= _MOST_ITEMS:
        plain = dict(value) if isinstance(value, dict) else copy.copy(value)
        items = [*plain, *plain.values()] if isinstance(plain, dict) else plain
        if _SCALARS.issuperset(map(type, items)):
            return _Look(id(value), True, plain)
    return _Look(id(value), False, len(value))
