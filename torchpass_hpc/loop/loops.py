"""`tp.epochs` and `tp.steps`: where the script is in them, and how a new process gets there.

A replacement can only come to the first loop of the script, and to the first loop in each epoch. Reaching a
later one would mean running the code behind the earlier one, checkpoints and all, on the wrong weights.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torchpass_hpc.comms.record import Record
from torchpass_hpc.loop import data
from torchpass_hpc.loop.epoch_cursor import EpochMark, RangeCursor, marked_items
from torchpass_hpc.loop.rank import Rank
from torchpass_hpc.loop.rank_state import unobtrusively
from torchpass_hpc.refusal import Refusal
from torchpass_hpc.state import digest, generators
from torchpass_hpc.state.archive import Writer
from torchpass_hpc.wire.messages import Boundary

_SECOND_LOOP = (
    "the script is in a second step loop, which a replacement cannot reach; "
    "put the loop or the phases around them in tp.epochs"
)
_NO_STEP_LOOP = "inside tp.epochs, a step must come from a tp.steps loop that begins in the same epoch"


@dataclass
class Epoch:
    """One turn of a `tp.epochs` loop, with what its head found and did."""

    mark: EpochMark
    generators: generators.GeneratorStates
    small_parts: dict[str, Any]
    head: Record | None = None
    has_loop: bool = False


@dataclass
class Place:
    epochs: list[Epoch]
    boundary: Boundary
    step: int
    mark: object
    item: digest.Digest


class Loops:
    def __init__(self, rank: Rank) -> None:
        self.have_begun = False
        self._rank = rank
        self._epochs: list[Epoch] = []
        self._step_loops = 0
        self._step = 0
        self._is_over = False
        self._goal: Place | None = None

    def epochs(self, source: Iterable[Any]) -> Iterator[Any]:
        if not self._enter():
            yield from source
            return
        rank, depth = self._rank, len(self._epochs)
        try:
            goal = self._goal_epoch(depth)
            items = marked_items(source, goal.mark if goal else None)
            if rank.takeover and goal:
                with rank.takeover.guarded():
                    _, item = next(items)
                    rank.state.parts.restore_small(goal.small_parts)
                    generators.restore(goal.generators)
                yield from self._turn(Epoch(goal.mark, goal.generators, goal.small_parts), goal.head, item)
            for mark, item in items:
                epoch = Epoch(mark, generators.capture(), rank.state.parts.copy_small())
                yield from self._turn(epoch, None, item)
        finally:
            self._leave(depth)

    def steps(self, source: Iterable[Any]) -> Iterator[Any]:
        is_range = isinstance(source, range)
        if not self._enter():
            yield from source if is_range else enumerate(source)
            return
        depth, epoch = len(self._epochs), self._epochs[-1:]
        cursor: data.Cursor | None = None
        try:
            if self._goal:
                first = self._goal.boundary[1] + 1
                cursor, item = self._take_over(source, self._goal)
                yield item if is_range else (first - 1, item)
            else:
                first = 0
                cursor = RangeCursor(source) if isinstance(source, range) else data.open_cursor(source)
                self._rank.coverage.enter("live")
            for index in itertools.count(first):
                try:
                    item = next(cursor)
                except StopIteration:
                    return
                if epoch and not (self._epochs and self._epochs[-1] is epoch[0]):
                    self._rank.coverage.refuse("loops", _NO_STEP_LOOP)
                else:
                    self._boundary((self._step_loops, index), source, cursor, item)
                yield item if is_range else (index, item)
        finally:
            if cursor:
                cursor.close()
            self._step_loops += 1
            self._rank.gate.skip_to((self._step_loops, 0))
            if not depth:
                self._leave(depth)

    def note_step(self) -> None:
        if self._epochs and not self._epochs[-1].has_loop:
            self._rank.coverage.refuse("loops", _NO_STEP_LOOP)

    def _enter(self) -> bool:
        """A loop begins. Whether it is one that a replacement can reach."""
        rank = self._rank
        if self._epochs:
            if self._epochs[-1].has_loop:
                return False
            self._epochs[-1].has_loop, self._epochs[-1].head = True, rank.end_stretch()
            return True
        if not rank.in_setup:
            if self._is_over:
                rank.coverage.refuse("loops", _SECOND_LOOP)
            return False
        self.have_begun = True
        rank.end_setup(plain_loop=False)
        rank.state.parts.note_originals()
        if takeover := rank.takeover:
            with takeover.guarded():
                self._goal = takeover.snapshot().load("place")
                if self._goal and self._goal.epochs:
                    # Should a head save or evaluate the model, let it at least be the trained one.
                    with unobtrusively():
                        rank.state.parts.restore_what_fits(takeover.snapshot())
        return True

    def _goal_epoch(self, depth: int) -> Epoch | None:
        if not (self._goal and self._rank.takeover):
            return None
        if depth >= len(self._goal.epochs):
            self._rank.takeover.give_up("the script comes to tp.epochs where the job is in tp.steps")
        return self._goal.epochs[depth]

    def _turn(self, epoch: Epoch, recorded: Record | None, item: Any) -> Iterator[Any]:
        depth = len(self._epochs)
        self._epochs.append(epoch)
        self._rank.begin_stretch("the head of the epoch", recorded)
        try:
            yield item
        finally:
            if self._rank.takeover:
                self._rank.takeover.give_up("the script leaves the job's epoch before its step loop")
            self._rank.end_stretch()
            del self._epochs[depth:]

    def _leave(self, depth: int) -> None:
        if not depth:
            self._is_over = True
            self._rank.coverage.enter("over")

    def _boundary(self, boundary: Boundary, source: object, cursor: data.Cursor, item: Any) -> None:
        if isinstance(source, range) and not self._epochs:
            self._step = item
        if stop := self._rank.reach(boundary):

            def snapshot() -> Writer:
                place = Place(self._epochs, boundary, self._step, _mark(cursor), digest.digest(item))
                return self._rank.snapshot(source, place)

            self._rank.pause(stop, boundary, self._step, snapshot)
        self._step += 1

    def _take_over(self, source: Iterable[Any], goal: Place) -> tuple[data.Cursor, Any]:
        rank, takeover = self._rank, self._rank.takeover
        assert takeover
        with takeover.guarded():
            if len(goal.epochs) != len(self._epochs):
                raise Refusal("the script comes to tp.steps where the job is in tp.epochs")
            snapshot = takeover.snapshot()
            cursor, item = _resume(source, goal)
            with unobtrusively():
                rank.state.parts.restore_all(snapshot)
                rank.state.restore_unregistered(snapshot)
                data.restore_loaders(snapshot.load("loaders"), source)
                cursor.settle()
            generators.restore(snapshot.load("generators"))
        self._goal, self._step_loops, self._step = None, goal.boundary[0], goal.step + 1
        rank.finish_takeover(goal.boundary)
        return cursor, item


def _mark(cursor: data.Cursor) -> object:
    try:
        return cursor.mark()
    except data.PositionError as error:
        raise Refusal(f"its place in the data cannot be carried: {error}") from error


def _resume(source: Iterable[Any], goal: Place) -> tuple[data.Cursor, Any]:
    cursor: data.Cursor
    try:
        if isinstance(source, range) and isinstance(goal.mark, range):
            cursor = RangeCursor(goal.mark)
        else:
            cursor = data.resume_cursor(source, goal.mark)
        item = next(cursor)
    except (data.PositionError, StopIteration) as error:
        raise Refusal(
            f"its place in the data cannot be found again: {str(error) or 'the data ends'}"
        ) from error
    if path := digest.first_difference(goal.item, digest.digest(item)):
        raise Refusal(
            f"batch {goal.boundary[1]} comes out differently in a new process (at {path}); "
            "seed whatever shuffles or augments the data"
        )
    return cursor, item
