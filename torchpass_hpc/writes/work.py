"""The kinds of work that the script leaves running beside its steps, and that may write a file."""

import os
import re
import sys
import threading
import time
import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from types import FrameType

import psutil

from torchpass_hpc.writes import stacks

PATIENCE = 60.0
"""Work that goes this long without ending or writing much is no checkpoint."""
_PATIENCE_UNSEEN = 600.0
_MUCH = 1 << 20
_LOOK_INTERVAL = 1.0

has_written: dict[Hashable, bool] = {}
"""By the place that begins the work: whether any of it that has ended wrote anything."""
monitors: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
"""Threads that wake now and then for as long as the script runs."""


class Work:
    """Work of which only the end can be seen, such as a task in another process."""

    can_be_awaited = True
    """False if only the script can end it."""

    def __init__(self, name: str, is_done: Callable[[], bool], patience: float = _PATIENCE_UNSEEN) -> None:
        self.name = name
        self.is_done = is_done
        self.patience = patience
        self.is_renewed = True
        """Whether its patience begins anew whenever it has written much."""
        self._progressed = self._looked = time.monotonic()
        self._bytes = 0

    def is_in_flight(self) -> bool:
        return not self.is_done()

    def waits_for_script(self) -> bool:
        return False

    def bytes_written(self) -> int:
        return 0

    def is_stalled(self) -> bool:
        now = time.monotonic()
        if self.is_renewed and now > self._looked + _LOOK_INTERVAL:
            self._looked = now
            if (written := self.bytes_written()) >= self._bytes + _MUCH:
                self._bytes, self._progressed = written, now
        return now > self._progressed + self.patience


class Child(Work):
    def __init__(self, name: str, pid: int) -> None:
        self._process = psutil.Process(pid)
        super().__init__(name, self._has_ended, PATIENCE)

    def bytes_written(self) -> int:
        with suppress(psutil.Error):
            family = [self._process, *self._process.children(recursive=True)]
            return sum(_bytes_written(f"/proc/{each.pid}/io") or 0 for each in family)
        return 0

    def _has_ended(self) -> bool:
        """Does not reap it, since its status is the script's to collect."""
        try:
            return not self._process.is_running() or self._process.status() == psutil.STATUS_ZOMBIE
        except psutil.Error:
            return True


class ShellJobs(Child):
    """What a shell has left running, as with `cp a b &`. They are no children, but in our process group."""

    def __init__(self, name: str, earlier: set[int], has_shell_ended: Callable[[], bool]) -> None:
        """`earlier` are the machine's processes from before the command."""
        Work.__init__(self, name, self._has_ended, PATIENCE)
        self._earlier, self._has_shell_ended = earlier, has_shell_ended
        self._jobs: list[Child] | None = None

    def bytes_written(self) -> int:
        return sum(each.bytes_written() for each in self._jobs or ())

    def _has_ended(self) -> bool:
        if self._jobs is None and self._has_shell_ended():
            self._jobs, own = [], {each.pid for each in psutil.Process().children(recursive=True)}
            for pid in set(psutil.pids()) - self._earlier - own:
                with suppress(OSError, psutil.Error):
                    self._jobs += [Child(self.name, pid)] if os.getpgid(pid) == os.getpgrp() else []
        return self._jobs is not None and all(each.is_done() for each in self._jobs)


class Call(Work):
    """A function that runs on another thread: as its target, as a pool's task, or for an item of a queue."""

    def __init__(self, name: str, place: Hashable, is_done: Callable[[], bool], is_daemon: bool) -> None:
        super().__init__(name, is_done, PATIENCE)
        self.feeds_script = False
        """The script has taken something from a queue that this fills, so it prefetches."""
        self.has_begun_child = False
        self._place = place
        self._is_daemon = is_daemon
        self._is_periodic = False
        self._thread: threading.Thread | None = None
        self._base: FrameType | None = None
        self._written_before: int | None = None

    def begin(self, base: FrameType | None) -> None:
        """On its thread. `base` is the frame that calls the function."""
        self._written_before = _bytes_written("/proc/thread-self/io")
        self._thread, self._base = threading.current_thread(), base

    def end(self) -> None:
        """On its thread."""
        has_written[self._place] = has_written.get(self._place, False) or self._may_have_written()
        self._thread = self._base = None

    def is_in_flight(self) -> bool:
        if self.is_done() or self.feeds_script:
            return False
        if has_written.get(self._place) is False and not self._may_have_written():
            return False
        stack = self._stack()
        self._is_periodic = self._is_periodic or stacks.rests_between_turns(stack)
        if self._is_periodic and (self._is_daemon or not self._may_have_written()):
            monitors.update(filter(None, [self._thread]))
            return False
        return not stacks.waits_on_queue(stack)

    def waits_for_script(self) -> bool:
        return stacks.waits_without_timeout(self._stack())

    def bytes_written(self) -> int:
        thread, before = self._thread, self._written_before
        if not thread or before is None:
            return 0
        return (_bytes_written(f"/proc/self/task/{thread.native_id}/io") or before) - before

    def _may_have_written(self) -> bool:
        is_unknown = self._thread is not None and self._written_before is None
        return is_unknown or self.has_begun_child or self.bytes_written() > 0

    def _stack(self) -> list[FrameType]:
        """Innermost first."""
        thread, base, stack = self._thread, self._base, []
        frame = sys._current_frames().get(thread.ident or 0) if thread and base else None
        while frame and frame is not base:
            stack.append(frame)
            frame = frame.f_back
        return stack if frame else []


def _bytes_written(path: str) -> int | None:
    """The kernel's count covers native libraries too. None where it keeps none."""
    try:
        with open(path, "rb", buffering=0) as file:
            found = re.search(rb"wchar: (\d+)", file.read())
    except OSError:
        return None
    return int(found[1]) if found else None
