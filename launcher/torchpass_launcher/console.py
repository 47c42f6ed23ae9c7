"""Writing without waiting: a full pipe or a stalled filesystem must never hold up an agent."""

import os
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal

from torchpass_launcher.wording import printable

Level = Literal["quiet", "info", "warning", "error"]

_STDERR = 2
_BACKLOG = 10_000


class LineWriter:
    """Appends whole lines on a thread of its own. What cannot be written is dropped."""

    def __init__(self, target: Path | int) -> None:
        self._target = target
        self._queue: queue.Queue[bytes | Callable[[], None]] = queue.Queue(_BACKLOG)
        threading.Thread(target=self._drain, daemon=True).start()

    def write(self, line: str) -> None:
        with suppress(queue.Full):
            self._queue.put_nowait(line.encode(errors="replace") + b"\n")

    def end_cut_line(self) -> None:
        """An earlier writer may have died in the middle of one."""

        def end() -> None:
            with suppress(OSError), open(self._target, "rb") as file:
                file.seek(-1, os.SEEK_END)
                if file.read() != b"\n":
                    self._append(b"\n")

        self.then(end)

    def then(self, callback: Callable[[], None]) -> None:
        with suppress(queue.Full):
            self._queue.put_nowait(callback)

    def flush(self, timeout: float = 10.0) -> None:
        written = threading.Event()
        with suppress(queue.Full):
            self._queue.put_nowait(written.set)
            written.wait(timeout)

    def _drain(self) -> None:
        while True:
            entry = self._queue.get()
            entry() if callable(entry) else self._append(entry)

    def _append(self, text: bytes) -> None:
        """Opened for each line, which is what makes NFS show it to other nodes at once."""
        with suppress(OSError), open(self._target, "ab", closefd=isinstance(self._target, Path)) as file:
            file.write(text)


class Console:
    """A node's lines, on standard error and in its log."""

    def __init__(self, log: Path, terminal: int = _STDERR, mute: Callable[[], None] | None = None) -> None:
        self._mute = mute
        self._terminal = LineWriter(terminal)
        self._log = LineWriter(log)

    def say(self, text: str, level: Level = "info") -> None:
        line = announcement(text, level)
        self._log.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} [{os.getpid()}] {line}")
        if level != "quiet":
            self._terminal.write(line)

    def log_only(self) -> None:
        """From now on, for this process and its children."""
        if self._mute:
            self._mute()
            self._mute, self._terminal = None, LineWriter(Path(os.devnull))

    def log(self, text: str) -> None:
        self._log.write(text)

    def pass_on(self, report: str) -> None:
        """Text of several lines from the script's own processes."""
        self._log.write(report)
        self._terminal.write(report)

    def flush(self) -> None:
        self._log.flush()
        self._terminal.flush()


def announcement(text: str, level: Level = "info") -> str:
    """One line, in which outside text such as a drain reason cannot steer a terminal."""
    line = printable(text)
    return f"torchpass: {level}: {line}" if level in ("warning", "error") else f"torchpass: {line}"
