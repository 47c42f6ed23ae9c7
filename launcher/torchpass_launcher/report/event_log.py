"""events.jsonl: one JSON object a line, written by the coordinator alone."""

import json
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torchpass_launcher.report.output import LineWriter

VERSION = 1
FILE_NAME = "events.jsonl"


class EventLog:
    def __init__(self, state_dir: Path) -> None:
        self._writer = LineWriter(state_dir / FILE_NAME)

    def record(self, event: str, reason: str, details: Mapping[str, object]) -> None:
        entry = {"version": VERSION, "time": round(time.time(), 4), "event": event, "reason": reason}
        self._writer.write(json.dumps(entry | dict(details)))

    def flush(self) -> None:
        self._writer.flush()


def read_events(state_dir: Path) -> Iterator[dict[str, Any]]:
    """Passes over a line that is still being written, or was cut off."""
    try:
        with open(state_dir / FILE_NAME, "rb") as file:
            for line in file:
                try:
                    yield json.loads(line)
                except ValueError:
                    continue
    except FileNotFoundError:
        return
