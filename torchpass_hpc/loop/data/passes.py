"""One pass over a DataLoader: the stock iterator, and a note of how it began."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from torchpass_hpc.loop.data import internals, sites
from torchpass_hpc.loop.data.cursor import Unknown, attempt, known
from torchpass_hpc.loop.data.ledger import (
    Start,
    has_veterans,
    holdings_of,
    ledger_of,
    preserved,
    reset,
    start_of,
)
from torchpass_hpc.loop.data.reports import Report, WorkerLog
from torchpass_hpc.loop.data.worker import Order
from torchpass_hpc.state import generators

_unfinished: "weakref.WeakSet[Pass]" = weakref.WeakSet()
_thread = threading.local()


# Asked late, since a persistent worker may tell its state only with its first batch.
Beginning = Callable[[], Start]


class Pass:
    """What iter(loader) returns. It acts as the stock iterator, which it holds."""

    def __init__(self, loader: Any, stock_iter: Callable[[Any], Any]) -> None:
        self.loader = loader
        self.stock: Any = None
        self.yielded = 0
        self._begun_in = sites.turn
        self.ordinal = ledger_of(loader).passes
        self.host: Host | None = None
        self.log: WorkerLog | None = None
        self.report: Report | None = None  # of the latest batch
        self.owed_restart: Start | None = None
        self._stock_iter = stock_iter
        ledger_of(loader).passes += 1

    def begin(
        self, start: Start | None = None, orders: list[Order] | None = None, hold: bool = False
    ) -> None:
        """Calls the stock iter(), as things are or from `start`. With `hold`, workers get no work yet."""
        loader, ledger = self.loader, ledger_of(self.loader)
        veterans, ledger.to_revive = ledger.to_revive, None
        self.stock = None
        if start is not None:
            reset(loader, start.pending)
            veterans = start.veterans
        if veterans is not None and internals.pending_state(loader) is None:
            places = zip(orders or [Order()] * len(veterans.states), veterans.states, strict=True)
            ledger.revive(loader, veterans, [replace(order, lap_start=state) for order, state in places])
        if start is not None:
            holdings_of(loader).restore(start.state, deep=True)
        reused = has_veterans(loader)
        early = ledger.early if internals.has_early_iterator(loader) else None
        began = early or start or attempt(lambda: start_of(loader))
        with ledger.opening(orders), internals.no_prefetch() if hold else nullcontext():
            self.stock = self._stock_iter(loader)
        self._follow(began, reused)

    def _follow(self, began: Start | Unknown, reused: bool) -> None:
        for other in unfinished_passes(self.loader):
            if other.stock is self.stock:  # persistent workers serve one pass at a time
                _unfinished.discard(other)
        _unfinished.add(self)
        crew = attempt(ledger_of(self.loader).reporting_crew)
        self._crew = None if isinstance(crew, Unknown) else crew
        self.log = self._crew.log if self._crew else None
        if self.log is not None:
            self.log.begin(internals.lap(self.stock), internals.first_worker(self.stock))
        lap_starts = self.log.lap_starts if self.log else []
        self.beginning: Beginning = lambda: replace(
            known(began), veterans=known(crew).as_veterans(lap_starts) if reused else None
        )

    def reattach(self) -> None:
        """StatefulDataLoader.load_state_dict() drops the running iterator and arms the next one."""
        if internals.is_stateful_loader(self.loader):
            internals.set_pending_state(self.loader, None)
            internals.cache_iterator(self.loader, self.stock)
            ledger_of(self.loader).crew = self._crew

    def is_unfinished(self) -> bool:
        return self in _unfinished

    def __iter__(self) -> "Pass":
        return self

    def __next__(self) -> Any:
        if (host := current_host()) is not None and host is not self.host:
            host.adopt(self)
        if self.owed_restart is not None:
            start, self.owed_restart = self.owed_restart, None
            with preserved(self.loader):
                self.begin(start)
        try:
            batch = next(self.stock)
        except StopIteration:
            _unfinished.discard(self)
            raise
        self.yielded += 1
        if self.host is None:
            sites.note_side_read(self.loader, self._begun_in)
        self.report = self.log.take() if self.log else None
        return batch

    def __len__(self) -> int:
        return len(self.stock)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("stock"), name)

    def __repr__(self) -> str:
        return repr(self.stock)


class Host:
    """A cursor's hold on the passes that its source makes, however deep inside a wrapper.

    In a replay, the passes begin from the `starts` of the original ones, in the same order.
    """

    def __init__(self, source: object, starts: tuple[Start, ...] = ()) -> None:
        self.source_id: int | None = id(source)  # a reference would keep a left loop's workers alive
        self._beginnings: list[Beginning | Unknown] = []
        self._starts = starts

    def __len__(self) -> int:
        return len(self._beginnings)

    def starts(self) -> tuple[Start, ...]:
        return tuple(known(beginning)() for beginning in self._beginnings)

    def passes(self) -> list[Pass]:
        return [each for each in list(_unfinished) if each.host is self]

    @contextmanager
    def listening(self) -> Iterator[None]:
        outer, _thread.host = current_host(), self
        try:
            yield
        finally:
            _thread.host = outer

    def begin(self, new: Pass) -> None:
        new.host = self
        number = len(self._beginnings)
        self._beginnings.append(_UNDER_WAY)  # iter(dataset) may begin passes of its own
        new.begin(self._starts[number] if number < len(self._starts) else None)
        self._beginnings[number] = new.beginning

    def adopt(self, begun: Pass) -> None:
        """For a pass that the script began before the loop did, as islice(loader, n) does."""
        begun.host = self
        if begun.yielded:
            self._beginnings.append(_UNDER_WAY)
        elif len(self._beginnings) < len(self._starts):
            with generators.preserved():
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


def current_host() -> Host | None:
    return getattr(_thread, "host", None)


def unfinished_passes(loader: object) -> list[Pass]:
    """Those that something still holds, oldest first."""
    return sorted(
        (each for each in list(_unfinished) if each.loader is loader), key=lambda each: each.ordinal
    )
