"""Finds the objects of a class that the script makes, without being told of them."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

Tracked = TypeVar("Tracked")


class Instances(Generic[Tracked]):
    """Numbered in order of creation, which a rerun of the set-up repeats. Keeps none of them alive."""

    def __init__(self, tracked: type[Tracked], on_new: Callable[[Tracked], None] | None = None) -> None:
        self._alive: weakref.WeakValueDictionary[int, Tracked] = weakref.WeakValueDictionary()
        self._count = 0
        self._setup_count: int | None = None
        construct = tracked.__init__

        @functools.wraps(construct)
        def construct_and_note(instance: Any, *args: Any, **kwargs: Any) -> None:
            construct(instance, *args, **kwargs)
            self._alive[self._count] = instance
            self._count += 1
            if on_new:
                on_new(instance)

        tracked.__init__ = construct_and_note  # type: ignore[method-assign, assignment]

    def end_setup(self) -> None:
        self._setup_count = self._count

    def alive(self) -> list[Tracked]:
        return list(self._alive.values())

    def from_setup(self) -> dict[int, Tracked]:
        limit = self._count if self._setup_count is None else self._setup_count
        return {number: instance for number, instance in self._alive.items() if number < limit}
