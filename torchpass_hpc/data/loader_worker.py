"""Runs inside a loader worker: reports its state with each batch, and takes up another worker's place."""

import pickle
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import xxhash
from torch.utils.data import IterableDataset, get_worker_info

from torchpass_hpc.data import attributes, torch_internals
from torchpass_hpc.data.cursor import IncompleteState, PositionError, attempt, known
from torchpass_hpc.data.left_out import LeftOut
from torchpass_hpc.data.rehearsals import Rehearsals
from torchpass_hpc.data.state_dicts import checksum, is_stateful, reopen, save
from torchpass_hpc.data.walk import Path
from torchpass_hpc.data.worker_memory import WorkerMemory, name_of
from torchpass_hpc.data.worker_reports import (
    BatchWithReport,
    LoaderWorkerState,
    RecordedFetch,
    Reported,
    WorkerReport,
)
from torchpass_hpc.refusal import LEAVE_VARIABLE
from torchpass_hpc.stored import stored_as
from torchpass_hpc.values import digest, native_rng, rng_imports, samples

MakeFetcher = Callable[[object], Any]


@stored_as("loader_worker_plan")
@dataclass(frozen=True)
class WorkerResumePlan:
    """Where a new worker goes on from. Its first `dummies` batches are None, to keep the workers' turns."""

    pass_start: LoaderWorkerState | None = None
    last: LoaderWorkerState | None = None
    dummies: int = 0
    outcomes: tuple[int, ...] = ()
    """Of the fetches after `last` that the old worker has made too, and whose batches are used up."""
    sets_left_out: bool = False


class CheckRequest:
    """In place of a batch's indices: asks for a report, with all that has changed."""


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
        native_rng.end_setup()
        self._seeded = attributes.capture_globals()
        self._pass_number = self._dummies = 0
        self._pass_start: Reported = None
        self._ended = False
        self._latest: Reported = None
        self._refill: _RefillCheck | None = None
        self._watch: WorkerMemory | None = None  # over an iterable dataset in a persistent worker
        self._first_pass, self._is_first_pass = 0, True
        self._last_write: RecordedFetch | None = None
        self._since_check: list[object] = []
        self._writers: tuple[bytes, ...] = ()
        self._failure = self._refusal = ""
        self._after_first_pass: dict[Path, int] | None = None
        self._has_jumped = False
        self._left_out: LeftOut | None = None
        self._rehearsals = Rehearsals(self._rehearse)
        self._fetch_again: Callable[[object], Any] = lambda _: None
        self._sending = torch_internals.lock_for_sending()

    def new_pass(self, make: MakeFetcher) -> "_Fetcher":
        self._pass_number += 1
        self._is_first_pass = not self._first_pass
        self._ended, self._left_out = False, None
        if self._pass_number == 1:
            self._fetch_again = lambda indices: make(self._dataset).fetch(indices)
            self._follow(torch_internals.collate_of(make(())))
        if self._order is not None:
            return _Fetcher(self, make, make(()))  # an order waits for the first pass that loads anything
        if self._iterable and self._pass_number > 1:
            self._pass_start = attempt(self._at_rest)
        return _Fetcher(self, make, make(self._dataset))

    def fetch(self, fetcher: "_Fetcher", indices: object) -> BatchWithReport | None:
        if self._failure:  # The script may have caught it.
            raise PositionError(self._failure)
        if isinstance(indices, CheckRequest):
            return None if self._order else self._with_report(attempt(self._at_rest), has_batch=False)
        if self._order is not None:
            order, self._order = self._order, None
            self._dummies = order.dummies
            vars(fetcher)["stock"] = self._obey(order, fetcher.make, indices)
            if order.outcomes:
                self._check_state_dict(order, fetcher.stock, indices)
        if self._dummies:
            self._dummies -= 1
            return None
        self._first_pass += self._is_first_pass
        self._since_check.append(indices)
        if self._iterable and self._left_out is None:
            attempt(lambda: self._watch_left_out(fetcher.stock))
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
        with self._sending:
            sums = [digest.checksum(leaf, xxhash.xxh3_64_intdigest) for _, leaf in digest.leaves(batch)]
        state = self._changed(self._state.capture_with_globals())
        return xxhash.xxh3_64_intdigest(repr((sums, checksum(state))).encode())

    def go_to(self, state: LoaderWorkerState) -> None:
        """For a map-style dataset. What is lost stays as it is."""
        with self._sending:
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
        if self._iterable and self._init.persistent:
            self._watch = WorkerMemory(roots)
        attempt(lambda: self._state.capture(deep=self._init.persistent))

    def _obey(self, order: WorkerResumePlan, make: MakeFetcher, indices: object) -> Any:
        if order.pass_start is not None and order.pass_start.kept:
            self._refill_by_a_pass(order.pass_start, make, indices)
        if (latest := order.last or order.pass_start) is not None:
            self._memory.inherit(latest.lost, latest.keeps_changing)
            self._memory.restore(latest.memory or {})
            self._latest, self._writers = latest, latest.writers
            if latest.lost and not self._iterable:
                self._refill = _RefillCheck(self, self._memory, make(self._dataset).fetch, latest)
                self._refill.repeat_recorded()
        if order.pass_start is not None:
            self._state.restore(order.pass_start.source_state, deep=True)
            self._restore_small_globals(order.pass_start)
        last = order.last or (None if self._iterable else order.pass_start)
        if last is None:
            return make(self._dataset)
        self._ended, self._has_jumped = last.ended, True
        if last.ended:  # the dataset has finished its pass and must not begin another
            self._state.restore(last.source_state, deep=True)
            self._restore_small_globals(last)
            return make(_SameState(self._dataset))
        self._state.apply(attributes.only_rngs(last.source_state) if self._iterable else last.source_state)
        stock = reopen(
            self._dataset, last.saved, lambda: make(self._dataset), torch_internals.dataset_iterator
        )
        attributes.restore_globals(self._seeded | last.source_state)
        return stock

    def _watch_left_out(self, stock: Any) -> None:
        roots = {"dataset": self._dataset, "iterator": torch_internals.dataset_iterator(stock)}
        self._left_out = LeftOut(roots if any(map(is_stateful, roots.values())) else {})

    def _check_state_dict(self, order: WorkerResumePlan, stock: Any, indices: object) -> None:
        """Any error counts as a difference. If it is the script's own, the replay will meet it too."""
        with suppress(Exception):
            self._watch_left_out(stock)
            if order.last and self._left_out:
                self._left_out.inherit(order.last.left_out or {}, order.sets_left_out)
            states = (self._after(stock, indices, stock.fetch(indices)) for _ in order.outcomes)
            if tuple(state.outcome for state in states) == order.outcomes:
                return
        self._ended = True
        raise IncompleteState("a dataset does not go on from its state_dict() as it did at first")

    def _restore_small_globals(self, state: LoaderWorkerState) -> None:
        if self._watch and state.small_globals:
            self._watch.assign(state.small_globals)

    def _after(self, stock: Any, indices: object, batch: object) -> LoaderWorkerState:
        ended = torch_internals.has_ended(stock)
        saved = save(self._dataset, torch_internals.dataset_iterator(stock))
        state = replace(self._capture(deep=ended and self._init.persistent), saved=saved, ended=ended)
        if self._watch is not None:
            self._watch.note_bindings()
        if self._iterable:
            return self._with_outcome(state, batch) if saved else state
        if not (state.keeps_changing and self._init.persistent):
            return state
        if isinstance(before := self._latest, LoaderWorkerState):
            last = RecordedFetch(replace(before, fetches=()), pickle.dumps(indices), self.outcome(batch))
            if self._memory.has_just_lost:
                self._last_write = last
            earlier = [self._last_write] if self._last_write and self._last_write is not last else []
            state = replace(state, fetches=(*earlier, last))
        with self._sending:
            self._rehearsals.after_fetch(state, self._memory.has_just_lost)
        # The training process asks again at the end of the pass, for a state that is not checked.
        return replace(state, is_checked=False) if self._rehearsals.is_pending else state

    def _with_outcome(self, state: LoaderWorkerState, batch: object) -> LoaderWorkerState:
        with self._sending:
            left_out = self._left_out.capture() if self._left_out else {}
            found = (
                samples.BatchSample(batch).digest(),
                checksum(state.source_state),
                sorted(map(repr, left_out.items())),
            )
        return replace(state, left_out=left_out, outcome=xxhash.xxh3_64_intdigest(repr(found).encode()))

    def _at_rest(self) -> LoaderWorkerState:
        state = replace(self._capture(deep=True), fetches=getattr(self._latest, "fetches", ()))
        self._rehearsals.finish(state)
        return state

    def _rehearse(self, state: LoaderWorkerState) -> str:
        """In a copy of this worker that is a few batches behind."""
        try:
            self._memory.inherit(state.lost, state.keeps_changing)
            _RefillCheck(self, self._memory, self._fetch_again, state).repeat_recorded()
        except PositionError as error:
            return str(error)
        return ""

    def _check_kept(self, kept: dict[Path, int]) -> None:
        """Between an iterable dataset's passes. A new worker could repeat only the first."""
        assert self._watch
        if natives := self._watch.kept_natives():
            self._refusal = (
                f"a loader's persistent workers keep `{name_of(natives[0])}`, which holds a native "
                "object whose state cannot be seen. Set persistent_workers=False; or, if that state has no "
                f"bearing on the data, set {LEAVE_VARIABLE}={natives[0][-1]}."
            )
        elif self._is_first_pass or self._after_first_pass is None:
            self._after_first_pass = None if self._has_jumped else dict(self._watch.hashes())
        elif different := [path for path, now in kept.items() if self._after_first_pass.get(path) != now]:
            self._refusal = _not_a_cache(different)

    def _refill_by_a_pass(self, old: LoaderWorkerState, make: MakeFetcher, indices: object) -> None:
        """An iterable dataset's batch cannot be fetched twice. So its cache is filled now, and compared."""
        assert self._watch
        stock = make(self._dataset)
        with suppress(StopIteration):
            for _ in range(old.first_pass):
                stock.fetch(indices)
                self._watch.note_bindings()
        hashes, self._first_pass = self._watch.hashes(), old.first_pass
        found = self._watch.hashes_before_version_7() if old.is_before_version_7 else hashes
        if different := [path for path, expected in old.kept if found.get(path) != expected]:
            self.refuse(different)
        attributes.restore_globals(self._seeded)
        self._is_first_pass, self._after_first_pass = False, dict(hashes)

    def refuse(self, paths: Iterable[Path]) -> None:
        self._failure = _not_a_cache(paths)
        raise PositionError(self._failure)

    def _capture(self, deep: bool) -> LoaderWorkerState:
        state, memory = self._state.capture_with_globals(deep), self._memory
        lost_before = len(memory.lost)
        with self._sending:
            carried, is_complete = memory.capture(check=deep)
            kept = self._watch.kept() if deep and self._watch else {}
            small_globals = self._watch.small_globals() if deep and self._watch else None
            kept = {path: now for path, now in kept.items() if state.get(path) is None}
            if deep and self._watch:
                self._check_kept(kept)
        has_drawn = bool(native_rng.unreadable_draw())
        if self._init.persistent and (buffer := memory.buffers.found or ("cv2.theRNG" if has_drawn else "")):
            self._refusal = (
                f"a loader's persistent workers keep `{buffer}` from one epoch to the next, and it is too "
                "large to carry or holds other than plain values. Set persistent_workers=False."
            )
        if len(memory.lost) > lost_before and not self._iterable:
            self._writers += tuple(map(pickle.dumps, self._since_check))
        if memory.is_checked:
            self._since_check.clear()
        return LoaderWorkerState(
            self._changed(state),
            memory=carried,
            small_globals=small_globals,
            is_complete=is_complete and not has_drawn,
            is_checked=memory.is_checked,
            lost=tuple(sorted(memory.lost, key=repr)),
            keeps_changing=memory.keeps_changing,
            writers=self._writers,
            kept=tuple(kept.items()),
            first_pass=self._first_pass,
        )

    def _changed(self, state: attributes.State) -> attributes.State:
        """A generator that is as it was at the start may be another in each process, and decides nothing."""
        return {path: value for path, value in state.items() if self._seeded.get(path, path) != value}

    def _with_report(self, state: Reported, batch: object = None, has_batch: bool = True) -> BatchWithReport:
        pass_start, self._pass_start = self._pass_start, None
        refusal = self._refusal or self._rehearsals.refusal
        return BatchWithReport(
            self._init.address,
            WorkerReport(self._worker, self._pass_number, state, pass_start, has_batch, refusal),
            batch,
        )


class _RefillCheck:
    """In a worker that lacks something of the old one's: checks that this is a cache, which changes no batch.

    A batch must come out the same, and leave the generators the same, whether it fills the cache or finds it
    filled. So batches are fetched twice, from the same random states.
    """

    def __init__(
        self, reporter: _Reporter, memory: WorkerMemory, fetch: Callable[[Any], Any], old: LoaderWorkerState
    ) -> None:
        self._reporter, self._memory, self._fetch, self._old = reporter, memory, fetch, old
        self._seen: set[int] = set()

    def repeat_recorded(self) -> None:
        """The old worker's batches must come out as they did. Repeating those that wrote must not write."""
        for recorded in self._old.fetches:
            for _ in range(2):
                self._expect(recorded.outcome, pickle.loads(recorded.indices), recorded.before)
        writers = list(map(pickle.loads, self._old.writers))
        outcomes = [self._outcome(indices, self._old) for indices in writers]
        hashes = self._memory.hashes()
        for outcome, indices in zip(outcomes, writers, strict=True):
            self._expect(outcome, indices, self._old)
        if written := [path for path, now in self._memory.hashes().items() if hashes.get(path) != now]:
            self._reporter.refuse(written)
        self._reporter.go_to(self._old)

    def after_fetch(self, indices: object, batch: object, before: Reported, after: Reported) -> None:
        """A draw may go into only a few entries, so each sample is checked the first time."""
        if self._old.keeps_changing and not (keys := _keys(indices)) <= self._seen:
            self._seen |= keys
            self._expect(self._reporter.outcome(batch), indices, known(before) or self._old)
            self._reporter.go_to(known(after) or self._old)

    def _expect(self, outcome: int, indices: object, before: LoaderWorkerState) -> None:
        if self._outcome(indices, before) != outcome:
            self._reporter.refuse(self._old.lost)

    def _outcome(self, indices: object, before: LoaderWorkerState) -> int:
        self._reporter.go_to(before)
        return self._reporter.outcome(self._fetch(indices))


def _not_a_cache(paths: Iterable[Path]) -> str:
    names = ", ".join(f"`{name_of(path)}`" for path in paths)
    return (
        f"a loader's workers keep {names}, which is too large to carry or holds other than plain values, "
        "and depends on random draws or on what was loaded before. Keep only what the index alone "
        "decides, or set persistent_workers=False."
    )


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
