"""Lets the futures and threads that the script keeps finish before their picture is taken.

Their work, such as writing a checkpoint, would die with the process, and may change variables as it runs.
"""

import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from torchpass_hpc.refusal import Refusal

Result = TypeVar("Result")
Work = Future[Any] | threading.Thread

_PATIENCE = 60.0
_PATIENCE_WHILE_BLOCKED = 1.0
"""A thread that waits for a queue or an event may well be waiting for the script."""
_LOOK_INTERVAL = 0.02

_running: list[Work] = []
_given_up: weakref.WeakSet[Work] = weakref.WeakSet()


def note_running(work: Work) -> None:
    if work not in _given_up and work not in _running:
        _running.append(work)


def when_finished(look: Callable[[], Result]) -> Result:
    """Looks again after any work that the look has met. What outlasts the deadline is refused by name."""
    deadline = time.monotonic() + _PATIENCE
    while True:
        _running.clear()
        try:
            result = look()
            if not _running:
                return result
        except Refusal:
            if not _running:
                raise
        for work in _running:
            if not _finishes(work, deadline):
                _given_up.add(work)
        if time.monotonic() > deadline:
            return look()


def _finishes(work: Work, deadline: float) -> bool:
    active = time.monotonic()
    while (now := time.monotonic()) < min(deadline, active + _PATIENCE_WHILE_BLOCKED):
        if isinstance(work, Future):
            if wait([work], _LOOK_INTERVAL).done:
                return True
        else:
            work.join(_LOOK_INTERVAL)
            if not work.is_alive():
                return True
        if not _is_blocked(work):
            active = now
    return False


def _is_blocked(work: Work) -> bool:
    for thread, top in sys._current_frames().items():
        if top.f_code is threading.Condition.wait.__code__:
            if isinstance(work, threading.Thread):
                if thread == work.ident:
                    return True
            elif any(_future_run_in(frame) is work for frame, _ in traceback.walk_stack(top)):
                return True
    return False


def _future_run_in(frame: Any) -> object:
    is_in_pool = frame.f_globals.get("__name__") == "concurrent.futures.thread"
    return getattr(frame.f_locals.get("self"), "future", None) if is_in_pool else None
