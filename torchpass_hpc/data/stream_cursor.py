"""The cursor for whatever is read in the training process from front to back.

A source with state_dict() goes on from its state. Any other is replayed from the start of the loop, and so is
one that wraps a DataLoader, since its state leaves out the loader's seeds and workers.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

from torchpass_hpc.data import torch_internals
from torchpass_hpc.data.attributes import AttributeState, State, only_rngs, restore_globals
from torchpass_hpc.data.cursor import PositionError, Unknown, attempt, diverged, known
from torchpass_hpc.data.iterators import IteratorOwner, TrackedIterator, is_stock_loader
from torchpass_hpc.data.loader_info import PassStart, state_of
from torchpass_hpc.data.rng_log import RngLog, RngRecorder
from torchpass_hpc.data.shared_iterators import SharedIteratorCheck
from torchpass_hpc.data.state_dicts import StateDicts, checksum, is_stateful, reopen, save
from torchpass_hpc.data.walk import attributes_of
from torchpass_hpc.stored import stored_as
from torchpass_hpc.values import trees


@stored_as("stream_state")
@dataclass(frozen=True)
class SavedStreamState:
    """The source just before the marked item."""

    saved: StateDicts
    rng_states: State


@stored_as("stream_position")
@dataclass(frozen=True)
class StreamMark:
    index: int
    start: State
    passes: tuple[PassStart, ...]
    resume_by: SavedStreamState | RngLog
    now: State


class StreamCursor:
    """Reads one source. Given a mark, it first brings the source back to that item."""

    def __init__(self, source: Any, mark: StreamMark | None = None) -> None:
        self._is_loader = is_stock_loader(source)
        self._iterable = source.dataset if self._is_loader else source
        self._state = state_of(source) if self._is_loader else AttributeState({"source": source})
        self._resumed = mark
        # A state saved between epochs may read as "finished", so the first item is reached without it. An
        # iterator has no such point, and may have come a long way in earlier loops.
        self._is_own_iterator = isinstance(source, Iterator)
        self._owner = IteratorOwner(source, mark.passes if mark else ())
        self._shared_iterators = SharedIteratorCheck(source)
        self._fetched = 0
        self._jump: SavedStreamState | Unknown | None = None
        self._after_resume: list[tuple[dict[str, Any], dict[str, Any]]] = []
        resume_by = mark.resume_by if mark else None
        self._recorder: RngRecorder | None = RngRecorder(
            self._state, resume_by if isinstance(resume_by, RngLog) else None
        )
        self._start = mark.start if mark else attempt(lambda: self._state.capture_with_globals(deep=True))
        if mark is not None:
            self._state.restore(mark.start, deep=True)
        with self._owner.listening():
            if mark is not None and isinstance(resume_by, SavedStreamState):
                self._iterator = self._land(source, mark, resume_by)
            else:
                self._iterator = iter(source)
        while mark is not None and self._fetched < mark.index:
            next(self)

    @property
    def open_source(self) -> Any:
        """None once it is closed."""
        return self._iterable if vars(self) else None

    def __next__(self) -> Any:
        mark = self._resumed if self._resumed and self._fetched <= self._resumed.index else None
        if mark is not None and isinstance(mark.resume_by, SavedStreamState):
            restore_globals(mark.resume_by.rng_states)
            self._jump = mark.resume_by
        elif (self._fetched or self._is_own_iterator) and self._can_jump():
            self._jump, self._recorder = attempt(self._save), None
        try:
            with self._owner.listening():
                item = (
                    self._recorder.call(self._iterator.__next__) if self._recorder else next(self._iterator)
                )
        except StopIteration:
            if mark is not None:
                raise diverged("it ended early") from None
            raise
        self._fetched += 1
        self._shared_iterators.after_fetch()
        if mark is not None and self._fetched > mark.index:
            self._arrive(mark)
        return item

    def mark(self) -> StreamMark:
        resume_by: SavedStreamState | RngLog
        if self._recorder is not None:
            self._shared_iterators.check()
            resume_by = self._recorder.recording()
        elif self._can_jump() and self._jump is not None:
            resume_by = known(self._jump)
        else:
            raise PositionError(
                "the source began to read a DataLoader in mid-epoch, and its state_dict() cannot hold that "
                "loader's seeds and workers. Give tp.steps the loader itself."
            )
        now = known(attempt(self._state.capture))
        return StreamMark(self._fetched - 1, known(self._start), self._owner.starts(), resume_by, now)

    def settle(self) -> None:
        if self._resumed is None:
            return
        for members, snapshot in self._after_resume:
            trees.refill(members, snapshot)
        self._after_resume = []
        for each in self._owner.passes():
            each.reattach()
        now = self._resumed.now
        self._state.apply(now if self._recorder else only_rngs(now))

    def close(self) -> None:
        if vars(self):
            self._owner.close()
            vars(self).clear()  # a generator ends with the last reference to it

    def _inner_iterator(self) -> Any:
        if isinstance(self._iterator, TrackedIterator) and self._is_loader:
            return torch_internals.dataset_iterator(torch_internals.fetcher_of(self._iterator.stock))
        return self._iterator

    def _can_jump(self) -> bool:
        wraps_loader = len(self._owner) > self._is_loader
        return not wraps_loader and (is_stateful(self._iterable) or is_stateful(self._inner_iterator()))

    def _save(self) -> SavedStreamState | None:
        saved = save(self._iterable, self._inner_iterator())
        return SavedStreamState(saved, only_rngs(self._state.capture_with_globals())) if saved else None

    def _land(self, source: Any, mark: StreamMark, jump: SavedStreamState) -> Iterator[Any]:
        self._fetched, self._recorder = mark.index, None
        if not self._is_loader:
            self._state.apply(jump.rng_states)
            iterator: Iterator[Any] = reopen(source, jump.saved, lambda: iter(source), lambda it: it)
            return iterator
        begun = cast(TrackedIterator, iter(source))
        self._state.restore(mark.start | jump.rng_states, deep=True)
        renew = torch_internals.renew_fetcher
        reopen(self._iterable, jump.saved, lambda: renew(begun.stock), torch_internals.dataset_iterator)
        torch_internals.count_as_yielded(begun.stock, mark.index)
        begun.yielded = mark.index
        return begun

    def _arrive(self, mark: StreamMark) -> None:
        if isinstance(mark.resume_by, SavedStreamState) and checksum(self._state.capture()) != checksum(
            mark.now
        ):
            raise diverged("its generators ended the same item in another state")
        loadable = [thing for thing in self._state.objects().values() if is_stateful(thing)]
        self._after_resume = [(attributes_of(thing), dict(attributes_of(thing))) for thing in loadable]
