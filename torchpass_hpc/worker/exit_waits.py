"""Finds the threads that a worker's exit is waiting for, so that its agent can tell slow from hung."""

import ast
import linecache
import os
import sys
import threading
import traceback
from contextlib import suppress
from types import FrameType

from torchpass_hpc.wire import messages as m

_OURS = ("/torchpass_hpc/", "/threading.py", "/socket.py")
_WAITS_FOR_A_CHILD = ("/subprocess.py", "/multiprocessing/pool.py", "/futures/process.py")
_WAYS_OUT = (ast.Break, ast.Return, ast.Raise, ast.Assert, ast.Yield, ast.YieldFrom)


def find() -> m.ExitWaits:
    """Called on another thread than the main one."""
    frames, main = sys._current_frames(), threading.main_thread()
    stacks = {
        thread: [frame for frame, _ in traceback.walk_stack(frames[thread.ident])]
        for thread in threading.enumerate()
        if thread.ident in frames and thread.ident is not None
    }
    awaited, own = {main}, stacks.get(main, [])
    if own and own[0].f_code.co_filename == threading.__file__:
        # Python itself waits for no daemon. An exit handler may wait for any thread.
        is_python = any(frame.f_code.co_name == "_shutdown" for frame in own)
        for thread, stack in stacks.items():
            if not (thread.daemon and (is_python or all(_is_in(frame, _OURS) for frame in stack))):
                awaited.add(thread)
    ending = [thread for thread in awaited if thread in stacks and not _sleeps_for_ever(stacks[thread])]
    return m.ExitWaits(
        # After a fork, Python may still have the parent's id for the main thread.
        tuple(os.getpid() if thread is main else thread.native_id or 0 for thread in ending),
        any(_is_in(frame, _WAITS_FOR_A_CHILD) for thread in ending for frame in stacks[thread]),
    )


def _is_in(frame: FrameType, files: tuple[str, ...]) -> bool:
    return any(each in frame.f_code.co_filename for each in files)


def _sleeps_for_ever(stack: list[FrameType]) -> bool:
    """In a `while True` that has no way out, and calls nothing but `sleep` or `wait`."""
    if not (frame := next((each for each in stack if not _is_in(each, _OURS)), None)):
        return False
    with suppress(SyntaxError, ValueError, RecursionError):
        for loop in ast.walk(ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))):
            if isinstance(loop, ast.While) and loop.lineno <= (frame.f_lineno or 0) <= (loop.end_lineno or 0):
                is_always = isinstance(loop.test, ast.Constant) and loop.test.value
                if is_always and not any(map(_may_end_loop, ast.walk(loop))):
                    return True
    return False


def _may_end_loop(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return ast.unparse(node.func).rpartition(".")[2] not in ("sleep", "wait")
    return isinstance(node, _WAYS_OUT)
