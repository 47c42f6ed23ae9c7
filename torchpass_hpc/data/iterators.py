"""Patches DataLoader and StatefulDataLoader, so that each of their iterators notes how it began."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader

from torchpass_hpc.catalog import kinds
from torchpass_hpc.data import creation_sites, torch_internals
from torchpass_hpc.data.cursor import PositionError, Unknown, attempt, known
from torchpass_hpc.data.loader_info import (
    PassStart,
    has_running_workers,
    info_of,
    preserved,
    reset,
    start_of,
    state_of,
)
from torchpass_hpc.data.loader_worker import WorkerResumePlan
from torchpass_hpc.data.worker_reports import WorkerLog, WorkerReport
from torchpass_hpc.values import rng

_thread = threading.local()


# Asked late, since a persistent worker may tell its state only with its first batch.
Beginning = Callable[[], PassStart]

_stock_iters: dict[object, Callable[[Any], Any]] = {}
_openers: list[Callable[[Any], Any]] = []


_unfinished: "weakref.WeakSet[TrackedIterator]" = weakref.WeakSet()


class TrackedIterator:
    """What iter(loader) returns. It acts as the stock iterator, which it holds."""

    def __init__(self, loader: Any, stock_iter: Callable[[Any], Any]) -> None:
        self.loader = loader
        self.stock: Any = None
        self.yielded = 0
        self._begun_in = creation_sites.turn
        self.ordinal = info_of(loader).passes
        self.owner: IteratorOwner | None = None
        self.log: WorkerLog | None = None
        self.report: WorkerReport | None = None  # of the latest batch
        self.owed_restart: PassStart | None = None
        self._stock_iter = stock_iter
        info_of(loader).passes += 1

    def begin(
        self, start: PassStart | None = None, orders: list[WorkerResumePlan] | None = None, hold: bool = False
    ) -> None:
        """Calls the stock iter(), as things are or from `start`. With `hold`, workers get no work yet."""
        loader, info = self.loader, info_of(self.loader)
        persistent, info.to_restart = info.to_restart, None
        self.stock = None
        if start is not None:
            reset(loader, start.pending)
            persistent = start.persistent
        if persistent is not None and torch_internals.pending_state(loader) is None:
            places = zip(
                orders or [WorkerResumePlan()] * len(persistent.states), persistent.states, strict=True
            )
            info.restart_workers(
                loader, persistent, [replace(order, pass_start=state) for order, state in places]
            )
        if start is not None:
            state_of(loader).restore(start.state, deep=True)
        reused = has_running_workers(loader)
        if reused:
            info.settle_workers(loader)
        early = info.early if torch_internals.has_early_iterator(loader) else None
        began = early or start or attempt(lambda: start_of(loader))
        with info.opening(orders), torch_internals.no_prefetch() if hold else nullcontext():
            self.stock = self._stock_iter(loader)
        self._follow(began, reused)

    def _follow(self, began: PassStart | Unknown, reused: bool) -> None:
        for other in unfinished_passes(self.loader):
            if other.stock is self.stock:  # persistent workers serve one pass at a time
                _unfinished.discard(other)
        _unfinished.add(self)
        reporters = attempt(info_of(self.loader).known_reporters)
        self._reporters = None if isinstance(reporters, Unknown) else reporters
        self.log = self._reporters.log if self._reporters else None
        if self.log is not None:
            self.log.is_past_first_pass |= reused
            self.log.begin(torch_internals.pass_number(self.stock), torch_internals.first_worker(self.stock))
        pass_starts = self.log.pass_starts if self.log else []
        self.beginning: Beginning = lambda: replace(
            known(began), persistent=known(reporters).as_persistent(pass_starts) if reused else None
        )

    def reattach(self) -> None:
        """StatefulDataLoader.load_state_dict() drops the running iterator and arms the next one."""
        if torch_internals.is_stateful_loader(self.loader):
            torch_internals.set_pending_state(self.loader, None)
            torch_internals.cache_iterator(self.loader, self.stock)
            info_of(self.loader).reporters = self._reporters

    def is_unfinished(self) -> bool:
        return self in _unfinished

    def __iter__(self) -> "TrackedIterator":
        return self

    def __next__(self) -> Any:
        if (owner := current_owner()) is not None and owner is not self.owner:
            owner.adopt(self)
        if self.owed_restart is not None:
            start, self.owed_restart = self.owed_restart, None
            with preserved(self.loader):
                self.begin(start)
        try:
            batch = self.next_of_stock()
        except StopIteration:
            _unfinished.discard(self)
            if self.log is not None:
                self.log.is_past_first_pass = True
            raise
        self.yielded += 1
        if self.owner is None:
            creation_sites.note_side_read(self.loader, self._begun_in)
        self.report = self.log.take() if self.log else None
        return batch

    def next_of_stock(self) -> Any:
        try:
            return next(self.stock)
        except PositionError as error:  # torch has put the worker's traceback before the text.
            error.__traceback__ = None  # Its cycle would keep the workers alive.
            raise type(error)(str(error).rpartition(f"{type(error).__name__}: ")[2].strip()) from None

    def __len__(self) -> int:
        return len(self.stock)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("stock"), name)

    def __repr__(self) -> str:
        return repr(self.stock)


class IteratorOwner:
    """A cursor's hold on the passes that its source makes, however deep inside a wrapper.

    In a replay, the passes begin from the `starts` of the original ones, in the same order.
    """

    def __init__(self, source: object, starts: tuple[PassStart, ...] = ()) -> None:
        self.source_id: int | None = id(source)  # a reference would keep a left loop's workers alive
        self._beginnings: list[Beginning | Unknown] = []
        self._starts = starts

    def __len__(self) -> int:
        return len(self._beginnings)

    def starts(self) -> tuple[PassStart, ...]:
        return tuple(known(beginning)() for beginning in self._beginnings)

    def passes(self) -> list[TrackedIterator]:
        return [each for each in list(_unfinished) if each.owner is self]

    @contextmanager
    def listening(self) -> Iterator[None]:
        outer, _thread.owner = current_owner(), self
        try:
            yield
        finally:
            _thread.owner = outer

    def begin(self, new: TrackedIterator) -> None:
        new.owner = self
        number = len(self._beginnings)
        self._beginnings.append(_UNDER_WAY)  # iter(dataset) may begin passes of its own
        new.begin(self._starts[number] if number < len(self._starts) else None)
        self._beginnings[number] = new.beginning

    def adopt(self, begun: TrackedIterator) -> None:
        """For a pass that the script began before the loop did, as islice(loader, n) does."""
        begun.owner = self
        if begun.yielded:
            self._beginnings.append(_UNDER_WAY)
        elif len(self._beginnings) < len(self._starts):
            with rng.preserved():
                self.begin(begun)
        else:
            owed = begun.owed_restart
            self._beginnings.append((lambda: owed) if owed else begun.beginning)

    def close(self) -> None:
        self.source_id = None


_UNDER_WAY = Unknown(
    "the step loop reads from a DataLoader iterator that had been read from before the loop began. "
    "Give tp.steps the loader itself, or a new iterator each epoch."
)


def current_owner() -> IteratorOwner | None:
    return getattr(_thread, "owner", None)


def unfinished_passes(loader: object) -> list[TrackedIterator]:
    """Those that something still holds, oldest first."""
    return sorted(
        (each for each in list(_unfinished) if each.loader is loader), key=lambda each: each.ordinal
    )


def track_loaders() -> None:
    if _stock_iters:
        return
    torch_internals.count_passes()
    base: Any = DataLoader
    _hook(base)
    for subclass in base.__subclasses__():
        _hook_if_stateful(subclass)

    def init_subclass(subclass: Any, /, **options: Any) -> None:
        super(base, subclass).__init_subclass__(**options)
        _hook_if_stateful(subclass)

    # torchdata is optional, and the script may import it later.
    base.__init_subclass__ = classmethod(init_subclass)


def is_stock_loader(source: object) -> bool:
    """A subclass counts unless it has its own way to iterate."""
    return isinstance(source, DataLoader) and type(source).__iter__ in _stock_iters


def new_pass(loader: Any) -> TrackedIterator:
    creation_sites.note_use(loader)
    openers = (vars(kind).get("__iter__") for kind in type(loader).__mro__)
    return TrackedIterator(loader, next(_stock_iters[each] for each in openers if each in _stock_iters))


def open_loaders_with(opener: Callable[[Any], Any]) -> None:
    """It is asked first at each iter(loader), and may return an iterator."""
    _openers.append(opener)


def _hook_if_stateful(kind: type) -> None:
    if kind.__name__ == "StatefulDataLoader" and kinds.module_of(kind).startswith("torchdata."):
        _hook(kind)


def _hook(kind: Any) -> None:
    stock_init, stock_iter = kind.__init__, kind.__iter__
    stock_new_iterator = getattr(kind, torch_internals.NEW_ITERATOR)

    @functools.wraps(stock_init)
    def init(loader: Any, *args: Any, **kwargs: Any) -> None:
        stock_init(loader, *args, **kwargs)
        creation_sites.note_creation(loader)

    @functools.wraps(stock_iter)
    def iterate(loader: Any) -> Any:
        if _openers and (opened := _openers[-1](loader)) is not None:
            return opened
        creation_sites.note_use(loader)
        new = TrackedIterator(loader, stock_iter)
        if (owner := current_owner()) is not None:
            owner.begin(new)
        else:
            new.begin()
        return new

    @functools.wraps(stock_new_iterator)
    def new_iterator(loader: Any) -> Any:
        return info_of(loader).new_iterator(loader, stock_new_iterator)

    kind.__init__, kind.__iter__ = init, iterate
    setattr(kind, torch_internals.NEW_ITERATOR, new_iterator)
    _stock_iters[iterate] = stock_iter
