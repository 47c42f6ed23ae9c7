"""events.jsonl: one JSON object a line, written by the coordinator alone."""

import json
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torchpass_launcher.console import Level
from torchpass_launcher.statedir.json_lines import Decoder, RecordFile, lines_of

VERSION = 1
FILE_NAME = "events.jsonl"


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
    return filter(None, map(decoder.decode, lines_of(state_dir / FILE_NAME)))
