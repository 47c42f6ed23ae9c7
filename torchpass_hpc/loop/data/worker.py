"""Runs inside a loader worker: reports its state with each batch, and takes up another worker's place."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from torchpass_hpc.loop.data import holdings, internals
from torchpass_hpc.loop.data.cursor import attempt
from torchpass_hpc.loop.data.reports import Parcel, Report, Reported, WorkerState
from torchpass_hpc.loop.data.saved import reopen, save
from torchpass_hpc.loop.data.worker_memory import WorkerMemory
from torchpass_hpc.state import drawing_imports
from torchpass_hpc.stored import stored_as

MakeFetcher = Callable[[object], Any]


@stored_as("loader_worker_plan")
@dataclass(frozen=True)
class Order:
    """Where a new worker goes on from. Its first `blanks` batches are None, to keep the workers' turns."""

    lap_start: WorkerState | None = None
    last: WorkerState | None = None
    blanks: int = 0


@dataclass(frozen=True)
class WorkerInit:
    """Stands in for the loader's worker_init_fn while the workers start."""

    script_init: Callable[[int], None] | None
    address: int
    orders: tuple[Order, ...]
    persistent: bool

    def __call__(self, worker: int) -> None:
        try:
            if self.script_init is not None:
                self.script_init(worker)
        finally:
            info: Any = get_worker_info()
            reporter = _Reporter(self, worker, info.dataset)
            internals.intercept_fetchers(info.dataset, reporter.new_lap)
            internals.send_with_end_notice(reporter.next_end_report)


class _Reporter:
    def __init__(self, init: WorkerInit, worker: int, dataset: object) -> None:
        self._end_reports: deque[Parcel] = deque()
        self._init, self._worker, self._dataset = init, worker, dataset
        self._iterable = isinstance(dataset, IterableDataset)
        self._order = init.orders[worker] if init.orders[worker] != Order() else None
        self._holdings = holdings.Holdings({})
        self._memory = WorkerMemory({})
        self._seeded = holdings.capture_globals()
        drawing_imports.follow()
        self._lap = self._blanks = 0
        self._lap_start: Reported = None
        self._ended = False

    def new_lap(self, make: MakeFetcher) -> "_Fetcher":
        self._lap += 1
        self._ended = False
        if self._lap == 1:
            self._watch(internals.collate_of(make(())))
        if self._order is not None:
            return _Fetcher(self, make, make(()))  # an order waits for the first lap that loads anything
        if self._iterable and self._lap > 1:
            self._lap_start = attempt(self._at_rest)
        return _Fetcher(self, make, make(self._dataset))

    def fetch(self, fetcher: "_Fetcher", indices: object) -> Parcel | None:
        if self._order is not None:
            order, self._order = self._order, None
            self._blanks = order.blanks
            vars(fetcher)["stock"] = self._obey(order, fetcher.make)
        if self._blanks:
            self._blanks -= 1
            return None
        try:
            if self._ended:
                raise StopIteration
            batch = fetcher.stock.fetch(indices)
        except StopIteration:
            state = attempt(self._at_rest) if self._init.persistent else None
            self._end_reports.append(self._parcel(state, has_batch=False))
            raise
        return self._parcel(attempt(lambda: self._in_motion(fetcher.stock)), batch)

    def next_end_report(self) -> Parcel | None:
        return self._end_reports.popleft() if self._end_reports else None

    def _watch(self, collate: object) -> None:
        holdings.take_all_as_set_up()  # worker_init_fn's work is done again in a new worker
        lookups = ["collate"] if self._iterable else ["collate", "dataset"]
        roots = {"dataset": self._dataset, "collate": collate}
        self._holdings = holdings.Holdings(roots, lookups)
        self._memory = WorkerMemory({name: roots[name] for name in lookups})
        attempt(lambda: self._holdings.capture(deep=self._init.persistent))

    def _obey(self, order: Order, make: MakeFetcher) -> Any:
        if (latest := order.last or order.lap_start) is not None:
            drawing_imports.repeat(latest.imports)
            self._memory.restore(latest.memory or {})
        if order.lap_start is not None:
            self._holdings.restore(order.lap_start.holdings, deep=True)
        last = order.last or (None if self._iterable else order.lap_start)
        if last is None:
            return make(self._dataset)
        self._ended = last.ended
        if last.ended:  # the dataset has finished its lap and must not begin another
            self._holdings.restore(last.holdings, deep=True)
            return make(_SameState(self._dataset))
        self._holdings.apply(holdings.only_generators(last.holdings) if self._iterable else last.holdings)
        stock = reopen(self._dataset, last.saved, lambda: make(self._dataset), internals.dataset_iterator)
        holdings.restore_globals(self._seeded | last.holdings)
        return stock

    def _in_motion(self, stock: Any) -> WorkerState:
        ended = internals.has_ended(stock)
        saved = save(self._dataset, internals.dataset_iterator(stock))
        state = self._capture(deep=ended and self._init.persistent)
        return WorkerState(state, saved, ended, *self._memory.capture(), drawing_imports.so_far())

    def _at_rest(self) -> WorkerState:
        return WorkerState(
            self._capture(deep=True), None, False, *self._memory.capture(), drawing_imports.so_far()
        )

    def _capture(self, deep: bool) -> holdings.State:
        state = self._holdings.capture_with_globals(deep)
        return {path: value for path, value in state.items() if self._seeded.get(path, path) != value}

    def _parcel(self, state: Reported, batch: object = None, has_batch: bool = True) -> Parcel:
        lap_start, self._lap_start = self._lap_start, None
        return Parcel(self._init.address, Report(self._worker, self._lap, state, lap_start, has_batch), batch)


class _SameState:
    """An empty iterable with the dataset's state_dict(), for StatefulDataLoader's own snapshots."""

    def __init__(self, dataset: object) -> None:
        for name in ("state_dict", "load_state_dict"):
            if hasattr(dataset, name):
                setattr(self, name, getattr(dataset, name))

    def __iter__(self) -> Any:
        return iter(())


class _Fetcher:
    """The stock fetcher in all but `fetch`."""

    def __init__(self, reporter: _Reporter, make: MakeFetcher, stock: Any) -> None:
        vars(self).update(reporter=reporter, make=make, stock=stock)

    def fetch(self, indices: object) -> Any:
        return self.reporter.fetch(self, indices)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stock, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.stock, name, value)
