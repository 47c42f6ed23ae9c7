"""Whether the frames that run a step loop can stand in for those of an earlier epoch.

A survivor goes back to an earlier epoch without leaving its frames: the restore gives them that epoch's
variables. That is sound only if they wait in the same statements, and hold nothing else of their own epoch.
"""

import inspect
import sys
import traceback
from collections.abc import Collection, Sequence
from types import FrameType
from typing import Any, NamedTuple

from torchpass_hpc.refusal import Refusal
from torchpass_hpc.source import user_code, waiting
from torchpass_hpc.source.frames import read_frame


class OuterLoop(NamedTuple):
    """A running loop around the step loop."""

    run: object
    """Stands for it from its first iteration to its last."""
    frame: int
    """Its id. Holding the frame would keep its variables alive after it has returned."""
    line: int


class Route(NamedTuple):
    """The way from the outermost loop to one run of a step loop. It keeps none of the script's objects."""

    runs: tuple[object, ...]
    statements: tuple[object, ...]


class _Lookup(NamedTuple):
    depth: int
    frame: int
    expression: str
    value: Any


class LoopFrames:
    """Made as a step loop begins. A depth is the number of outer loops around something."""

    def __init__(
        self, frame: FrameType, line: int, outer: Sequence[OuterLoop], with_cells: Collection[FrameType] = ()
    ) -> None:
        """`with_cells` are the frames whose cells the search saves."""
        self._obstacles: list[tuple[int, str]] = []
        self._lookups: list[_Lookup] = []
        statements: list[object] = []
        frames, depth = [frame], 0
        while outer and id(frames[0]) != outer[0].frame and (caller := frames[0].f_back):
            frames.insert(0, caller)
        for each, callee in zip(frames, [*frames[1:], None], strict=True) if outer else ():
            code, at = each.f_code, each.f_lineno if callee else line
            is_own = user_code.is_own_code(code)
            if not is_own or code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE):
                self._obstacles.append((depth, f"a call of {code.co_name} in {code.co_filename}"))
                continue
            if each not in with_cells and (
                name := waiting.rebound_shared_variable(code.co_filename, code, at)
            ):
                self._obstacles.append((depth, f"a function whose inner functions use its variable `{name}`"))
            for held in waiting.held_by(
                code.co_filename, code, at, callee.f_code.co_name if callee else None
            ):
                statements.append(held.statement)
                first = held.statement.lineno if held.statement else at
                if depth < len(outer) and outer[depth][1:] == (id(each), first):
                    depth += 1
                elif held.obstacle:
                    self._obstacles.append((depth, f"{held.obstacle} ({code.co_filename} line {first})"))
                self._lookups += [_Lookup(depth, id(each), one, _look_up(each, one)) for one in held.objects]
        if depth < len(outer) or not line:
            self._obstacles = [(len(outer), "a loop whose items pass through other code")]
        self.route = Route(tuple(each.run for each in outer), tuple(statements))

    def obstacle(self, earlier: Route) -> str:
        """Why they cannot stand in for the frames of that run."""
        if not (shared := self._shared(earlier)) or earlier.statements != self.route.statements:
            return "it has gone on to another step loop"
        found = next((text for depth, text in self._obstacles if depth >= shared), "")
        return found and f"it is in a later epoch, and its step loop runs inside {found}"

    def check(self, earlier: Route) -> None:
        """Once they have that run's variables."""
        running = {id(frame): frame for frame, _ in traceback.walk_stack(sys._getframe())}
        for depth, frame, expression, value in self._lookups:
            if depth >= self._shared(earlier) and _look_up(running[frame], expression) is not value:
                raise Refusal(f"it is in a later epoch, in which `{expression}` is another object")

    def _shared(self, earlier: Route) -> int:
        return sum(ours is theirs for ours, theirs in zip(self.route.runs, earlier.runs, strict=False))


def _look_up(frame: FrameType, expression: str) -> Any:
    """A new object if there is none, which is then the same as no other."""
    try:
        return eval(
            expression, frame.f_globals, {} if frame.f_code.co_name == "<module>" else read_frame(frame)
        )
    except Exception:
        return object()
