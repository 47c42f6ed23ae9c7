"""A place that output is copied to, and that may be slow, stuck or broken."""

import math
import os
import select
import threading
import time
from collections import deque
from pathlib import Path

from torchpass_launcher.console import announcement

PATIENCE = 5.0  # seconds for which a destination may take nothing before it is skipped

_BACKLOG = 2**20
_FILE_PIECE = 2**18


class Destination:
    """Writes to a descriptor, or appends to a file, on a thread of its own."""

    def __init__(self, target: int | Path, stream_name: str) -> None:
        self._target = target
        self._stream_name = stream_name
        self._changed = threading.Condition()
        self._queue: deque[bytearray | int] = deque()  # A number stands for that many bytes skipped.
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
            while self._queued_bytes >= _BACKLOG and (seconds := self._patience_left()) > 0:
                self._changed.wait(seconds)
            last = self._queue[-1] if self._queue else None
            if self._queued_bytes < _BACKLOG:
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
                self._queued_bytes -= len(entry)
                self._writing_since = time.monotonic()
                self._changed.notify_all()
            try:
                self._report_gap()
                self._write(entry)
            except OSError:
                self._unreported += len(entry)

    def _report_gap(self) -> None:
        if self._unreported:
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


def _first_lines(data: bytearray, limit: int) -> bytearray:
    return data[: data.rfind(b"\n", 0, limit) + 1 or limit]


def _write_waiting(descriptor: int, data: bytearray) -> int:
    try:
        return os.write(descriptor, data)
    except BlockingIOError:  # Any process that shares the descriptor can make it non-blocking.
        poller = select.poll()
        poller.register(descriptor, select.POLLOUT)
        poller.poll()
        return 0
