"""Picks the cursor for a source."""

import sys
from dataclasses import dataclass
from typing import Any

import torch

from torchpass_hpc.data import creation_sites
from torchpass_hpc.data.cursor import Cursor, diverged
from torchpass_hpc.data.iterators import is_stock_loader, track_loaders
from torchpass_hpc.data.loader_cursors import InlineCursor, InlineMark, WorkersCursor, WorkersMark
from torchpass_hpc.data.loader_info import is_iterable
from torchpass_hpc.data.stream_cursor import StreamCursor, StreamMark
from torchpass_hpc.stored import stored_as


def open_cursor(source: Any, as_stock: bool = False) -> Cursor:
    """Stands in for iter(source). With `as_stock`, for `super().__iter__()` in a subclass of DataLoader."""
    return _cursor(source, None, as_stock)


def resume_cursor(source: Any, mark: object, as_stock: bool = False) -> Cursor:
    """A cursor whose first item is the marked one, or the source's first if the mark is from before that."""
    return _cursor(source, mark, as_stock)


def without_progress_bar(source: Any) -> Any:
    while _is_progress_bar(source):
        source = source.iterable
    return source


def _cursor(source: Any, mark: Any, as_stock: bool = False) -> Cursor:
    track_loaders()
    creation_sites.tick()
    if _is_progress_bar(source):
        return _BarCursor(source, mark)
    if isinstance(mark, _BarMark):
        mark = mark.inner
    kind: Any
    mark_kind: type
    if is_sequence(source):
        kind, mark_kind = _SequenceCursor, _SequenceMark
    elif (as_stock or is_stock_loader(source)) and source.num_workers:
        kind, mark_kind = WorkersCursor, WorkersMark
    elif (as_stock or is_stock_loader(source)) and not is_iterable(source):
        kind, mark_kind = InlineCursor, InlineMark
    else:
        kind, mark_kind = StreamCursor, StreamMark
    if mark is not None and not isinstance(mark, mark_kind):
        raise diverged("it is another kind of source")
    cursor: Cursor = kind(source, mark)
    return cursor


def is_sequence(source: object) -> bool:
    """Exact types only: a subclass may iterate in its own way."""
    is_array = type(source) in (torch.Tensor, getattr(sys.modules.get("numpy"), "ndarray", None))
    return type(source) in (list, tuple, range) or (is_array and getattr(source, "ndim", 0) > 0)


def _is_progress_bar(source: object) -> bool:
    looks_like_tqdm = all(hasattr(type(source), name) for name in ("update", "close", "set_description"))
    return looks_like_tqdm and getattr(source, "iterable", None) is not None


@stored_as("sequence_position")
@dataclass(frozen=True)
class _SequenceMark:
    index: int


class _SequenceCursor:
    def __init__(self, items: Any, mark: _SequenceMark | None) -> None:
        if mark is not None and mark.index >= len(items):
            raise diverged("it is shorter")
        self._items = items
        self._next = max(mark.index, 0) if mark else 0

    def __next__(self) -> Any:
        if self._next >= len(self._items):
            raise StopIteration
        self._next += 1
        return self._items[self._next - 1]

    def mark(self) -> _SequenceMark:
        return _SequenceMark(self._next - 1)

    def settle(self) -> None:
        """A sequence keeps no position that loading could move."""

    def close(self) -> None:
        self._items = ()


@stored_as("bar_position")
@dataclass(frozen=True)
class _BarMark:
    index: int
    inner: object


class _BarCursor:
    """Iterates what the bar wraps, and moves the bar as its own iteration would."""

    def __init__(self, bar: Any, mark: object) -> None:
        self._bar = bar
        # Scripts often show a bar on one node only, so either process may be the one that has it.
        self._inner = _cursor(bar.iterable, mark.inner if isinstance(mark, _BarMark) else mark)
        self._index = (max(mark.index, 0) if isinstance(mark, _BarMark) else 0) - 1
        self._shown = 0

    def __next__(self) -> Any:
        self._index += 1
        self._bar.update(self._index - self._shown)
        self._shown = self._index
        try:
            return next(self._inner)
        except StopIteration:
            self._bar.close()
            raise

    def mark(self) -> _BarMark:
        return _BarMark(self._index, self._inner.mark())

    def settle(self) -> None:
        self._inner.settle()

    def close(self) -> None:
        self._inner.close()
        self._bar.close()


class RangeCursor:
    """A data cursor for a range."""

    def __init__(self, numbers: range) -> None:
        self._numbers = numbers
        self._next = 0

    def __next__(self) -> int:
        try:
            number = self._numbers[self._next]
        except IndexError:
            raise StopIteration from None
        self._next += 1
        return number

    def mark(self) -> object:
        return self._numbers[self._next - 1 :]

    def settle(self) -> None:
        pass

    def close(self) -> None:
        pass
