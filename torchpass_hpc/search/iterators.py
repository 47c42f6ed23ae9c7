"""Iterators over data that know their place, and can be sent back to it."""

from __future__ import annotations

import functools
import inspect
import io
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import GeneratorType, ModuleType
from typing import Any

from torch.nn import Module
from torch.utils.data import DataLoader, IterableDataset

from torchpass_hpc import data
from torchpass_hpc.catalog import kinds
from torchpass_hpc.imports import when_imported
from torchpass_hpc.refusal import Refusal
from torchpass_hpc.source.resumable_generators import is_resumable
from torchpass_hpc.source.user_code import is_own_module
from torchpass_hpc.stored import stored_as
from torchpass_hpc.values import digest, samples

_thread = threading.local()
_all: weakref.WeakSet[ResumableIterator] = weakref.WeakSet()


class ResumableIterator:
    """What `iter(loader)` gives."""

    source: Any = None
    count = 0
    is_over = False
    is_one_shot = False
    _cursor: data.Cursor | None = None
    _name = b""
    _last: samples.BatchSample | None = None
    _is_watched = False

    def __init__(self, source: Any, as_stock: bool = False) -> None:
        self.source, self._as_stock = source, as_stock
        self.is_one_shot = isinstance(source, Iterator) and not as_stock
        self._name = os.urandom(8)
        _all.add(self)
        with _fetching():
            self._cursor = data.open_cursor(source, as_stock)

    def __iter__(self) -> ResumableIterator:
        return self

    def __next__(self) -> Any:
        if self._cursor is None:
            raise StopIteration
        try:
            with _fetching():
                item = next(self._cursor)
        except StopIteration:
            self._end()
            raise
        self.count += 1
        self._last = samples.BatchSample(item) if self._is_watched else None
        return item

    def __length_hint__(self) -> int:
        return max(0, len(self.source) - self.count)

    def __len__(self) -> int:
        return len(self.source)

    def __bool__(self) -> bool:
        return True

    def __del__(self) -> None:
        if self._cursor:
            self._cursor.close()

    def mark(self) -> tuple[Any, ...] | None:
        self._is_watched = True
        last = self._last and self._last.digest()
        return (self._name, self._as_stock, self._cursor.mark(), last) if self._cursor else None

    def go_to(self, source: Any, count: int, is_over: bool, mark: tuple[Any, ...] | None) -> bool:
        """Whether it had to move. It fetches the last item again, to see that it is the same."""
        self.source = self.source if source is None else source
        _all.add(self)
        if mark is None:
            self._end()
            self.count = count
            return False
        name, self._as_stock, position, last = mark
        if (name, count, False) == (self._name, self.count, self.is_over):
            return False
        if self.is_one_shot and self.count:
            raise Refusal("its source is an iterator, which cannot go back")
        self._end()
        with _fetching():
            self._cursor = data.resume_cursor(self.source, position, self._as_stock)
            item = next(self._cursor, self) if count else None
            self._cursor.settle()
        if item is self:
            raise Refusal("its data ends before the job's place in it")
        self._last = samples.BatchSample(item)
        is_whole = last is not None and samples.SAMPLED.keys() - last
        found = digest.digest(item) if is_whole else self._last.digest()
        if count and last is not None and (path := digest.first_difference(last, found)):
            raise Refusal(
                f"batch {count - 1} comes out differently the second time (at {path}); "
                "seed whatever shuffles or augments the data"
            )
        self._name, self.count, self.is_over, self._is_watched = name, count, is_over, True
        return True

    def _end(self) -> None:
        cursor, self._cursor, self.is_over = self._cursor, None, True
        if cursor:
            cursor.close()


@stored_as("bar_iterator")
class BarIterator:
    """tqdm's own iterator is a generator that could not be resumed."""

    def __init__(self, bar: Any, is_loops_own: bool) -> None:
        self.bar = bar
        self.is_loops_own = is_loops_own
        self.items: Iterator[Any] | None = None

    def __iter__(self) -> BarIterator:
        return self

    def __next__(self) -> Any:
        if self.items is None:
            self.items = iter(readable(self.bar.iterable, True) if self.is_loops_own else self.bar.iterable)
        else:
            self.bar.update(1)
        try:
            return next(self.items)
        except StopIteration:
            self.bar.close()
            raise

    def __del__(self) -> None:
        if "bar" in vars(self):
            self.bar.close()


BarIterator.__name__ = "BarReading"  # As stored graphs have it.


class _Openable:
    def __init__(self, open_it: Callable[[], Iterator[Any]]) -> None:
        self._open = open_it

    def __iter__(self) -> Iterator[Any]:
        return self._open()


def readable(source: Any, is_loops_own: bool) -> Iterable[Any]:
    """Most iterators are carried as they are. Others are wrapped, to be replayed or reloaded."""
    if not _is_fetching():
        if _is_bar(source):
            return _Openable(functools.partial(BarIterator, source, is_loops_own))
        if _needs_cursor(source, is_loops_own):
            return _Openable(functools.partial(ResumableIterator, source))
    return source  # type: ignore[no-any-return]


def objects_being_read() -> Iterator[object]:
    """Those whose state a cursor carries, and checks by its batches."""
    return data.objects_behind(*(each.source for each in list(_all)))


def reloaded_streams() -> set[int]:
    """The ids of the sources that have gone to their place by `load_state_dict`.

    Such a one gives the same batches, but may have read further ahead than the original had.
    """
    return streams_behind(each.source for each in list(_all) if not each.is_over)


def streams_behind(sources: Iterable[Any]) -> set[int]:
    open_here = [each for each in sources if not getattr(each, "num_workers", 0)]
    streams = [getattr(each, "dataset", each) if data.is_stock_loader(each) else each for each in open_here]
    behind = data.objects_behind(*(each for each in streams if hasattr(each, "__iter__")), with_loaders=False)
    return {id(each) for each in behind if is_stream(each)}


def is_stream(thing: object) -> bool:
    is_loadable = hasattr(type(thing), "load_state_dict") and hasattr(thing, "__iter__")
    return is_loadable and not isinstance(thing, Module)


def follow_loaders(is_followed: Callable[[], object]) -> None:
    """From now on loaders and progress bars give out iterators that can be carried."""

    def open_loader(loader: Any) -> ResumableIterator | None:
        is_hidden = isinstance(loader.dataset, IterableDataset) and not data.is_stock_loader(loader)
        return (
            ResumableIterator(loader, as_stock=True)
            if is_followed() and not (_is_fetching() or is_hidden)
            else None
        )

    def patch(module: ModuleType) -> None:
        stock = module.tqdm.__iter__

        @functools.wraps(stock)
        def iterate(bar: Any) -> Any:
            is_the_scripts = is_followed() and is_own_module(sys._getframe(1).f_globals.get("__name__"))
            return BarIterator(bar, False) if is_the_scripts and not _is_fetching() else stock(bar)

        module.tqdm.__iter__ = iterate

    data.open_loaders_with(open_loader)
    when_imported("tqdm.std", patch)


def _is_bar(source: Any) -> bool:
    tqdm = sys.modules.get("tqdm.std")
    return bool(tqdm and isinstance(source, tqdm.tqdm) and source.iterable is not None)


def _needs_cursor(source: Any, is_loops_own: bool) -> bool:
    if isinstance(source, GeneratorType):
        return is_loops_own and not is_resumable(source.gi_code)
    if isinstance(source, io.IOBase):
        return is_loops_own
    if isinstance(source, IterableDataset):
        return True
    opener = getattr(type(source), "__iter__", None)
    if not inspect.isfunction(opener) or isinstance(source, Iterator) or data.is_stock_loader(source):
        return False
    if inspect.isgeneratorfunction(opener):
        if is_resumable(opener.__code__):
            return False
    elif is_own_module(opener.__module__):
        return False
    module = kinds.module_of(opener)
    is_of_torch = module.startswith(("torch.", "torchpass_hpc.")) and "utils.data" not in module
    is_of_python = module.partition(".")[0] in sys.stdlib_module_names and not is_own_module(module)
    # Following every item is too dear for a table that the set-up goes through.
    is_table = hasattr(type(source), "__getitem__") and not isinstance(source, DataLoader)
    return not (is_of_torch or is_of_python) and (is_loops_own or not is_table)


def _is_fetching() -> bool:
    """A cursor follows whatever its source opens."""
    return getattr(_thread, "is_fetching", False) or data.current_owner() is not None


@contextmanager
def _fetching() -> Iterator[None]:
    outer, _thread.is_fetching = getattr(_thread, "is_fetching", False), True
    try:
        yield
    finally:
        _thread.is_fetching = outer
