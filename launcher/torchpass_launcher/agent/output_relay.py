"""Copies the output of an agent and its children to where it was going, and to the node's log.

When the batch host dies, so does srun, and a task that wrote to it directly would block for ever.
"""

import fcntl
import os
import select
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from torchpass_launcher.console import BackgroundWriter

_LINE_WAIT = 0.5  # seconds for which the log waits for the rest of a line
_LONGEST_LINE = 2**18


class Relay:
    """Owns descriptors 1 and 2, and a thread that copies each. Any thread may call it."""

    def __init__(self, log: Path) -> None:
        self._streams = (_Stream(1, "standard output", log), _Stream(2, "standard error", log))
        self.original_stderr = self._streams[1].original
        """What is written here does not reach the log. Writes can block. It stays open after `close`."""
        self._is_closed = False

    def log_only(self) -> None:
        """From now on, output goes to the log alone. Call it as soon as srun is known to be dead.

        Slurm waits a minute for output that it cannot deliver, then drains the node: "Kill task failed".
        """
        for stream in self._streams:
            stream.is_log_only = True

    def close(self, timeout: float = 10.0) -> None:
        """Delivers what has been written so far, and gives this process its descriptors back."""
        if self._is_closed:
            return
        self._is_closed = True
        deadline = time.monotonic() + timeout
        for stream in self._streams:
            stream.wait_no_later_than(deadline)
        for file in filter(None, (sys.stdout, sys.stderr)):
            with suppress(OSError, ValueError):
                file.flush()
        for stream in self._streams:
            stream.catch_up(deadline)
        for stream in self._streams:
            stream.finish()


def relay_output(log: Path) -> Relay:
    """Call it once, before the process has children: they inherit the new descriptors 1 and 2."""
    # A closed standard descriptor would be the next one to be handed out.
    while (null := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(null, True)
    os.close(null)
    return Relay(log.absolute())


class _Stream:
    def __init__(self, number: int, name: str, log: Path) -> None:
        self._number = number
        self.is_log_only = False
        self.original = os.dup(number)
        self._terminal = BackgroundWriter(self.original, name)
        self._log = BackgroundWriter(log, name)
        self._pipe, write_end = os.pipe()
        os.dup2(write_end, number)
        os.close(write_end)
        self._catch_up_asked, self._ask_to_catch_up = os.pipe()
        self._caught_up = threading.Event()
        self._unfinished_line = b""
        self._line_due = 0.0
        threading.Thread(target=self._copy, daemon=True).start()

    def wait_no_later_than(self, deadline: float) -> None:
        self._terminal.wait_no_later_than(deadline)
        self._log.wait_no_later_than(deadline)

    def catch_up(self, deadline: float) -> None:
        """Does not wait for the pipe's end, since a child may keep it open."""
        os.write(self._ask_to_catch_up, b"!")
        self._caught_up.wait(deadline - time.monotonic())

    def finish(self) -> None:
        self._log.flush()
        # A stuck descriptor is not given back: one more line would keep the process from exiting.
        if not self.is_log_only and self._terminal.flush():
            os.dup2(self.original, self._number)

    def _copy(self) -> None:
        poller = select.poll()
        poller.register(self._pipe, select.POLLIN)
        poller.register(self._catch_up_asked, select.POLLIN)
        os.set_blocking(self._pipe, False)
        is_open = True
        while is_open:
            wait = max(0.0, self._line_due - time.monotonic()) * 1000 if self._unfinished_line else None
            ready = dict(poller.poll(wait))
            is_asked = self._catch_up_asked in ready
            if not ready:
                self._log_unfinished_line()
            with suppress(BlockingIOError):
                # One read of this size empties the pipe.
                data = os.read(self._pipe, fcntl.fcntl(self._pipe, fcntl.F_GETPIPE_SZ))
                is_open = bool(data)
                self._log_whole_lines(data)
                if not self.is_log_only:
                    self._terminal.put(data)
            if is_asked or not is_open:
                self._log_unfinished_line()
                self._caught_up.set()
            if is_asked:
                poller.unregister(self._catch_up_asked)

    def _log_whole_lines(self, data: bytes) -> None:
        lines, newline, rest = (self._unfinished_line + data).rpartition(b"\n")
        if newline or not self._unfinished_line:
            self._line_due = time.monotonic() + _LINE_WAIT
        self._unfinished_line = rest
        is_overdue = time.monotonic() >= self._line_due
        self._log.put(lines + newline)
        if is_overdue or len(rest) > _LONGEST_LINE:
            self._log_unfinished_line()

    def _log_unfinished_line(self) -> None:
        self._log.put(self._unfinished_line)
        self._unfinished_line = b""
