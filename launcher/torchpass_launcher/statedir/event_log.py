"""events.jsonl: one JSON object a line, written by the coordinator alone."""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torchpass_launcher.console import Level, LineWriter
from torchpass_launcher.statedir.json_lines import Decoder, lines_of

VERSION = 1
FILE_NAME = "events.jsonl"


class EventLog:
    def __init__(self, state_dir: Path) -> None:
        self._writer = LineWriter(state_dir / FILE_NAME)
        self._writer.end_cut_line()

    def record(self, event: str, reason: str, level: Level, details: Mapping[str, object]) -> None:
        entry = {"version": VERSION, "time": round(time.time(), 4), "event": event, "reason": reason}
        severity = "debug" if level == "quiet" else level
        self._writer.write(json.dumps(entry | {"severity": severity} | dict(details)))

    def then(self, callback: Callable[[], None]) -> None:
        """On the writer's thread, once all that has been recorded is written."""
        self._writer.then(callback)

    def flush(self) -> None:
        self._writer.flush()


def read_events(state_dir: Path) -> Iterator[dict[str, Any]]:
    """Passes over a line that is still being written, or was cut off."""
    decoder = Decoder(dict[str, Any])
    return filter(None, map(decoder.decode, lines_of(state_dir / FILE_NAME)))
