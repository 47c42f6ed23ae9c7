"""status.json: how the job stands, replaced every few seconds by the coordinator."""

import json
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from torchpass_launcher.files import replace_file
from torchpass_launcher.protocol.status import FailureCost, NodeStatus, Survivability
from torchpass_launcher.statedir.event_log import Decoder

VERSION = 1
FILE_NAME = "status.json"

StatusPhase = Literal["starting", "training", "moving", "recovering"]


class Status(Struct, frozen=True, kw_only=True):
    version: int = VERSION
    job: str
    coordinator: str
    coordinating_since: float
    time: float
    stale_after: float
    """Seconds without a newer one, after which no coordinator can be at work."""
    phase: StatusPhase
    step: int | None
    step_began: float | None
    steps_per_second: float | None
    nodes: tuple[NodeStatus, ...]
    survives: Survivability | None
    failure_cost: FailureCost | None = None
    protection_share: float | None = None
    """Of the time since this coordinator first heard of a step."""


def write_status(state_dir: Path, status: Status) -> None:
    replace_file(state_dir / FILE_NAME, json.dumps(msgspec.to_builtins(status)).encode())


def read_status(state_dir: Path) -> Status | None:
    """None if there is none that this release can read. The events then tell most of it."""
    try:
        status = Decoder(Status).decode((state_dir / FILE_NAME).read_bytes())
    except OSError:
        return None
    return status if status and status.version == VERSION else None
