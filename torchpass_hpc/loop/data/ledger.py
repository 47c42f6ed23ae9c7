"""What is known about each DataLoader, kept beside it so that the loader itself stays stock."""

import pickle
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset, IterDataPipe

from torchpass_hpc.loop.data import internals
from torchpass_hpc.loop.data.cursor import PositionError, Unknown, attempt, known
from torchpass_hpc.loop.data.holdings import Holdings, State
from torchpass_hpc.loop.data.reports import Reported, WorkerLog, WorkerState
from torchpass_hpc.loop.data.worker import Order, WorkerInit
from torchpass_hpc.stored import stored_as

PARTS = ("dataset", "collate_fn", "worker_init_fn", "generator", "sampler", "batch_sampler")


@stored_as("persistent_workers")
@dataclass(frozen=True)
class Veterans:
    """Persistent workers already running. They still hold the dataset as it was when they started."""

    seed: int
    origin: State
    states: tuple[WorkerState | None, ...]


@stored_as("loader_start")
@dataclass(frozen=True)
class Start:
    """All that decides a pass, as it was just before iter(loader)."""

    state: State
    pending: bytes | None
    veterans: Veterans | None = None


@dataclass(frozen=True)
class Crew:
    """Running workers that report."""

    log: WorkerLog
    seed: int
    origin: State | Unknown

    def as_veterans(self, states: list[Reported]) -> Veterans:
        for state in states:
            if isinstance(state, WorkerState) and state.buffer:
                raise PositionError(
                    f"a loader's persistent workers keep `{state.buffer}` from one epoch to the next, and it "
                    "is too large to carry or holds other than plain values. Set persistent_workers=False."
                )
        return Veterans(self.seed, known(self.origin), tuple(known(state) for state in states))


class Ledger:
    def __init__(self) -> None:
        self.passes = 0
        self.crew: Crew | None = None
        self.early: Start | Unknown | None = None  # of a pass that state_dict() began
        self.to_revive: Veterans | None = None
        self._opening = False
        self._orders: list[Order] | None = None

    @contextmanager
    def opening(self, orders: list[Order] | None) -> Iterator[None]:
        """Around iter(loader). With `orders`, new workers get them, and report even if not persistent."""
        self._opening, self._orders = True, orders
        try:
            yield
        finally:
            self._opening, self._orders = False, None

    def new_iterator(self, loader: Any, stock: Callable[[Any], Any]) -> Any:
        if not self._opening:
            self.early = attempt(lambda: start_of(loader))
        self.crew = None
        wanted = loader.persistent_workers or self._orders is not None or not self._opening
        if not (loader.num_workers and wanted) or isinstance(loader.dataset, IterDataPipe):
            return stock(loader)
        orders = self._orders or [Order()] * loader.num_workers
        log = WorkerLog([order.lap_start for order in orders], is_iterable(loader))
        origin = attempt(lambda: holdings_of(loader).capture(deep=True)) if loader.persistent_workers else {}
        script_init = loader.worker_init_fn
        loader.worker_init_fn = WorkerInit(script_init, log.address, tuple(orders), loader.persistent_workers)
        try:
            iterator = stock(loader)
        finally:
            loader.worker_init_fn = script_init
        self.crew = Crew(log, internals.base_seed(iterator), origin)
        return iterator

    def revive(self, loader: Any, veterans: Veterans, orders: list[Order]) -> None:
        """Starts persistent workers in the veterans' place, unnoticed by any generator of this process."""
        internals.cache_iterator(loader, None)
        with preserved(loader), self.opening(orders), internals.no_prefetch(veterans.seed):
            holdings_of(loader).restore(veterans.origin, deep=True)
            internals.cache_iterator(loader, getattr(loader, internals.NEW_ITERATOR)())

    def reporting_crew(self) -> Crew:
        if self.crew is None:
            raise PositionError(
                "a loader's workers were started where torchpass could not follow them. "
                "Import torchpass_hpc before the loader is first used, and use a stock DataLoader."
            )
        return self.crew


_ledgers: dict[int, Ledger] = {}


def ledger_of(loader: object) -> Ledger:
    if id(loader) not in _ledgers:
        _ledgers[id(loader)] = Ledger()
        weakref.finalize(loader, _ledgers.pop, id(loader), None)
    return _ledgers[id(loader)]


def is_iterable(loader: Any) -> bool:
    return isinstance(loader.dataset, IterableDataset)


def has_veterans(loader: Any) -> bool:
    running = loader.persistent_workers and internals.cached_iterator(loader) is not None
    return running and not internals.has_early_iterator(loader)


def holdings_of(loader: Any) -> Holdings:
    lookups = ["collate_fn", "worker_init_fn", *([] if is_iterable(loader) else ["dataset"])]
    return Holdings({name: getattr(loader, name) for name in PARTS}, lookups)


def start_of(loader: Any) -> Start:
    if isinstance(loader.dataset, IterDataPipe):
        raise PositionError(
            "a loader over a DataPipe agrees on its seed with the other ranks at each iter(), which one rank "
            "cannot repeat alone. Use an IterableDataset."
        )
    return Start(holdings_of(loader).capture_with_globals(deep=True), pending_of(loader))


def pending_of(loader: Any) -> bytes | None:
    pending = internals.pending_state(loader)
    return None if pending is None else pickle.dumps(pending)


def reset(loader: Any, pending: bytes | None) -> None:
    """Drops the loader's workers, and any state loaded into it other than `pending`."""
    internals.cache_iterator(loader, None)
    internals.set_pending_state(loader, pending and pickle.loads(pending))


@contextmanager
def preserved(loader: Any) -> Iterator[None]:
    state = holdings_of(loader).capture_with_globals(deep=True)
    try:
        yield
    finally:
        holdings_of(loader).restore(state, deep=True)
