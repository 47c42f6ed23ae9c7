"""The cursor for whatever is read in the training process from front to back.

A source with state_dict() goes on from its state. Any other is replayed from the start of the loop, and so is
one that wraps a DataLoader, since its state leaves out the loader's seeds and workers.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

from torchpass_hpc.loop.data import internals
from torchpass_hpc.loop.data.cursor import PositionError, Unknown, attempt, diverged, known
from torchpass_hpc.loop.data.holdings import Holdings, State, only_generators, restore_globals
from torchpass_hpc.loop.data.ledger import Start, holdings_of
from torchpass_hpc.loop.data.passes import Host, Pass
from torchpass_hpc.loop.data.saved import Saved, checksum, is_stateful, reopen, save
from torchpass_hpc.loop.data.sharing import Watch
from torchpass_hpc.loop.data.tape import Recording, Tape
from torchpass_hpc.loop.data.tracking import is_stock_loader
from torchpass_hpc.loop.data.walk import attributes
from torchpass_hpc.stored import stored_as


@stored_as("stream_state")
@dataclass(frozen=True)
class Jump:
    """The source just before the marked item."""

    saved: Saved
    generators: State


@stored_as("stream_position")
@dataclass(frozen=True)
class StreamMark:
    index: int
    start: State
    passes: tuple[Start, ...]
    route: Jump | Recording
    now: State


class StreamCursor:
    def __init__(self, source: Any, mark: StreamMark | None = None) -> None:
        self._is_loader = is_stock_loader(source)
        self._iterable = source.dataset if self._is_loader else source
        self._holdings = holdings_of(source) if self._is_loader else Holdings({"source": source})
        self._resumed = mark
        # A state saved between epochs may read as "finished", so the first item is reached without it. An
        # iterator has no such point, and may have come a long way in earlier loops.
        self._is_own_iterator = isinstance(source, Iterator)
        self._host = Host(source, mark.passes if mark else ())
        self._watch = Watch(source)
        self._fetched = 0
        self._jump: Jump | Unknown | None = None
        self._after_resume: list[tuple[dict[str, Any], dict[str, Any]]] = []
        route = mark.route if mark else None
        self._tape: Tape | None = Tape(self._holdings, route if isinstance(route, Recording) else None)
        self._start = mark.start if mark else attempt(lambda: self._holdings.capture_with_globals(deep=True))
        if mark is not None:
            self._holdings.restore(mark.start, deep=True)
        with self._host.listening():
            if mark is not None and isinstance(route, Jump):
                self._iterator = self._land(source, mark, route)
            else:
                self._iterator = iter(source)
        while mark is not None and self._fetched < mark.index:
            next(self)

    def __next__(self) -> Any:
        mark = self._resumed if self._resumed and self._fetched <= self._resumed.index else None
        if mark is not None and isinstance(mark.route, Jump):
            restore_globals(mark.route.generators)
            self._jump = mark.route
        elif (self._fetched or self._is_own_iterator) and self._can_jump():
            self._jump, self._tape = attempt(self._save), None
        try:
            with self._host.listening():
                item = self._tape.call(self._iterator.__next__) if self._tape else next(self._iterator)
        except StopIteration:
            if mark is not None:
                raise diverged("it ended early") from None
            raise
        self._fetched += 1
        self._watch.after_fetch()
        if mark is not None and self._fetched > mark.index:
            self._arrive(mark)
        return item

    def mark(self) -> StreamMark:
        route: Jump | Recording
        if self._tape is not None:
            self._watch.check()
            route = self._tape.recording()
        elif self._can_jump() and self._jump is not None:
            route = known(self._jump)
        else:
            raise PositionError(
                "the source began to read a DataLoader in mid-epoch, and its state_dict() cannot hold that "
                "loader's seeds and workers. Give tp.steps the loader itself."
            )
        now = known(attempt(self._holdings.capture))
        return StreamMark(self._fetched - 1, known(self._start), self._host.starts(), route, now)

    def settle(self) -> None:
        if self._resumed is None:
            return
        for members, snapshot in self._after_resume:
            members.clear()
            members.update(snapshot)
        self._after_resume = []
        for each in self._host.passes():
            each.reattach()
        now = self._resumed.now
        self._holdings.apply(now if self._tape else only_generators(now))

    def close(self) -> None:
        if vars(self):
            self._host.close()
            vars(self).clear()  # a generator ends with the last reference to it

    def _inner_iterator(self) -> Any:
        if isinstance(self._iterator, Pass) and self._is_loader:
            return internals.dataset_iterator(internals.fetcher_of(self._iterator.stock))
        return self._iterator

    def _can_jump(self) -> bool:
        wraps_loader = len(self._host) > self._is_loader
        return not wraps_loader and (is_stateful(self._iterable) or is_stateful(self._inner_iterator()))

    def _save(self) -> Jump | None:
        saved = save(self._iterable, self._inner_iterator())
        return Jump(saved, only_generators(self._holdings.capture_with_globals())) if saved else None

    def _land(self, source: Any, mark: StreamMark, jump: Jump) -> Iterator[Any]:
        self._fetched, self._tape = mark.index, None
        if not self._is_loader:
            self._holdings.apply(jump.generators)
            iterator: Iterator[Any] = reopen(source, jump.saved, lambda: iter(source), lambda it: it)
            return iterator
        begun = cast(Pass, iter(source))
        self._holdings.restore(mark.start | jump.generators, deep=True)
        renew = internals.renew_fetcher
        reopen(self._iterable, jump.saved, lambda: renew(begun.stock), internals.dataset_iterator)
        internals.count_as_yielded(begun.stock, mark.index)
        begun.yielded = mark.index
        return begun

    def _arrive(self, mark: StreamMark) -> None:
        if isinstance(mark.route, Jump) and checksum(self._holdings.capture()) != checksum(mark.now):
            raise diverged("its generators ended the same item in another state")
        loadable = [thing for thing in self._holdings.objects().values() if is_stateful(thing)]
        self._after_resume = [(attributes(thing), dict(attributes(thing))) for thing in loadable]
