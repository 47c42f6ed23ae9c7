"""What the step loop asks about its source: which cursor reads it, what it is made of, and to stay put."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from torchpass_hpc.data import baselines, creation_sites, torch_internals
from torchpass_hpc.data.attributes import AttributeState
from torchpass_hpc.data.cursor import Cursor, diverged
from torchpass_hpc.data.iterators import is_stock_loader, track_loaders, unfinished_passes
from torchpass_hpc.data.loader_cursors import InlineCursor, InlineMark, WorkersMark, open_with_workers
from torchpass_hpc.data.loader_info import is_iterable, pending_of, preserved, reset, state_of
from torchpass_hpc.data.state_dicts import is_stateful
from torchpass_hpc.data.stream_cursor import StreamCursor, StreamMark
from torchpass_hpc.data.walk import attributes_of
from torchpass_hpc.stored import stored_as
from torchpass_hpc.values import trees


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
        kind, mark_kind = open_with_workers, WorkersMark
    elif (as_stock or is_stock_loader(source)) and not is_iterable(source):
        kind, mark_kind = InlineCursor, InlineMark
    else:
        kind, mark_kind = StreamCursor, StreamMark
    if mark is not None and not isinstance(mark, mark_kind):
        raise diverged("it is another kind of source")
    is_stream = kind is StreamCursor and not is_stock_loader(source)
    if mark is not None:
        baselines.rebase_loaders()
    if mark is not None and is_stream:
        baselines.rebase_stream(source)
    cursor: Cursor = kind(source, mark)
    if is_stream and isinstance(cursor, StreamCursor):
        baselines.note_stream(cursor)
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


def side_passes() -> int:
    """Grows whenever a loader begins a pass, or is read beside the step loop."""
    return creation_sites.uses


def is_self_contained(source: object) -> bool:
    """Whether all that a fetch changes can be seen from the source itself."""
    source = without_progress_bar(source)
    return is_sequence(source) or is_stock_loader(source)


def objects_behind(*sources: object, with_loaders: bool = True) -> Iterator[object]:
    """What the data position carries: these sources, every loader, and their parts."""
    yield from sources
    for each in (*map(without_progress_bar, sources), *(creation_sites.loaders() if with_loaders else ())):
        if not is_sequence(each):
            yield from (
                (state_of(each) if is_stock_loader(each) else AttributeState({"source": each}))
                .objects()
                .values()
            )


@contextmanager
def unstarted_loaders_kept() -> Iterator[None]:
    """A StatefulDataLoader that is asked for its state before its first pass begins that pass."""
    with ExitStack() as afterwards:
        for loader in _stateful_loaders():
            if torch_internals.cached_iterator(loader) is None:
                afterwards.enter_context(preserved(loader))
                afterwards.callback(reset, loader, pending_of(loader))
        yield


@contextmanager
def source_preserved(source: Any) -> Iterator[None]:
    """For a rollback to the source's latest item, in which the source stays where it is."""
    source = without_progress_bar(source)
    source_state = state_of(source) if is_stock_loader(source) else AttributeState({"source": source})
    held = [] if is_sequence(source) else source_state.objects().values()
    loadable = [*_stateful_loaders(), *filter(is_stateful, held)]
    before = [(attributes_of(thing), dict(attributes_of(thing))) for thing in loadable]
    yield
    for members, contents in before:
        trees.refill(members, contents)
    for loader in _stateful_loaders():
        for running in unfinished_passes(loader):
            running.reattach()


def _stateful_loaders() -> list[Any]:
    return [loader for loader in creation_sites.loaders() if torch_internals.is_stateful_loader(loader)]
