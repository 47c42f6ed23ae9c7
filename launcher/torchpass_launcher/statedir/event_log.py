"""The job's record: events.jsonl and progress.jsonl. Each line is a JSON object, from the coordinator."""

import json
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from torchpass_hpc.wire.messages import Progress
from torchpass_launcher.console import Level, LineWriter

Decoded = TypeVar("Decoded")

_LINE_START = b'{"version":'

VERSION = 1
FILE_NAME = "events.jsonl"

PROGRESS_VERSION = 1
PROGRESS_FILE_NAME = "progress.jsonl"

_LONGEST_GAP = 30.0
_GAP_FOR_EACH_SECOND = 0.01
"""A job of seconds gets a chart, and one of weeks a small file."""


def last_entry(line: bytes) -> bytes:
    """Of a line that was cut off and then appended to, only what was appended."""
    start = line.rfind(_LINE_START)
    return line[start:] if start > 0 else line


class Decoder(Generic[Decoded]):
    def __init__(self, kind: type[Decoded]) -> None:
        self._kind = kind
        self._fast = msgspec.json.Decoder(kind)

    def decode(self, text: bytes) -> Decoded | None:
        """None if it is damaged."""
        try:
            return self._fast.decode(text)
        except (ValueError, msgspec.DecodeError, RecursionError):
            pass
        try:  # A path that is not UTF-8 is stored as lone surrogates, which msgspec refuses.
            return msgspec.convert(json.loads(text.decode(errors="replace")), self._kind)
        except (ValueError, msgspec.DecodeError, RecursionError):
            return None


class RecordFile(LineWriter):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.then(self._end_cut_line)

    def _end_cut_line(self) -> None:
        """An earlier writer may have died in the middle of one."""
        with suppress(OSError), open(self._target, "rb") as file:
            file.seek(-1, os.SEEK_END)
            if file.read() != b"\n":
                self._write(bytearray(b"\n"))


class EventLog(RecordFile):
    def __init__(self, state_dir: Path) -> None:
        super().__init__(state_dir / FILE_NAME)

    def record(self, event: str, reason: str, level: Level, details: Mapping[str, object]) -> None:
        entry = {"version": VERSION, "time": round(time.time(), 4), "event": event, "reason": reason}
        severity = "debug" if level == "quiet" else level
        self.write(json.dumps(entry | {"severity": severity} | dict(details)))


def read_events(state_dir: Path) -> Iterator[dict[str, Any]]:
    """Passes over a line that is still being written, or was cut off."""
    decoder = Decoder(dict[str, Any])
    with suppress(FileNotFoundError), open(state_dir / FILE_NAME, "rb") as file:
        yield from filter(None, map(decoder.decode, map(last_entry, file)))


class ProgressLog(RecordFile):
    """Writes a step now and then, and always the one before an event."""

    def __init__(self, state_dir: Path) -> None:
        super().__init__(state_dir / PROGRESS_FILE_NAME)
        self._began = time.time()
        self._latest: Progress | None = None
        self._is_written = True
        self._due_at = 0.0
        self._cost = self._written_cost = 0.0

    def add(self, progress: Progress, cost: float) -> None:
        """`cost` is that of protection so far. A line has what has been added since the line before."""
        has_gone_back = self._latest is not None and progress.step <= self._latest.step
        if has_gone_back:
            self._write_latest()
        self._latest, self._is_written, self._cost = progress, False, round(cost, 6)
        if has_gone_back or progress.time >= self._due_at:
            self._write_latest()
            gap = min(_LONGEST_GAP, (progress.time - self._began) * _GAP_FOR_EACH_SECOND)
            self._due_at = progress.time + gap

    def mark_event(self) -> None:
        """The steps on both sides of it are written."""
        self._write_latest()
        self._due_at = time.time()

    def _write_latest(self) -> None:
        if (latest := self._latest) and not self._is_written:
            self._is_written = True
            entry = {"time": round(latest.time, 4), "step": latest.step, "is_absolute": latest.is_absolute}
            added, self._written_cost = round(self._cost - self._written_cost, 6), self._cost
            entry |= {"protection_seconds": added, "uses_gpu": latest.uses_gpu}
            self.write(json.dumps({"version": PROGRESS_VERSION} | entry))
