"""Runs inside a loader worker: reports its state with each batch, and takes up another worker's place."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from torchpass_hpc.data import attributes, torch_internals
from torchpass_hpc.data.cursor import attempt
from torchpass_hpc.data.state_dicts import reopen, save
from torchpass_hpc.data.worker_memory import WorkerMemory
from torchpass_hpc.data.worker_reports import BatchWithReport, LoaderWorkerState, Reported, WorkerReport
from torchpass_hpc.stored import stored_as
from torchpass_hpc.values import rng_imports

MakeFetcher = Callable[[object], Any]


@stored_as("loader_worker_plan")
@dataclass(frozen=True)
class WorkerResumePlan:
    """Where a new worker goes on from. Its first `dummies` batches are None, to keep the workers' turns."""

    pass_start: LoaderWorkerState | None = None
    last: LoaderWorkerState | None = None
    dummies: int = 0


@dataclass(frozen=True)
class WorkerInit:
    """Stands in for the loader's worker_init_fn while the workers start."""

    script_init: Callable[[int], None] | None
    address: int
    orders: tuple[WorkerResumePlan, ...]
    persistent: bool

    def __call__(self, worker: int) -> None:
        try:
            if self.script_init is not None:
                self.script_init(worker)
        finally:
            info: Any = get_worker_info()
            reporter = _Reporter(self, worker, info.dataset)
            torch_internals.intercept_fetchers(info.dataset, reporter.new_pass)
            torch_internals.send_with_end_notice(reporter.next_end_report)


class _Reporter:
    """One for each loader worker. It wraps the fetchers that torch makes there, one for each pass."""

    def __init__(self, init: WorkerInit, worker: int, dataset: object) -> None:
        self._end_reports: deque[BatchWithReport] = deque()
        self._init, self._worker, self._dataset = init, worker, dataset
        self._iterable = isinstance(dataset, IterableDataset)
        self._order = init.orders[worker] if init.orders[worker] != WorkerResumePlan() else None
        self._state = attributes.AttributeState({})
        self._memory = WorkerMemory({})
        rng_imports.follow()
        self._seeded = attributes.capture_globals()
        self._pass_number = self._dummies = 0
        self._pass_start: Reported = None
        self._ended = False

    def new_pass(self, make: MakeFetcher) -> "_Fetcher":
        self._pass_number += 1
        self._ended = False
        if self._pass_number == 1:
            self._follow(torch_internals.collate_of(make(())))
        if self._order is not None:
            return _Fetcher(self, make, make(()))  # an order waits for the first pass that loads anything
        if self._iterable and self._pass_number > 1:
            self._pass_start = attempt(self._at_rest)
        return _Fetcher(self, make, make(self._dataset))

    def fetch(self, fetcher: "_Fetcher", indices: object) -> BatchWithReport | None:
        if self._order is not None:
            order, self._order = self._order, None
            self._dummies = order.dummies
            vars(fetcher)["stock"] = self._obey(order, fetcher.make)
        if self._dummies:
            self._dummies -= 1
            return None
        try:
            if self._ended:
                raise StopIteration
            batch = fetcher.stock.fetch(indices)
        except StopIteration:
            state = attempt(self._at_rest) if self._init.persistent else None
            self._end_reports.append(self._with_report(state, has_batch=False))
            raise
        return self._with_report(attempt(lambda: self._in_motion(fetcher.stock)), batch)

    def next_end_report(self) -> BatchWithReport | None:
        return self._end_reports.popleft() if self._end_reports else None

    def _follow(self, collate: object) -> None:
        attributes.take_all_as_set_up()  # worker_init_fn's work is done again in a new worker
        lookups = ["collate"] if self._iterable else ["collate", "dataset"]
        roots = {"dataset": self._dataset, "collate": collate}
        self._state = attributes.AttributeState(roots, lookups)
        self._memory = WorkerMemory({name: roots[name] for name in lookups})
        attempt(lambda: self._state.capture(deep=self._init.persistent))

    def _obey(self, order: WorkerResumePlan, make: MakeFetcher) -> Any:
        if (latest := order.last or order.pass_start) is not None:
            self._memory.restore(latest.memory or {})
        if order.pass_start is not None:
            self._state.restore(order.pass_start.source_state, deep=True)
        last = order.last or (None if self._iterable else order.pass_start)
        if last is None:
            return make(self._dataset)
        self._ended = last.ended
        if last.ended:  # the dataset has finished its pass and must not begin another
            self._state.restore(last.source_state, deep=True)
            return make(_SameState(self._dataset))
        self._state.apply(attributes.only_rngs(last.source_state) if self._iterable else last.source_state)
        stock = reopen(
            self._dataset, last.saved, lambda: make(self._dataset), torch_internals.dataset_iterator
        )
        attributes.restore_globals(self._seeded | last.source_state)
        return stock

    def _in_motion(self, stock: Any) -> LoaderWorkerState:
        ended = torch_internals.has_ended(stock)
        saved = save(self._dataset, torch_internals.dataset_iterator(stock))
        state = self._capture(deep=ended and self._init.persistent)
        return LoaderWorkerState(state, saved, ended, *self._memory.capture())

    def _at_rest(self) -> LoaderWorkerState:
        return LoaderWorkerState(self._capture(deep=True), None, False, *self._memory.capture())

    def _capture(self, deep: bool) -> attributes.State:
        state = self._state.capture_with_globals(deep)
        return {path: value for path, value in state.items() if self._seeded.get(path, path) != value}

    def _with_report(self, state: Reported, batch: object = None, has_batch: bool = True) -> BatchWithReport:
        pass_start, self._pass_start = self._pass_start, None
        return BatchWithReport(
            self._init.address,
            WorkerReport(self._worker, self._pass_number, state, pass_start, has_batch),
            batch,
        )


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
