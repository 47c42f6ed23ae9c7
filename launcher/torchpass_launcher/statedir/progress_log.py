"""progress.jsonl: now and then the step that the job has begun, and always the one before an event."""

import json
import time
from pathlib import Path

from torchpass_hpc.wire.messages import Progress
from torchpass_launcher.statedir.json_lines import RecordFile

VERSION = 1
FILE_NAME = "progress.jsonl"

_LONGEST_GAP = 30.0
_GAP_FOR_EACH_SECOND = 0.01
"""A job of seconds gets a chart, and one of weeks a small file."""


class ProgressLog(RecordFile):
    """Writes a step now and then, and always the one before an event."""

    def __init__(self, state_dir: Path) -> None:
        super().__init__(state_dir / FILE_NAME)
        self._began = time.time()
        self._latest: Progress | None = None
        self._is_written = True
        self._due_at = 0.0

    def add(self, progress: Progress) -> None:
        has_gone_back = self._latest is not None and progress.step <= self._latest.step
        if has_gone_back:
            self._write_latest()
        self._latest, self._is_written = progress, False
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
            self.write(json.dumps({"version": VERSION} | entry))
