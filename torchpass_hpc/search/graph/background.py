"""Waits for the threads, futures and processes that the script keeps, and remakes ended ones."""

import importlib
import subprocess
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from torchpass_hpc.catalog import kinds
from torchpass_hpc.refusal import Refusal
from torchpass_hpc.stored import stored_as
from torchpass_hpc.writes import monitors

Result = TypeVar("Result")
Work = Future[Any] | threading.Thread

_PATIENCE = 60.0
_PATIENCE_WHILE_BLOCKED = 1.0
"""A thread that waits for a queue or an event may well be waiting for the script."""
_LOOK_INTERVAL = 0.02

_running: list[Work] = []
_given_up: weakref.WeakSet[Work] = weakref.WeakSet()

kinds.mark_process_local("multiprocessing.pool.ApplyResult")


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


def recipe(thing: Any) -> tuple[Any, ...] | None:
    """A function and its arguments. None for anything else, and for work that still runs."""
    if isinstance(thing, threading.Thread):
        if is_over(thing):
            return (finished_thread,)
    elif isinstance(thing, subprocess.Popen):
        has_pipes = any(pipe and not pipe.closed for pipe in (thing.stdin, thing.stdout, thing.stderr))
        if not has_pipes and thing.poll() is not None:
            return _child, thing.args, thing.pid, thing.returncode
    elif _is_a(thing, "multiprocessing.process", "BaseProcess"):
        if not thing._closed and thing.exitcode is not None:
            return _process, thing.name, thing.pid, thing.exitcode
    elif _is_a(thing, "multiprocessing.pool", "ApplyResult"):
        if thing.ready():
            return _result, thing._success, thing._value
    elif _is_a(thing, "concurrent.futures.process", "ProcessPoolExecutor") and thing._initializer is None:
        method = thing._mp_context.get_start_method()
        return _executor, thing._max_workers, method, thing._shutdown_thread
    return None


def is_over(thread: threading.Thread) -> bool:
    """A monitor counts as such, since a new process starts it again. Any other thread is waited for."""
    if thread.is_alive() and not monitors.includes(thread):
        note_running(thread)
        return False
    return thread.ident is not None


def _is_a(thing: Any, module: str, name: str) -> bool:
    return isinstance(thing, getattr(sys.modules.get(module), name, ()))


@stored_as("ended_child")
def _child(arguments: Any, pid: int, status: int) -> "subprocess.Popen[bytes]":
    child = subprocess.Popen([sys.executable, "-ISc", ""])
    child.wait()
    child.args, child.pid, child.returncode = arguments, pid, status
    return child


class _Exit:
    """Stands for multiprocessing's handle of a process."""

    def __init__(self, pid: int, status: int) -> None:
        self.pid, self.returncode = pid, status

    def poll(self, *_: object) -> int:
        return self.returncode

    wait = terminate = kill = close = poll


@stored_as("ended_process")
def _process(name: str, pid: int, status: int) -> Any:
    process = importlib.import_module("multiprocessing").Process(name=name)
    process._popen = _Exit(pid, status)
    return process


@stored_as("pool_result")
def _result(is_success: bool, value: Any) -> Any:
    result = object.__new__(importlib.import_module("multiprocessing.pool").ApplyResult)
    result._success, result._value, result._event = is_success, value, threading.Event()
    result._event.set()
    return result


@stored_as("process_pool")
def _executor(workers: int, method: str, is_shut_down: bool) -> Any:
    context = importlib.import_module("multiprocessing").get_context(method)
    executor = importlib.import_module("concurrent.futures").ProcessPoolExecutor(workers, context)
    if is_shut_down:
        executor.shutdown()
    return executor


@stored_as("ended_thread")
def finished_thread(kind: type[threading.Thread] = threading.Thread) -> threading.Thread:
    """`kind` may be a subclass of the script's, none of whose code is to run."""
    thread = object.__new__(kind)
    threading.Thread.__init__(thread)
    vars(thread)["run"] = int
    threading.Thread.start(thread)
    threading.Thread.join(thread)
    del vars(thread)["run"]
    return thread
