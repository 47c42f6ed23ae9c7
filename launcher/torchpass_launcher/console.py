"""Log lines, and writing without waiting: a full pipe or a stalled filesystem must never hold up an agent."""

import logging
import math
import os
import select
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from torchpass_launcher.background import is_ready
from torchpass_launcher.wording import printable

Level = Literal["quiet", "info", "warning", "error"]

PATIENCE = 5.0  # seconds for which a destination may take nothing before it is skipped

_LEVELS = {"quiet": logging.DEBUG, "info": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}
_STDERR = 2
_FILE_PIECE = 2**18
_FLUSH_TIMEOUT = 10.0


def announcement(text: str, level: Level = "info") -> str:
    """One line, in which outside text such as a drain reason cannot steer a terminal."""
    line = printable(text)
    return f"torchpass: {level}: {line}" if level in ("warning", "error") else f"torchpass: {line}"


def complain(text: str, level: Level = "error") -> None:
    """For a process that has no `Console`."""
    print(announcement(text, level), file=sys.stderr)


class BackgroundWriter:
    """Writes to a descriptor, or appends to a file, on a thread of its own. Either may be stuck or broken.

    With a `stream_name`, it says in the output how much of that it has had to skip.
    """

    _backlog = 2**20

    def __init__(self, target: int | Path, stream_name: str = "") -> None:
        self._target = target
        self._stream_name = stream_name
        self._changed = threading.Condition()
        self._queue: deque[bytearray | int | Callable[[], None]] = deque()
        """A number stands for that many bytes skipped."""
        self._queued_bytes = 0
        self._writing_since: float | None = None
        self._deadline = math.inf
        self._unreported = 0
        threading.Thread(target=self._drain, daemon=True).start()

    def put(self, data: bytes) -> None:
        """Waits while the backlog is full and still moves."""
        if not data:
            return
        with self._changed:
            while self._queued_bytes >= self._backlog and (seconds := self._patience_left()) > 0:
                self._changed.wait(seconds)
            self._enqueue(data)

    def then(self, callback: Callable[[], None]) -> None:
        """Calls it on the writer's thread, after all that has been given so far."""
        with self._changed:
            self._queue.append(callback)
            self._changed.notify_all()

    def wait_no_later_than(self, deadline: float) -> None:
        with self._changed:
            self._deadline = deadline
            self._changed.notify_all()

    def flush(self) -> bool:
        """False if it is stuck, or the deadline has passed."""
        with self._changed:
            while self._queue or self._writing_since is not None:
                if (seconds := self._patience_left()) <= 0:
                    return False
                self._changed.wait(seconds)
            return True

    def _enqueue(self, data: bytes) -> None:
        with self._changed:
            last = self._queue[-1] if self._queue else None
            if self._queued_bytes < self._backlog:
                self._queued_bytes += len(data)
                if isinstance(last, bytearray):
                    last.extend(data)
                else:
                    self._queue.append(bytearray(data))
            elif isinstance(last, int):
                self._queue[-1] = last + len(data)
            else:
                self._queue.append(len(data))
            self._changed.notify_all()

    def _patience_left(self) -> float:
        now = time.monotonic()
        return min((self._writing_since or now) + PATIENCE, self._deadline) - now

    def _drain(self) -> None:
        while True:
            with self._changed:
                self._writing_since = None
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._queue)
                entry = self._queue.popleft()
                if isinstance(entry, int):
                    self._unreported += entry
                    entry = bytearray()
                self._queued_bytes -= 0 if callable(entry) else len(entry)
                self._writing_since = time.monotonic()
                self._changed.notify_all()
            if callable(entry):
                entry()
                continue
            try:
                self._report_gap()
                self._write(entry)
            except OSError:
                self._unreported += len(entry)

    def _report_gap(self) -> None:
        if self._unreported and self._stream_name:
            text = f"skipped {self._unreported} bytes of {self._stream_name} that could not be written here"
            self._write(bytearray(f"\n{announcement(text, 'warning')}\n".encode()))
            self._unreported = 0

    def _write(self, data: bytearray) -> None:
        """Takes what it has written out of `data`."""
        while data:
            if isinstance(self._target, int):
                # Small pieces show a slow reader's progress, and a pipe keeps each in one piece.
                written = _write_waiting(self._target, _first_lines(data, select.PIPE_BUF))
            else:
                # Opened for each piece, which is what makes NFS show it to other nodes at once.
                with open(self._target, "ab", buffering=0) as file:
                    written = file.write(_first_lines(data, _FILE_PIECE))
            del data[:written]
            self._writing_since = time.monotonic()


class LineWriter(BackgroundWriter):
    """Appends whole lines, and never makes its caller wait. What cannot be written is dropped."""

    _backlog = 2**23

    def write(self, line: str) -> None:
        self._enqueue(line.encode(errors="replace") + b"\n")

    def flush(self) -> bool:
        written = threading.Event()
        self.then(written.set)
        return written.wait(_FLUSH_TIMEOUT)


class LineHandler(logging.Handler):
    """Hands records to a `LineWriter`. It has no `flush`, for which Python's exit would wait."""

    def __init__(self, target: Path | int, level: int, layout: str) -> None:
        super().__init__(level)
        self.setFormatter(logging.Formatter(layout, "%Y-%m-%d %H:%M:%S"))
        self.writer = LineWriter(target)

    def emit(self, record: logging.LogRecord) -> None:
        self.writer.write(record.getMessage() if hasattr(record, "is_verbatim") else self.format(record))


class Console:
    """A node's log lines, on standard error and in its log file. Any thread may call it.

    Its logger stands outside logging's hierarchy, so that it and the root logger cannot affect each other.
    """

    def __init__(self, log: Path, terminal: int = _STDERR, mute: Callable[[], None] | None = None) -> None:
        self._mute = mute
        self._file = LineHandler(log, logging.DEBUG, "%(asctime)s [%(process)d] %(message)s")
        self._terminal = LineHandler(terminal, logging.INFO, "%(message)s")
        self._logger = logging.Logger("torchpass")
        self._logger.addHandler(self._file)
        self._logger.addHandler(self._terminal)

    def say(self, text: str, level: Level = "info") -> None:
        self._logger.log(_LEVELS[level], announcement(text, level))

    def pass_on(self, text: str, level: Level = "info") -> None:
        """Text of several lines from the script's own processes, with nothing put before it."""
        self._logger.log(_LEVELS[level], text, extra={"is_verbatim": True})

    def log_only(self) -> None:
        """From now on, for this process and its children."""
        if self._mute:
            self._mute()
            self._logger.removeHandler(self._terminal)

    def flush(self) -> None:
        for handler in (self._file, self._terminal):
            if handler in self._logger.handlers:
                handler.writer.flush()


def _first_lines(data: bytearray, limit: int) -> bytearray:
    return data[: data.rfind(b"\n", 0, limit) + 1 or limit]


def _write_waiting(descriptor: int, data: bytearray) -> int:
    try:
        return os.write(descriptor, data)
    except BlockingIOError:  # Any process that shares the descriptor can make it non-blocking.
        is_ready(descriptor, None, select.POLLOUT)
        return 0
