"""Makes an iterator such as `islice(loader, n)` a second time, so that a survivor can read it again."""

import itertools
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torchpass_hpc.data.iterators import TrackedIterator

Parts = tuple[Any, ...]
"""The loaders, sequences and other iterables that a source is made from."""

_WRAPPERS = (enumerate, zip, itertools.islice, itertools.count)
_OF_SEQUENCES: tuple[type, ...] = (type(iter([])), type(iter(())), type(iter(range(0))))


class Recipe(NamedTuple):
    """It holds none of the parts."""

    make: Callable[..., Any] | None
    """None stands for the next part."""
    arguments: tuple[Any, ...] = ()
    state: object = None

    def build(self, parts: Parts) -> Any:
        return self.build_from(iter(parts))

    def build_from(self, parts: Iterator[Any]) -> Any:
        if self.make is None:
            return next(parts)
        made = self.make(
            *(each.build_from(parts) if type(each) is Recipe else each for each in self.arguments)
        )
        if self.state:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                made.__setstate__(self.state)
        return made


class _Opaque(Exception):
    pass


def take_apart(source: Any) -> tuple[Recipe | None, Parts]:
    """Call before its first item. None for a generator, or if anything else holds an iterator inside it."""
    parts: list[Any] = []
    try:
        return _recipe(source, parts), tuple(parts)
    except _Opaque:
        return None, ()


def _recipe(thing: Any, parts: list[Any]) -> Any:
    if type(thing) is range:
        return Recipe(range, (thing.start, thing.stop, thing.step))
    if not isinstance(thing, Iterator):
        parts.append(thing)
        return Recipe(None)
    if type(thing) is TrackedIterator and not (thing.yielded or thing.owner):
        return Recipe(iter, (_recipe(thing.loader, parts),))
    if type(thing) not in (*_WRAPPERS, *_OF_SEQUENCES):
        raise _Opaque
    make, arguments, state = _reduce(thing)
    alone = [object()]
    for number in range(len(arguments)):
        is_shared = sys.getrefcount(arguments[number]) > sys.getrefcount(alone[0]) + 1
        if is_shared and isinstance(arguments[number], Iterator):
            raise _Opaque
    inner = (each if type(each) in (int, float, type(None)) else _recipe(each, parts) for each in arguments)
    return Recipe(make, tuple(inner), state)


def _reduce(iterator: Any) -> tuple[Callable[..., Any], list[Any], object]:
    """Python 3.12 warns that itertools will stop pickling, and 3.14 has stopped."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            make, arguments, *state = iterator.__reduce__()
    except TypeError:
        raise _Opaque from None
    return make, list(arguments), state[0] if state else None
