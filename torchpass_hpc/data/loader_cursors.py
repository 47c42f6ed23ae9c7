"""Cursors that reach a DataLoader's batch by skipping indices and restoring state, not by loading."""

import copy
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils import data as stock

from torchpass_hpc.catalog import kinds
from torchpass_hpc.data import torch_internals
from torchpass_hpc.data.attributes import AttributeState, State
from torchpass_hpc.data.cursor import IncompleteState, PositionError, Unknown, attempt, diverged, known
from torchpass_hpc.data.iterators import IteratorOwner, new_pass
from torchpass_hpc.data.loader_info import PassStart, is_iterable, state_of
from torchpass_hpc.data.loader_worker import WorkerResumePlan
from torchpass_hpc.data.native_objects import NativeObjectCheck
from torchpass_hpc.data.rng_log import RecordedIterator, RngLog, RngRecorder
from torchpass_hpc.data.shared_iterators import SharedIteratorCheck
from torchpass_hpc.data.state_dicts import StateDicts, checksum, reopen, save
from torchpass_hpc.data.walk import globals_named
from torchpass_hpc.data.worker_reports import LoaderWorkerState, Reported
from torchpass_hpc.stored import stored_as
from torchpass_hpc.values import trees

Changes = dict[tuple[str, str], tuple[Any, Any]]
"""By module and name: the value before the latest fetch, and the value now."""

_MOST_ITEMS = 64
_STOCK_SAMPLERS = (
    stock.SequentialSampler,
    stock.RandomSampler,
    stock.DistributedSampler,
    stock.WeightedRandomSampler,
)
_SCALARS = frozenset({type(None), bool, int, float, str})
_CONTAINERS = frozenset({list, deque, set, dict, defaultdict, Counter})


@stored_as("loader_position")
@dataclass(frozen=True)
class LoaderMark:
    index: int
    start: PassStart
    sampler: RngLog
    now: State


@stored_as("inline_loader_position")
@dataclass(frozen=True)
class InlineMark:
    loader: LoaderMark
    before: State
    saved: StateDicts | None
    changed_globals: Changes | None = None


@stored_as("worker_loader_position")
@dataclass(frozen=True)
class WorkersMark:
    loader: LoaderMark
    orders: tuple[WorkerResumePlan, ...] | None  # None: replay from the start
    checksum: int
    orders_at: int | None = None  # the batch that `orders` lead to, if it is an earlier one


class _Shortcut(NamedTuple):
    """Orders that lead to a batch. They hold once each worker's check has come as far as `used_at`."""

    batch: int
    orders: tuple[WorkerResumePlan, ...]
    used_at: tuple[int, ...]


class _LoaderCursor:
    def __init__(
        self, loader: Any, resumed: LoaderMark | None, orders: list[WorkerResumePlan] | None, hold: bool
    ) -> None:
        self._loader, self._resumed = loader, resumed
        self._state = state_of(loader)
        self._shared_iterators = SharedIteratorCheck(loader)
        self._pass = new_pass(loader)
        self._pass.begin(resumed.start if resumed else None, orders, hold)
        self._pass.owner = self._owner = IteratorOwner(loader)
        roots = {"sampler": loader.sampler, "batch_sampler": loader.batch_sampler}
        prefetched = 0 if hold else loader.num_workers * (loader.prefetch_factor or 0)
        self._recorder = RngRecorder(
            AttributeState(roots, skip=[loader.dataset]),
            resumed.sampler if resumed else None,
            prefetched,
            _draws_once(loader),
        )
        self._indices: Iterator[Any] = iter(())
        if not is_iterable(loader):
            self._indices = torch_internals.wrap_indices(
                self._pass.stock, partial(RecordedIterator, recorder=self._recorder)
            )

    def _skip(self, batches: int) -> None:
        for _ in range(0 if is_iterable(self._loader) else batches):
            if next(self._indices, self) is self:
                raise diverged("its sampler ended early")
        torch_internals.count_as_yielded(self._pass.stock, batches)
        self._pass.yielded += batches

    def _fetch(self) -> Any:
        try:
            batch = next(self._pass)
        except StopIteration:
            if self._resumed and self._pass.yielded <= self._resumed.index:
                raise diverged("it ended early") from None
            raise
        self._shared_iterators.after_fetch()
        return batch

    def _mark(self) -> LoaderMark:
        self._shared_iterators.check()
        if not self._pass.is_unfinished():
            raise PositionError(
                "the step loop's loader was iterated again inside the loop, and its persistent workers "
                "serve one pass at a time. Use a second loader for that."
            )
        start, now = self._pass.beginning(), known(attempt(self._state.capture))
        return LoaderMark(self._pass.yielded - 1, start, self._recorder.recording(), now)

    def settle(self) -> None:
        if self._resumed is not None:
            self._pass.reattach()
            self._state.restore(self._resumed.now)

    def close(self) -> None:
        if vars(self):
            self._owner.close()
            vars(self).clear()  # the workers end with the last reference to their iterator


def _draws_once(loader: Any) -> bool:
    """torch's samplers use a global generator only as a pass begins, unless they have been given one."""
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    sampler = sampler.sampler if type(sampler) is stock.BatchSampler else sampler
    is_stock = type(sampler) in _STOCK_SAMPLERS and kinds.module_of(type(sampler).__iter__).startswith(
        "torch."
    )
    return is_stock and getattr(sampler, "generator", None) is not torch.default_generator


class InlineCursor(_LoaderCursor):
    """A map-style dataset, loaded in the training process."""

    def __init__(self, loader: Any, mark: InlineMark | None = None) -> None:
        super().__init__(loader, mark.loader if mark else None, None, hold=False)
        self._before: tuple[State, StateDicts | None] | Unknown = ({}, None)
        roots = {"dataset": loader.dataset, "collate": loader.collate_fn}
        self._globals, self._natives = _FetchGlobals(roots), NativeObjectCheck(roots)
        self._to_refetch = mark if mark and mark.loader.index >= 0 else None
        if self._to_refetch is not None:
            self._skip(self._to_refetch.loader.index)

    def __next__(self) -> Any:
        dataset = self._loader.dataset
        if (mark := self._to_refetch) is not None:
            self._to_refetch = None
            reopen(dataset, mark.saved, lambda: None, lambda _: None)
            self._state.restore(mark.before)
        self._before = attempt(lambda: (self._state.capture_with_globals(), save(dataset)))
        with self._globals.fetching((mark.changed_globals or {}) if mark else {}):
            batch = self._fetch()
        self._natives.after_fetch()
        return batch

    def mark(self) -> InlineMark:
        self._natives.check()
        return InlineMark(self._mark(), *known(self._before), self._globals.changes())


class WorkersCursor(_LoaderCursor):
    """Any dataset, loaded in workers. Each new worker goes on from the old one's last used batch."""

    def __init__(self, loader: Any, mark: WorkersMark | None = None) -> None:
        orders = list(mark.orders) if mark and mark.orders else [WorkerResumePlan()] * loader.num_workers
        super().__init__(loader, mark.loader if mark else None, orders, hold=bool(mark and mark.orders))
        self._first_worker = torch_internals.first_worker(self._pass.stock)
        self._can_skip = loader.in_order and not torch_internals.has_fast_forwarded(self._pass.stock)
        self._used: list[Reported] = [order.last for order in orders]
        self._checks: list[tuple[Reported, tuple[int, ...]]] = [(each.last, each.outcomes) for each in orders]
        """Where each new worker would begin, and the outcomes of the fetches from there to its last used."""
        self._used_at, self._checked_at = [-1] * len(orders), [-1] * len(orders)
        self._shortcut: _Shortcut | None = None
        self._unchecked: _Shortcut | None = None
        self._to_verify: WorkersMark | None = None
        if mark is None:
            return
        if mark.orders:
            index = mark.orders_at or mark.loader.index
            self._shortcut = _Shortcut(index, mark.orders, ())
            self._skip_dummies(index, sum(order.dummies for order in orders))
        while self._pass.yielded < mark.loader.index:
            next(self)
        self._to_verify = mark if mark.orders else None

    def __next__(self) -> Any:
        if (previous := self._pass.report) is not None:
            self._note_outcome(previous.worker, previous.state)
            self._used[previous.worker], self._used_at[previous.worker] = previous.state, self._pass.yielded
            if not (isinstance(previous.state, LoaderWorkerState) and previous.state.is_complete):
                self._unchecked = None
            elif previous.state.is_checked:
                self._checked_at[previous.worker] = self._pass.yielded
        batch = self._fetch()
        if (mark := self._to_verify) is not None:
            self._to_verify = None
            if checksum(self._latest()[1].source_state) != mark.checksum:
                raise diverged("a worker's generators ended the same batch in another state")
        return batch

    def mark(self) -> WorkersMark:
        if not self._loader.in_order:
            raise PositionError(
                "a loader with in_order=False yields its batches in an order that cannot be repeated. "
                "Set in_order=True."
            )
        loader, workers = self._mark(), self._loader.num_workers
        if loader.index < workers:
            return WorkersMark(loader, None, 0)
        worker, state = self._latest()
        if not self._can_skip or (is_iterable(self._loader) and state.saved is None):
            return WorkersMark(loader, None, 0)
        if not all(each.is_complete for each in self._used if isinstance(each, LoaderWorkerState)):
            return WorkersMark(loader, None, 0)
        turns = [(each - self._first_worker) % workers for each in range(workers)]
        # A dummy batch shows that a worker has taken its place. Those ahead in this round give two.
        orders = tuple(
            WorkerResumePlan(last=known(last), dummies=1 + (turn < turns[worker]), outcomes=outcomes)
            for (last, outcomes), turn in zip(self._checks, turns, strict=True)
        )
        now = _Shortcut(loader.index, orders, tuple(self._used_at))
        for each in (self._unchecked, now):
            if each and all(map(int.__le__, each.used_at, self._checked_at)):
                self._shortcut, self._unchecked = each, None
        self._unchecked = self._unchecked or now
        if self._shortcut is None:
            return WorkersMark(loader, None, 0)
        return WorkersMark(loader, self._shortcut.orders, checksum(state.source_state), self._shortcut.batch)

    def _note_outcome(self, worker: int, state: Reported) -> None:
        if not isinstance(state, LoaderWorkerState) or state.outcome is None or state.ended:
            self._checks[worker] = state, ()
        elif self._used_at[worker] < 0:  # It has not reported since it was given its orders.
            last, outcomes = self._checks[worker]
            self._checks[worker] = last, (*outcomes, state.outcome)
        else:
            self._checks[worker] = self._used[worker], (state.outcome,)

    def _latest(self) -> tuple[int, LoaderWorkerState]:
        report = self._pass.report
        if report is None or (state := known(report.state)) is None:
            raise PositionError("a loader's worker did not report its state. Use a stock DataLoader.")
        return report.worker, state

    def _skip_dummies(self, index: int, dummies: int) -> None:
        if (log := self._pass.log) is None:
            raise diverged("its workers do not report")
        log.go_on_from(self._used)
        self._skip(index - dummies)
        torch_internals.prefetch(self._pass.stock)
        for _ in range(dummies):
            if next(iter(self._pass.next_of_stock, self), self) is not None:
                raise diverged("its workers did not take their turns")
            log.pass_turn()
        self._pass.yielded = index


def open_with_workers(loader: Any, mark: WorkersMark | None) -> WorkersCursor:
    """If a dataset's state_dict() is not enough, adds what that seems to lack, or else replays the pass."""
    if mark and mark.orders:
        with suppress(IncompleteState):
            return WorkersCursor(loader, mark)
        if any(order.last and order.last.left_out for order in mark.orders):
            with suppress(IncompleteState):
                orders = tuple(replace(order, sets_left_out=True) for order in mark.orders)
                return WorkersCursor(loader, replace(mark, orders=orders))
        mark = replace(mark, orders=None)
    return WorkersCursor(loader, mark)


class _Look(NamedTuple):
    identity: int  # 0 for a scalar
    is_plain: bool
    value: Any  # if not plain, its length


class _FetchGlobals:
    """The globals that a dataset names, such as a counter, kept for fetching a batch again.

    Only scalars, and short containers of them that are changed in place.
    """

    def __init__(self, roots: Mapping[str, object]) -> None:
        self._spaces = {(space["__name__"], name): space for space, name in globals_named(roots)}
        self._before: dict[tuple[str, str], _Look] = {}

    @contextmanager
    def fetching(self, again: Changes) -> Iterator[None]:
        """`again` is from the first time that this batch was fetched."""
        self._assign({place: before for place, (before, _) in again.items()})
        self._before = self._look()
        try:
            yield
            # What changes along with anything else may be the key of a cache, and wrong without it.
            pairs = ((self._before[place], after) for place, after in self._look().items())
            if not all(before == after or _is_settable(before, after) for before, after in pairs):
                self._before = {}
        finally:
            self._assign({place: now for place, (_, now) in again.items()})

    def changes(self) -> Changes:
        now = self._look()
        return {
            place: (before.value, now[place].value)
            for place, before in self._before.items()
            if before != now[place] and _is_settable(before, now[place])
        }

    def _look(self) -> dict[tuple[str, str], _Look]:
        return {place: _look_at(space.get(place[1])) for place, space in self._spaces.items()}

    def _assign(self, values: dict[tuple[str, str], Any]) -> None:
        for place in values.keys() & self._spaces.keys():
            space, value = self._spaces[place], values[place]
            old: Any = space.get(place[1])
            if type(value) in _SCALARS:
                space[place[1]] = value
            elif type(old) in _CONTAINERS and isinstance(old, type(value)):
                trees.refill(old, value)


def _is_settable(before: _Look, after: _Look) -> bool:
    return before.is_plain and after.is_plain and before.identity == after.identity


def _look_at(value: Any) -> _Look:
    if type(value) in _SCALARS:
        return _Look(0, True, value)
    if type(value) not in _CONTAINERS:
        return _Look(id(value), False, 0)
    if len(value) <= _MOST_ITEMS:
        plain = dict(value) if isinstance(value, dict) else copy.copy(value)
        items = [*plain, *plain.values()] if isinstance(plain, dict) else plain
        if _SCALARS.issuperset(map(type, items)):
            return _Look(id(value), True, plain)
    return _Look(id(value), False, len(value))
