"""What is known about each DataLoader, kept beside it so that the loader itself stays stock."""

import pickle
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset, IterDataPipe

from torchpass_hpc.data import torch_internals
from torchpass_hpc.data.attributes import AttributeState, State, capture_unseeded
from torchpass_hpc.data.cursor import PositionError, Unknown, attempt, known
from torchpass_hpc.data.loader_worker import CheckRequest, WorkerInit, WorkerResumePlan
from torchpass_hpc.data.worker_reports import LoaderWorkerState, Reported, WorkerLog
from torchpass_hpc.setup import process
from torchpass_hpc.stored import stored_as

COMPONENTS = ("dataset", "collate_fn", "worker_init_fn", "generator", "sampler", "batch_sampler")


@stored_as("persistent_workers")
@dataclass(frozen=True)
class PersistentWorkers:
    """Persistent workers already running. They still hold the dataset as it was when they started."""

    seed: int
    origin: State
    states: tuple[LoaderWorkerState | None, ...]


@stored_as("loader_start")
@dataclass(frozen=True)
class PassStart:
    """All that decides a pass, as it was just before iter(loader)."""

    state: State
    pending: bytes | None
    persistent: PersistentWorkers | None = None


@dataclass(frozen=True)
class LoaderWorkers:
    """Running workers that report."""

    log: WorkerLog
    seed: int
    origin: State | Unknown

    def as_persistent(self, states: list[Reported]) -> PersistentWorkers:
        if self.log.refusal:
            raise PositionError(self.log.refusal)
        return PersistentWorkers(self.seed, known(self.origin), tuple(known(state) for state in states))


class LoaderInfo:
    """One loader's count of passes and its running workers. Called on the thread that iterates it."""

    def __init__(self) -> None:
        self.passes = 0
        self.reporters: LoaderWorkers | None = None
        self.early: PassStart | Unknown | None = None  # of a pass that state_dict() began
        self.to_restart: PersistentWorkers | None = None
        self._opening = False
        self._orders: list[WorkerResumePlan] | None = None

    @contextmanager
    def opening(self, orders: list[WorkerResumePlan] | None) -> Iterator[None]:
        """Around iter(loader). With `orders`, new workers get them, and report even if not persistent."""
        self._opening, self._orders = True, orders
        try:
            yield
        finally:
            self._opening, self._orders = False, None

    def new_iterator(self, loader: Any, stock: Callable[[Any], Any]) -> Any:
        if not self._opening:
            self.early = attempt(lambda: start_of(loader))
        self.reporters = None
        wanted = loader.persistent_workers or self._orders is not None or not self._opening
        if not loader.num_workers:
            return stock(loader)
        if not wanted or isinstance(loader.dataset, IterDataPipe):
            with process.starting_loader_workers():
                return stock(loader)
        orders = self._orders or [WorkerResumePlan()] * loader.num_workers
        log = WorkerLog([order.pass_start for order in orders], is_iterable(loader))
        origin: State | Unknown = {}
        if loader.persistent_workers:
            origin = attempt(lambda: state_of(loader).capture(deep=True) | capture_unseeded())
        script_init = loader.worker_init_fn
        loader.worker_init_fn = WorkerInit(script_init, log.address, tuple(orders), loader.persistent_workers)
        try:
            with process.starting_loader_workers():
                iterator = stock(loader)
        finally:
            loader.worker_init_fn = script_init
        self.reporters = LoaderWorkers(log, torch_internals.base_seed(iterator), origin)
        return iterator

    def restart_workers(
        self, loader: Any, persistent: PersistentWorkers, orders: list[WorkerResumePlan]
    ) -> None:
        """Starts persistent workers in the place of saved ones, unnoticed by any RNG of this process."""
        torch_internals.cache_iterator(loader, None)
        with preserved(loader), self.opening(orders), torch_internals.no_prefetch(persistent.seed):
            state_of(loader).restore(persistent.origin, deep=True)
            torch_internals.cache_iterator(loader, getattr(loader, torch_internals.NEW_ITERATOR)())

    def settle_workers(self, loader: Any) -> None:
        """Between the passes of persistent workers: waits until each has reported all that has changed."""
        if self.reporters is None or is_iterable(loader):
            return
        torch_internals.receive_prefetched(torch_internals.cached_iterator(loader))
        if not all(getattr(state, "is_checked", True) for state in self.reporters.log.between_passes()):
            torch_internals.ask_workers(loader, CheckRequest())

    def known_reporters(self) -> LoaderWorkers:
        if self.reporters is None:
            raise PositionError(
                "a loader's workers were started where torchpass could not follow them. "
                "Import torchpass_hpc before the loader is first used, and use a stock DataLoader."
            )
        return self.reporters


_infos: dict[int, LoaderInfo] = {}


def info_of(loader: object) -> LoaderInfo:
    if id(loader) not in _infos:
        _infos[id(loader)] = LoaderInfo()
        weakref.finalize(loader, _infos.pop, id(loader), None)
    return _infos[id(loader)]


def is_iterable(loader: Any) -> bool:
    return isinstance(loader.dataset, IterableDataset)


def has_running_workers(loader: Any) -> bool:
    running = loader.persistent_workers and torch_internals.cached_iterator(loader) is not None
    return running and not torch_internals.has_early_iterator(loader)


def state_of(loader: Any) -> AttributeState:
    lookups = ["collate_fn", "worker_init_fn", *([] if is_iterable(loader) else ["dataset"])]
    return AttributeState({name: getattr(loader, name) for name in COMPONENTS}, lookups)


def start_of(loader: Any) -> PassStart:
    if isinstance(loader.dataset, IterDataPipe):
        raise PositionError(
            "a loader over a DataPipe agrees on its seed with the other ranks at each iter(), which one rank "
            "cannot repeat alone. Use an IterableDataset."
        )
    return PassStart(state_of(loader).capture_with_globals(deep=True), pending_of(loader))


def pending_of(loader: Any) -> bytes | None:
    pending = torch_internals.pending_state(loader)
    return None if pending is None else pickle.dumps(pending)


def reset(loader: Any, pending: bytes | None) -> None:
    """Drops the loader's workers, and any state loaded into it other than `pending`."""
    torch_internals.cache_iterator(loader, None)
    torch_internals.set_pending_state(loader, pending and pickle.loads(pending))


@contextmanager
def preserved(loader: Any) -> Iterator[None]:
    state = state_of(loader).capture_with_globals(deep=True)
    try:
        yield
    finally:
        state_of(loader).restore(state, deep=True)
