"""The kinds of work that the script leaves running beside its steps, and that may write a file."""

import os
import re
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

import psutil

from torchpass_hpc.writes import monitors, stacks

PATIENCE = 60.0
"""Nothing waits for work that has gone this long without ending or writing much."""
_PATIENCE_UNSEEN = 600.0
_MUCH = 1 << 20
_LOOK_INTERVAL = 1.0


class Work:
    """Work of which only the end can be seen, such as a task in another process."""

    ends_by_itself = True
    is_from_setup = False
    """A replacement's set-up begins it again."""
    is_periodic = False
    """It has been seen at rest between two turns."""

    def __init__(self, name: str, is_done: Callable[[], bool], patience: float = _PATIENCE_UNSEEN) -> None:
        self.name = name
        self.is_done = is_done
        self.patience = patience
        self._progressed = self._looked = time.monotonic()
        self._bytes = 0

    def is_in_flight(self) -> bool:
        return not self.is_done()

    def waits_for_script(self) -> bool:
        return False

    def bytes_written(self) -> int:
        return 0

    def note_rest(self) -> None:
        self._progressed = time.monotonic()

    def stalled_for(self) -> float:
        """Seconds since it began, was last at rest, or last wrote much."""
        now = time.monotonic()
        if not self.is_from_setup and now > self._looked + _LOOK_INTERVAL:
            self._looked = now
            if (written := self.bytes_written()) >= self._bytes + _MUCH:
                self._bytes, self._progressed = written, now
        return now - self._progressed

    def can_be_awaited(self) -> bool:
        return self.ends_by_itself and self.stalled_for() <= self.patience


class Child(Work):
    def __init__(self, name: str, pid: int) -> None:
        self._process = psutil.Process(pid)
        super().__init__(name, self._has_ended, PATIENCE)

    def bytes_written(self) -> int:
        with suppress(psutil.Error):
            family = [self._process, *self._process.children(recursive=True)]
            return sum(_bytes_written(f"/proc/{each.pid}/io") for each in family)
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
    """A function that runs on another thread, as its target or as a pool's task."""

    def __init__(self, name: str, is_done: Callable[[], bool], is_task: bool, is_own: bool) -> None:
        super().__init__(name, is_done, PATIENCE)
        self.feeds_script = False
        """The script has taken something from a queue that this fills, so it prefetches."""
        self.is_fed_by_threads = False
        self._is_task, self._is_own = is_task, is_own
        self._thread: threading.Thread | None = None
        self._base: FrameType | None = None
        self._written_before = 0

    def begin(self, base: FrameType | None) -> None:
        """On its thread. `base` is the frame that calls the function."""
        self._written_before = _bytes_written("/proc/thread-self/io")
        self._thread, self._base = threading.current_thread(), base

    def end(self) -> None:
        """On its thread."""
        monitors.discard(self._thread)
        self._thread = self._base = None

    def is_in_flight(self) -> bool:
        thread, stack = self._thread, self._stack()
        if self.is_done() or self.feeds_script:
            monitors.discard(thread)
            return False
        if stacks.waits_to_put(stack) or (self.is_fed_by_threads and stacks.waits_to_get(stack)):
            return False
        if not (stacks.waits_to_get(stack) or stacks.rests_between_turns(stack)):
            return True
        # At rest. That is enough only if a new process would have it too.
        if not (self.is_from_setup or (self._is_task and not self._is_own)):
            if self._is_task or not thread or not stacks.is_mere_loop(stack):
                return True
            monitors.add(thread, self.name)
        self.is_periodic, self.patience = True, PATIENCE
        return False

    def waits_for_script(self) -> bool:
        stack = self._stack()
        return stacks.waits_without_timeout(stack) or stacks.rests_between_turns(stack)

    def bytes_written(self) -> int:
        if not (thread := self._thread):
            return 0
        return _bytes_written(f"/proc/self/task/{thread.native_id}/io") - self._written_before

    def _stack(self) -> list[FrameType]:
        """Innermost first."""
        thread, base, stack = self._thread, self._base, []
        frame = sys._current_frames().get(thread.ident or 0) if thread and base else None
        while frame and frame is not base:
            stack.append(frame)
            frame = frame.f_back
        return stack if frame else []


def _bytes_written(path: str) -> int:
    """The kernel's count covers native libraries too."""
    try:
        with open(path, "rb", buffering=0) as file:
            found = re.search(rb"wchar: (\d+)", file.read())
    except OSError:
        return 0
    return int(found[1]) if found else 0
