"""Notices a source that goes on with an iterator from an earlier step loop, which no replay can reach."""

import gc
import io
import sys
import types
import weakref
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from torchpass_hpc.data.cursor import PositionError, Unknown, attempt, known
from torchpass_hpc.data.iterators import TrackedIterator
from torchpass_hpc.data.loader_info import state_of
from torchpass_hpc.data.walk import attributes_of, global_names

_DEEPEST = 6
_WIDEST = 16

_weakly_held: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_strongly_held: dict[int, Any] = {}  # most built-in iterators take no weak reference


class SharedIteratorCheck:
    def __init__(self, source: object) -> None:
        self._source = source
        self._verdict: Unknown | None = None
        self._has_looked = False

    def after_fetch(self) -> None:
        """Looks once, after the first item: by then a source has replaced the iterators that it renews."""
        if not self._has_looked:
            self._has_looked = True
            self._verdict = attempt(self._look)

    def check(self) -> None:
        known(self._verdict)

    def _look(self) -> None:
        roots = [self._source]
        if isinstance(self._source, DataLoader):
            roots = list(state_of(self._source).objects().values())
        _release_orphans()
        found: dict[int, Any] = {}
        for root in roots:
            _collect(root, found, set(), _DEEPEST if root is self._source else 1)
        shared = [each for key, each in found.items() if key in _weakly_held or key in _strongly_held]
        for key, each in found.items():
            (_weakly_held if type(each).__weakrefoffset__ else _strongly_held)[key] = each
        if shared:
            raise PositionError(
                f"the step loop goes on with a {type(shared[0]).__name__} iterator from an earlier loop, "
                "which cannot be replayed from this epoch's start. Make a new iterator each epoch, use one "
                "step loop for the whole run, or give tp.steps an object with state_dict()."
            )


def _collect(thing: Any, found: dict[int, Any], seen: set[int], depth: int) -> None:
    """Leaves out a built-in iterator around another: holding it could keep a loader's workers alive."""
    if id(thing) in seen or isinstance(thing, DataLoader | io.IOBase):
        return
    seen.add(id(thing))
    count = len(found)
    if depth and not isinstance(thing, TrackedIterator):
        for inner in _inside(thing):
            _collect(inner, found, seen, depth - 1)
    is_opaque = isinstance(thing, Iterator) and not attributes_of(thing)  # attributes are carried
    if is_opaque and (type(thing).__weakrefoffset__ or len(found) == count):
        found[id(thing)] = thing


def _inside(thing: Any) -> list[Any]:
    if isinstance(thing, types.GeneratorType):
        if (frame := thing.gi_frame) is None:
            return []
        named = (frame.f_globals.get(name) for name in global_names(frame.f_code))
        return [*gc.get_referents(thing), *frame.f_locals.values(), *filter(_is_iterator, named)]
    if type(thing) in (list, tuple):
        return list(filter(_is_iterator, thing[:_WIDEST]))
    if attributes_of(thing):
        return list(attributes_of(thing).values())
    return gc.get_referents(thing) if _is_iterator(thing) else []


def _is_iterator(thing: object) -> bool:
    return isinstance(thing, Iterator)


def _release_orphans() -> None:
    alone = {0: object()}
    for key in list(_strongly_held):
        if sys.getrefcount(_strongly_held[key]) <= sys.getrefcount(alone[0]):
            del _strongly_held[key]
