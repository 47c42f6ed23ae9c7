"""`tp.epochs`, `tp.steps` and `tp.step`: where the script is in them, and how a new process gets there.

A replacement can only come to the first loop of the script, and to the first loop in each epoch. Reaching a
later one would mean running the code behind the earlier one, checkpoints and all, on the wrong weights.
"""

import ast
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

from torchpass_hpc.comms.replay import CollectiveLog
from torchpass_hpc.loop import restart_iteration, wrappers
from torchpass_hpc.loop.epoch_cursor import Epoch, EpochCursor
from torchpass_hpc.loop.frames import LoopFrames, OuterLoop
from torchpass_hpc.loop.history import History
from torchpass_hpc.loop.library_search import LibrarySearch
from torchpass_hpc.loop.step_loop import END, LoopPosition, StepLoop, Surroundings
from torchpass_hpc.source import user_code, waiting
from torchpass_hpc.values import rng
from torchpass_hpc.worker.worker import Worker

_SECOND_LOOP = (
    "the script is in a second step loop, which a replacement cannot reach; "
    "put the loop or the phases around them in tp.epochs"
)
_NO_STEP_LOOP = "inside tp.epochs, a step must come from a tp.steps loop that begins in the same epoch"

_Block = AbstractContextManager[None]

_NO_WAY_BACK = "its tp.step() block does not stand directly in a `for` loop over tp.steps"


class LibraryLoops:
    """The library's running loops. `epochs` and `steps` are the generators that the script iterates."""

    def __init__(self, worker: Worker, search: LibrarySearch) -> None:
        self.have_begun = False
        self.current: StepLoop | None = None
        self.nested = 0
        """How many step loops are running that a replacement cannot reach."""
        self._worker = worker
        self._search = search
        self._epochs: list[Epoch] = []
        self._cursors: list[EpochCursor] = []
        self._outer: list[OuterLoop] = []
        self._history = History(worker)
        self._step_loops = 0
        self._step = 0
        self._is_over = False
        self._is_wrapped = False
        self._goal: LoopPosition | None = None
        self._leftovers: dict[int, list[Any]] = {}
        """For each depth of `tp.epochs`: what its earlier iterations have made that cannot be saved."""

    def epochs(self, source: Iterable[Any]) -> Iterator[Any]:
        if not self._enter(source):
            yield from source
            return
        worker, depth, search = self._worker, len(self._epochs), self._worker.search
        made_before: set[int] | None = None
        try:
            is_wrapped = self._check_consumer("tp.epochs", sys._getframe())
            goal = self._goal_epoch(depth)
            items = self._open_epochs(source, goal, is_wrapped)
            if worker.replacement and goal:
                with worker.replacement.guarded():
                    _, item = next(items)
                    with worker.state.without_side_effects():
                        worker.registry.restore_small(goal.small_parts)
                        if goal.variables:
                            search.follow(goal.variables)
                    rng.restore(goal.rng_states)
                epoch = Epoch(goal.mark, goal.rng_states, goal.small_parts, variables=goal.variables)
                yield from self._run_epoch(epoch, goal.prologue, item)
            for mark, item in items:
                self._search.note_loop()
                with worker.at_loop_edge():
                    small_parts = worker.registry.copy_small()
                    epoch = Epoch(mark, rng.capture(), small_parts, variables=search.small_values())
                found, search.irreplaceable = search.irreplaceable, []
                made_before = set(map(id, found)) if made_before is None else made_before
                self._leftovers[depth] = [each for each in found if id(each) not in made_before]
                del found
                yield from self._run_epoch(epoch, None, item)
        finally:
            if not worker.watchdog.is_exiting:
                self._leftovers.pop(depth, None)
                del self._cursors[depth:], self._outer[depth:]
                self._leave(depth)

    def steps(self, source: Iterable[Any]) -> Iterator[Any]:
        if not self._enter(source):
            self.nested += 1
            try:
                yield from source if isinstance(source, range) else enumerate(source)
            finally:
                self.nested -= 1
            return
        worker, epochs = self._worker, self._epochs
        depth, self._is_wrapped = len(epochs), self._check_consumer("tp.steps", sys._getframe())
        loop = self.current = self._open_steps(source)
        del source  # A survivor may put another in its place, and this one's workers must end then.
        try:
            goal, self._goal = self._goal, None
            if worker.replacement and goal and len(goal.epochs) != depth:
                worker.replacement.give_up("the script comes to tp.steps where the job is in tp.epochs")
            value = loop.take_over() if worker.replacement else loop.advance()
            while value is not END:
                yield value
                if not loop.is_in(epochs):
                    worker.protection.refuse("loops", _NO_STEP_LOOP)
                self._search.note_loop()
                value = loop.advance()
        finally:
            if not worker.watchdog.is_exiting:  # By then Python may have taken this module apart.
                self._end(loop, depth)

    def jump_target(self, block: FrameType) -> restart_iteration.JumpTarget | None:
        """From a `tp.step()` block that is being left, to the top of the `for` that reads the step loop."""
        line = self._search.loop_line(block)
        return restart_iteration.find_target(block, line) if line and not self._is_wrapped else None

    def _open_epochs(self, source: Iterable[Any], goal: Epoch | None, is_wrapped: bool) -> EpochCursor:
        frame = user_code.own_caller() or sys._getframe()
        cursor = EpochCursor(source, goal.mark if goal else None, frame, self._worker.search.is_from_setup)
        self._cursors.append(cursor)
        self._outer.append(OuterLoop(object(), id(frame), 0 if is_wrapped else _loop_line(frame)))
        return cursor

    def _open_steps(self, source: Iterable[Any]) -> StepLoop:
        frame = user_code.own_caller() or sys._getframe()
        frames = LoopFrames(frame, 0 if self._is_wrapped else frame.f_lineno, self._outer)
        around = Surroundings(self._search, self._epochs, list(self._cursors), self._leftovers)
        loop = StepLoop(self._worker, self._step_loops, self._history, frames, around)
        loop.open(source, frame, self._step)
        return loop

    def _check_consumer(self, name: str, frame: FrameType) -> bool:
        """Whether the loop's items are changed on their way to the script."""
        wrapper, remembers = wrappers.wrapper_around(frame)
        if remembers:
            self._worker.protection.refuse(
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
            self._worker.protection.refuse("loops", _NO_STEP_LOOP)

    def _enter(self, source: Iterable[Any]) -> bool:
        """A loop begins. Whether it is one that a replacement can reach."""
        worker = self._worker
        if self._epochs and self._epochs[-1].has_loop:
            return False
        if not (self._epochs or worker.in_setup):
            if self._is_over:
                worker.protection.refuse("loops", _SECOND_LOOP)
            return False
        self._search.note_loop()
        self._search.note_source(source)
        if self._epochs:
            self._epochs[-1].has_loop, self._epochs[-1].prologue = True, worker.replay.end()
            return True
        self.have_begun = True
        self._search.end_setup(is_manual_loop=False)
        if replacement := worker.replacement:
            with replacement.guarded():
                self._goal = replacement.snapshot().load("place")
                if self._goal and self._goal.epochs:
                    worker.state.restore_weights(replacement.snapshot())
        return True

    def _goal_epoch(self, depth: int) -> Epoch | None:
        if not (self._goal and self._worker.replacement):
            return None
        if depth >= len(self._goal.epochs):
            self._worker.replacement.give_up("the script comes to tp.epochs where the job is in tp.steps")
        return self._goal.epochs[depth]

    def _run_epoch(self, epoch: Epoch, recorded: CollectiveLog | None, item: Any) -> Iterator[Any]:
        depth = len(self._epochs)
        self._epochs.append(epoch)
        self._worker.replay.begin("the prologue of the epoch", recorded)
        try:
            yield item
        finally:
            if self._worker.replacement:  # Or it would go on to the code after its loops, all by itself.
                self._worker.replacement.give_up("the prologue of the job's epoch raises, or leaves it early")
            if not self._worker.watchdog.is_exiting:
                self._worker.replay.end()
                del self._epochs[depth:]

    def _leave(self, depth: int) -> None:
        del self._search.sources[depth:]
        if not depth:
            self._is_over = True
            self._worker.protection.enter("over")


def _loop_line(frame: FrameType) -> int:
    """The first of the loop that the frame is at the top of."""
    code = frame.f_code
    statement = waiting.held_by(code.co_filename, code, frame.f_lineno, None)[-1].statement
    return statement.lineno if isinstance(statement, ast.For) else 0


class StepBlock:
    """What `tp.step()` returns. Only on entry does it know its loop, so the script may keep and reuse it."""

    def __init__(self, worker: Worker, loops: LibraryLoops, own_loop: Callable[[FrameType], _Block]) -> None:
        self._worker = worker
        self._loops = loops
        self._own_loop = own_loop
        self._entered: list[_Block | None] = []

    def __enter__(self) -> None:
        block = None if self._loops.have_begun else self._own_loop(sys._getframe(1))
        if block:
            block.__enter__()
        else:
            self._loops.note_step()
            self._worker.aborter.begin_step()
        self._entered.append(block)

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, trace: object) -> bool:
        if block := self._entered.pop():
            return bool(block.__exit__(kind, error, error.__traceback__ if error else None))
        worker, caller = self._worker, sys._getframe(1)
        loop = None if self._loops.nested else self._loops.current
        if not (loop.end_step(error) if loop else worker.end_step(error)):
            return False
        if not (loop and (target := self._loops.jump_target(caller))):
            worker.wait_for_restart(_NO_WAY_BACK)
        restart_iteration.jump(caller, target, loop.advance, lambda: worker.wait_for_restart(_NO_WAY_BACK))
        return True
