"""`with tp.step():` inside a `tp.steps` loop: ends the body early when the job has to be recovered."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType

from torchpass_hpc.loop import skipping
from torchpass_hpc.loop.loops import Loops
from torchpass_hpc.loop.rank import Rank

_Block = AbstractContextManager[None]

_NO_WAY_BACK = "its tp.step() block does not stand directly in a `for` loop over tp.steps"


class StepBlock:
    """What `tp.step()` returns. Only on entry does it know its loop, so the script may keep and reuse it."""

    def __init__(self, rank: Rank, loops: Loops, own_loop: Callable[[FrameType], _Block]) -> None:
        self._rank = rank
        self._loops = loops
        self._own_loop = own_loop
        self._entered: list[_Block | None] = []

    def __enter__(self) -> None:
        block = None if self._loops.have_begun else self._own_loop(sys._getframe(1))
        if block:
            block.__enter__()
        else:
            self._loops.note_step()
            self._rank.freeing.is_covered.set()
        self._entered.append(block)

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, trace: object) -> bool:
        if block := self._entered.pop():
            return bool(block.__exit__(kind, error, error.__traceback__ if error else None))
        rank, caller = self._rank, sys._getframe(1)
        loop = None if self._loops.nested else self._loops.current
        if not (loop.end_step(error) if loop else rank.end_step(error)):
            return False
        if not (loop and (way := self._loops.way_from(caller))):
            rank.wait_for_restart(_NO_WAY_BACK)
        skipping.skip(caller, way, loop.advance, lambda: rank.wait_for_restart(_NO_WAY_BACK))
        return True
