"""Notices the threads, pool tasks and child processes that the script begins."""

import functools
import os
import re
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import FrameType, ModuleType
from typing import Any

import psutil

from torchpass_hpc import guard
from torchpass_hpc.imports import when_imported
from torchpass_hpc.source import user_code
from torchpass_hpc.writes.work import Call, Child, ShellJobs, Work

_AWAITS_THE_JOB = re.compile(r"\btorchpass\W+migrate\b")
"""It ends when the move has, so the move must not wait for it."""
_BACKGROUND = re.compile(r"(?<![&>])&(?![&>])")
_PLUMBING = ("concurrent.futures.", "multiprocessing.")
"""Their threads and processes last as long as a pool. Its tasks are followed instead."""
_EXECUTORS = ("concurrent.futures._base", "concurrent.futures.process")
_FUNCTIONS = ("func", "callback", "error_callback")
"""Among the arguments of a `Pool`'s methods."""


class Starts:
    """Calls `on_start` on the thread that begins the work: the script's, or one of its work in flight."""

    def __init__(self, on_start: Callable[[Work], None]) -> None:
        self._on_start = on_start
        self._script = os.getpid(), threading.get_ident()
        self._local = threading.local()
        self._stock_start = threading.Thread.start

    def install(self) -> None:
        self._follow_threads()
        self._follow_thread_pools()
        self._follow_subprocesses()
        when_imported("multiprocessing.process", self._follow_processes)
        when_imported("multiprocessing.pool", self._follow_process_pools)
        when_imported("concurrent.futures.process", self._follow_process_executors)

    def is_on_script_thread(self) -> bool:
        return (os.getpid(), threading.get_ident()) == self._script

    def current_call(self) -> Call | None:
        """The one that this thread runs."""
        return getattr(self._local, "call", None) if os.getpid() == self._script[0] else None

    def _is_followed(self, caller: FrameType) -> bool:
        if str(caller.f_globals.get("__name__")).startswith((*_PLUMBING, "torchpass_hpc.")):
            return False
        call = self.current_call()
        return self.is_on_script_thread() or bool(call and not call.feeds_script)

    def _run(self, call: Call, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._local.call = call
        call.begin(sys._getframe())
        try:
            return function(*args, **kwargs)
        finally:
            self._local.call = None
            call.end()

    def _run_for_step(self, /, *args: Any, **kwargs: Any) -> Any:
        guard.begin_task()
        return self._run(*args, **kwargs)

    def start_thread(self, thread: Any, name: str) -> None:
        call = Call(name, lambda: not thread.is_alive(), is_task=False, is_own=True)
        run, was_assigned = thread.run, "run" in vars(thread)

        def run_followed() -> None:
            setattr(thread, "run", run) if was_assigned else delattr(thread, "run")
            self._run(call, run)

        thread.run = run_followed
        self._stock_start(thread)
        self._on_start(call)

    def _follow_threads(self) -> None:
        @functools.wraps(self._stock_start)
        def start(thread: Any) -> None:
            caller = sys._getframe(1)
            # A library's daemon thread is a service of its own, which Python does not wait for either.
            if thread.ident or not self._is_followed(caller) or (thread.daemon and not _is_own(caller)):
                return self._stock_start(thread)
            self.start_thread(thread, _describe("thread", caller))

        threading.Thread.start = start  # type: ignore[method-assign, assignment]

    def _follow_thread_pools(self) -> None:
        stock: Any = ThreadPoolExecutor.submit

        @functools.wraps(stock)
        def submit(pool: ThreadPoolExecutor, function: Any, /, *args: Any, **kwargs: Any) -> Any:
            caller = _past(sys._getframe(1), "concurrent.futures._base")
            if not self._is_followed(caller):
                return stock(pool, function, *args, **kwargs)
            call = Call(
                _describe("task", caller), lambda: future.done(), is_task=True, is_own=_is_own(caller)
            )
            run = self._run_for_step if self.is_on_script_thread() else self._run
            future = stock(pool, run, call, function, *args, **kwargs)
            self._on_start(call)
            return future

        ThreadPoolExecutor.submit = submit  # type: ignore[method-assign, assignment]

    def _follow_subprocesses(self) -> None:
        stock_start, stock_system, stock_fork = subprocess.Popen.__init__, os.system, os.fork

        @functools.wraps(stock_start)
        def start(child: Any, args: Any, *more: Any, **kwargs: Any) -> None:
            caller = _past(sys._getframe(1), "subprocess", "os")
            earlier = self._before_command(args, caller)
            stock_start(child, args, *more, **kwargs)
            # A library's is a server, such as a tracker's or the compiler's.
            if self._is_followed(caller) and _is_own(caller) and not _AWAITS_THE_JOB.search(str(args)):
                shell = self._note_child(child.pid, caller)
                self._after_command(earlier, caller, shell.is_done if shell else lambda: True)

        def system(command: Any) -> int:
            earlier = self._before_command(command, caller := sys._getframe(1))
            status = stock_system(command)
            self._after_command(earlier, caller, lambda: True)
            return status

        def fork() -> int:
            if (pid := stock_fork()) and self._is_followed(caller := sys._getframe(1)) and _is_own(caller):
                self._note_child(pid, caller)
            return pid

        subprocess.Popen.__init__ = start  # type: ignore[method-assign, assignment]
        for wrapper in (system, fork):
            wrapper.__module__, wrapper.__qualname__ = "os", wrapper.__name__
            setattr(os, wrapper.__name__, wrapper)

    def _before_command(self, command: Any, caller: FrameType) -> set[int]:
        """The machine's processes, if the command may leave one running."""
        if _AWAITS_THE_JOB.search(str(command)):
            return set()
        may_leave_one = _BACKGROUND.search(str(command)) and self._is_followed(caller) and _is_own(caller)
        return set(psutil.pids()) if may_leave_one else set()

    def _after_command(self, earlier: set[int], caller: FrameType, has_ended: Callable[[], bool]) -> None:
        if earlier:
            self._on_start(ShellJobs(f"the command begun at {_line(caller)}", earlier, has_ended))

    def _follow_processes(self, module: ModuleType) -> None:
        def note(process: Any, _: object, caller: FrameType) -> None:
            if _is_own(caller) or not process.daemon:  # Not a loader's workers.
                self._note_child(process.pid, caller)

        self._call_after(module.BaseProcess, "start", note)

    def _follow_process_pools(self, module: ModuleType) -> None:
        def note(_: object, result: Any, caller: FrameType) -> None:
            self._on_start(Work(f"the task begun at {_line(caller)}", result.ready))

        for name in ("apply_async", "map_async", "starmap_async"):
            self._call_after(module.Pool, name, note, gives_task=True)
        for name in ("apply", "map", "starmap", "imap", "imap_unordered"):
            self._call_after(module.Pool, name, lambda *_: None, gives_task=True)

    def _follow_process_executors(self, module: ModuleType) -> None:
        def note(_: object, future: Any, caller: FrameType) -> None:
            self._on_start(Work(f"the task begun at {_line(caller)}", future.done))

        self._call_after(module.ProcessPoolExecutor, "submit", note, gives_task=True)

    def _call_after(
        self, kind: type, name: str, note: Callable[[Any, Any, FrameType], None], gives_task: bool = False
    ) -> None:
        stock = getattr(kind, name)
        keywords = _FUNCTIONS if gives_task and name != "submit" else ()

        @functools.wraps(stock)
        def method(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
            caller = _past(sys._getframe(1), *(_EXECUTORS if gives_task else ()))
            if not self._is_followed(caller):
                return stock(owner, *args, **kwargs)
            if gives_task and self.is_on_script_thread():
                args = (*map(guard.as_task, args[:1]), *args[1:])
                kwargs |= {each: guard.as_task(kwargs[each]) for each in keywords if kwargs.get(each)}
            result = stock(owner, *args, **kwargs)
            note(owner, result, caller)
            return result

        setattr(kind, name, method)

    def _note_child(self, pid: int, caller: FrameType) -> Child | None:
        with suppress(psutil.Error):
            self._on_start(child := Child(f"the child process begun at {_line(caller)}", pid))
            return child
        return None


def _is_own(frame: FrameType) -> bool:
    return user_code.is_own_code(frame.f_code)


def _past(frame: FrameType, *modules: str) -> FrameType:
    """Those act on their caller's behalf, as an executor's `map` does."""
    while frame.f_back and frame.f_globals.get("__name__") in modules:
        frame = frame.f_back
    return frame


def _line(frame: FrameType) -> str:
    return f"{os.path.basename(frame.f_code.co_filename)} line {frame.f_lineno}"


def _describe(kind: str, caller: FrameType) -> str:
    return f"the {kind} begun at {_line(user_code.own_caller() or caller)}"
