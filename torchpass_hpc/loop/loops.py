"""`tp.epochs` and `tp.steps`: where the script is in them, and how a new process gets there.

A replacement can only come to the first loop of the script, and to the first loop in each epoch. Reaching a
later one would mean running the code behind the earlier one, checkpoints and all, on the wrong weights.
"""

import sys
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

from torchpass_hpc.comms.record import Record
from torchpass_hpc.loop import consumers, skipping
from torchpass_hpc.loop.epoch_cursor import Epoch, marked_items
from torchpass_hpc.loop.library_search import LibrarySearch
from torchpass_hpc.loop.rank import Rank
from torchpass_hpc.loop.step_loop import END, Place, StepLoop
from torchpass_hpc.state import generators

_SECOND_LOOP = (
    "the script is in a second step loop, which a replacement cannot reach; "
    "put the loop or the phases around them in tp.epochs"
)
_NO_STEP_LOOP = "inside tp.epochs, a step must come from a tp.steps loop that begins in the same epoch"


class Loops:
    """The library's running loops. `epochs` and `steps` are the generators that the script iterates."""

    def __init__(self, rank: Rank, search: LibrarySearch) -> None:
        self.have_begun = False
        self.current: StepLoop | None = None
        self.nested = 0
        """How many step loops are running that a replacement cannot reach."""
        self._rank = rank
        self._search = search
        self._epochs: list[Epoch] = []
        self._step_loops = 0
        self._step = 0
        self._is_over = False
        self._is_wrapped = False
        self._goal: Place | None = None
        self._leftovers: dict[int, list[Any]] = {}
        """For each depth of `tp.epochs`: what its earlier turns have made that cannot be saved."""

    def epochs(self, source: Iterable[Any]) -> Iterator[Any]:
        if not self._enter(source):
            yield from source
            return
        rank, depth, search = self._rank, len(self._epochs), self._rank.state.search
        made_before: set[int] | None = None
        try:
            self._check_consumer("tp.epochs", sys._getframe())
            goal = self._goal_epoch(depth)
            items = marked_items(source, goal.mark if goal else None)
            if rank.takeover and goal:
                with rank.takeover.guarded():
                    _, item = next(items)
                    with rank.state.unobtrusively():
                        rank.state.parts.restore_small(goal.small_parts)
                        if goal.variables:
                            search.follow(goal.variables)
                    generators.restore(goal.generators)
                epoch = Epoch(goal.mark, goal.generators, goal.small_parts, variables=goal.variables)
                yield from self._turn(epoch, goal.head, item)
            for mark, item in items:
                self._search.note_loop()
                small_parts = rank.state.parts.copy_small()
                epoch = Epoch(mark, generators.capture(), small_parts, variables=search.sketch())
                found, search.irreplaceable = search.irreplaceable, []
                made_before = set(map(id, found)) if made_before is None else made_before
                self._leftovers[depth] = [each for each in found if id(each) not in made_before]
                del found
                yield from self._turn(epoch, None, item)
        finally:
            if not rank.watch.is_exiting:
                self._leftovers.pop(depth, None)
                self._leave(depth)

    def steps(self, source: Iterable[Any]) -> Iterator[Any]:
        if not self._enter(source):
            self.nested += 1
            try:
                yield from source if isinstance(source, range) else enumerate(source)
            finally:
                self.nested -= 1
            return
        rank, epochs = self._rank, list(self._epochs)
        leftovers = {id(each) for found in self._leftovers.values() for each in found}
        loop = self.current = StepLoop(rank, source, epochs, self._step_loops, self._step, leftovers)
        try:
            self._is_wrapped = self._check_consumer("tp.steps", sys._getframe())
            goal, self._goal = self._goal, None
            if rank.takeover and goal and len(goal.epochs) != len(epochs):
                rank.takeover.give_up("the script comes to tp.steps where the job is in tp.epochs")
            value = loop.take_over() if rank.takeover else loop.advance()
            while value is not END:
                yield value
                if epochs and not (self._epochs and self._epochs[-1] is epochs[-1]):
                    rank.coverage.refuse("loops", _NO_STEP_LOOP)
                self._search.note_loop()
                value = loop.advance()
        finally:
            if not rank.watch.is_exiting:  # By then Python may have taken this module apart.
                self._end(loop, len(epochs))

    def way_from(self, block: FrameType) -> skipping.Way | None:
        """From a `tp.step()` block that is being left, to the top of the `for` that reads the step loop."""
        line = self._search.loop_line(block)
        return skipping.find_way(block, line) if line and not self._is_wrapped else None

    def _check_consumer(self, name: str, frame: FrameType) -> bool:
        """Whether the loop's items are changed on their way to the script."""
        wrapper, remembers = consumers.wrapper_around(frame)
        if remembers:
            self._rank.coverage.refuse(
                "loops",
                f"the script reads {name} through {wrapper}, which a replacement would begin afresh; "
                f"give its result to {name} instead, as in {name}({wrapper}(...))",
            )
        return bool(wrapper)

    def _end(self, loop: StepLoop, depth: int) -> None:
        loop.leave()
        self.current = None if self.current is loop else self.current
        self._step_loops, self._step = loop.number + 1, loop.step
        self._leave(depth)

    def note_step(self) -> None:
        if self._epochs and not self._epochs[-1].has_loop:
            self._rank.coverage.refuse("loops", _NO_STEP_LOOP)

    def _enter(self, source: Iterable[Any]) -> bool:
        """A loop begins. Whether it is one that a replacement can reach."""
        rank = self._rank
        if self._epochs and self._epochs[-1].has_loop:
            return False
        if not (self._epochs or rank.in_setup):
            if self._is_over:
                rank.coverage.refuse("loops", _SECOND_LOOP)
            return False
        self._search.note_loop()
        self._search.note_source(source)
        if self._epochs:
            self._epochs[-1].has_loop, self._epochs[-1].head = True, rank.stretches.end()
            return True
        self.have_begun = True
        self._search.end_setup(plain_loop=False)
        if takeover := rank.takeover:
            with takeover.guarded():
                self._goal = takeover.snapshot().load("place")
                if self._goal and self._goal.epochs:
                    rank.state.restore_weights(takeover.snapshot())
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
        self._rank.stretches.begin("the head of the epoch", recorded)
        try:
            yield item
        finally:
            if self._rank.takeover:  # Or it would go on to the code after its loops, all by itself.
                self._rank.takeover.give_up("the head of the job's epoch raises, or leaves it early")
            if not self._rank.watch.is_exiting:
                self._rank.stretches.end()
                del self._epochs[depth:]

    def _leave(self, depth: int) -> None:
        del self._search.sources[depth:]
        if not depth:
            self._is_over = True
            self._rank.coverage.enter("over")
