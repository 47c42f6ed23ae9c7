"""Runs inside a loader worker: reports its state with each batch, and takes up another worker's place."""

import pickle
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import xxhash
from torch.utils.data import IterableDataset, get_worker_info

from torchpass_hpc.data import attributes, torch_internals
from torchpass_hpc.data.cursor import PositionError, attempt, known
from torchpass_hpc.data.state_dicts import checksum, reopen, save
from torchpass_hpc.data.walk import Path
from torchpass_hpc.data.worker_memory import WorkerMemory, name_of
from torchpass_hpc.data.worker_reports import (
    BatchWithReport,
    LoaderWorkerState,
    RecordedFetch,
    Reported,
    WorkerReport,
)
from torchpass_hpc.stored import stored_as
from torchpass_hpc.values import digest, rng_imports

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
        self._latest: Reported = None
        self._refill: _RefillCheck | None = None

    def new_pass(self, make: MakeFetcher) -> "_Fetcher":
        self._pass_number += 1
        self._ended = False
        if self._pass_number == 1:
            self._follow(torch_internals.collate_of(make(())))
        if self._order is not None:
            return _Fetcher(self, make, make(()))  # an order waits for the first pass that loads anything
        if self._pass_number > 1 and (self._iterable or not self._memory.is_checked):
            self._pass_start = attempt(self._at_rest)
        return _Fetcher(self, make, make(self._dataset))

    def fetch(self, fetcher: "_Fetcher", indices: object) -> BatchWithReport | None:
        if self._order is not None:
            order, self._order = self._order, None
            self._dummies = order.dummies
            vars(fetcher)["stock"] = self._obey(order, fetcher.make)
        if self._refill is not None:
            self._refill.before_fetch()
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
        before, self._latest = self._latest, attempt(lambda: self._after(fetcher.stock, indices, batch))
        if self._refill is not None:
            self._refill.after_fetch(indices, batch, before, self._latest)
        return self._with_report(self._latest, batch)

    def outcome(self, batch: object) -> int:
        """Of the fetch that has just given this batch."""
        sums = [digest.checksum(leaf, xxhash.xxh3_64_intdigest) for _, leaf in digest.leaves(batch)]
        return xxhash.xxh3_64_intdigest(repr((sums, checksum(self._state.capture_with_globals()))).encode())

    def go_to(self, state: LoaderWorkerState) -> None:
        """For a map-style dataset. What is lost stays as it is."""
        self._memory.restore(state.memory or {})
        self._state.restore(self._seeded | state.source_state)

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
            self._memory.inherit(latest.lost, latest.keeps_changing)
            self._memory.restore(latest.memory or {})
            self._latest = latest
            if latest.lost and not self._iterable:
                self._refill = _RefillCheck(self, self._memory, make(self._dataset).fetch, latest)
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

    def _after(self, stock: Any, indices: object, batch: object) -> LoaderWorkerState:
        ended = torch_internals.has_ended(stock)
        saved = save(self._dataset, torch_internals.dataset_iterator(stock))
        state = replace(self._capture(deep=ended and self._init.persistent), saved=saved, ended=ended)
        is_needed = state.keeps_changing and self._init.persistent and not self._iterable
        if not (is_needed and isinstance(self._latest, LoaderWorkerState)):
            return state
        before = replace(self._latest, last_fetch=None)
        return replace(state, last_fetch=RecordedFetch(before, pickle.dumps(indices), self.outcome(batch)))

    def _at_rest(self) -> LoaderWorkerState:
        return replace(self._capture(deep=True), last_fetch=getattr(self._latest, "last_fetch", None))

    def _capture(self, deep: bool) -> LoaderWorkerState:
        state, memory = self._state.capture_with_globals(deep), self._memory
        carried, is_complete = memory.capture(check=deep)
        return LoaderWorkerState(
            {path: value for path, value in state.items() if self._seeded.get(path, path) != value},
            memory=carried,
            is_complete=is_complete,
            buffer=memory.buffers.found,
            is_checked=memory.is_checked,
            lost=tuple(sorted(memory.lost, key=repr)),
            keeps_changing=memory.keeps_changing,
        )

    def _with_report(self, state: Reported, batch: object = None, has_batch: bool = True) -> BatchWithReport:
        pass_start, self._pass_start = self._pass_start, None
        return BatchWithReport(
            self._init.address,
            WorkerReport(self._worker, self._pass_number, state, pass_start, has_batch),
            batch,
        )


class _RefillCheck:
    """In a worker that lacks something of the old one's: checks that this is a cache, which changes no batch.

    The old worker's last batch must come out the same. So must each batch with a sample that is new to this
    worker, when it is fetched again from the same random states: first it fills the cache, and then it finds
    it filled. Hashing is slow, so only the first such repeat must also be seen to write nothing.
    """

    def __init__(
        self, reporter: _Reporter, memory: WorkerMemory, fetch: Callable[[Any], Any], old: LoaderWorkerState
    ) -> None:
        self._reporter, self._memory, self._fetch, self._old = reporter, memory, fetch, old
        self._seen: set[int] = set()
        self._failure = ""

    def before_fetch(self) -> None:
        if self._failure:  # The script may have caught it.
            raise PositionError(self._failure)
        if not self._seen and (last := self._old.last_fetch) is not None:
            indices = pickle.loads(last.indices)
            self._repeat(indices, last.before, last.outcome)
            self._check(indices, last.before, last.outcome)
            self._reporter.go_to(self._old)

    def after_fetch(self, indices: object, batch: object, before: Reported, after: Reported) -> None:
        if not self._seen or (self._old.keeps_changing and not _keys(indices) <= self._seen):
            self._check(indices, known(before) or self._old, self._reporter.outcome(batch))
            self._reporter.go_to(known(after) or self._old)

    def _check(self, indices: object, before: LoaderWorkerState, outcome: int) -> None:
        hashes = {} if self._seen else self._memory.hashes()
        self._seen |= _keys(indices)
        self._repeat(indices, before, outcome)
        now = self._memory.hashes() if hashes else {}
        if written := [path for path in hashes if now.get(path) != hashes[path]]:
            self._refuse(written)

    def _repeat(self, indices: object, before: LoaderWorkerState, outcome: int) -> None:
        self._reporter.go_to(before)
        if self._reporter.outcome(self._fetch(indices)) != outcome:
            self._refuse(self._old.lost)

    def _refuse(self, paths: Iterable[Path]) -> None:
        names = ", ".join(f"`{name_of(path)}`" for path in paths)
        self._failure = (
            f"a loader's workers keep {names}, which is too large to carry or holds other than plain values, "
            "and depends on random draws or on what was loaded before. Keep only what the index alone "
            "decides, or set persistent_workers=False."
        )
        raise PositionError(self._failure)


def _keys(indices: object) -> set[int]:
    return {hash(pickle.dumps(each)) for each in (indices if isinstance(indices, list) else [indices])}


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
