"""status.json: how the job stands, replaced every few seconds by the coordinator."""

import json
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from torchpass_launcher.files import replace_file
from torchpass_launcher.protocol.status import FailureCost, NodeStatus, Survivability

VERSION = 1
FILE_NAME = "status.json"

_LARGEST_NUMBER = 1e15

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
    """For the job itself."""
    try:
        return decode_status((state_dir / FILE_NAME).read_bytes())
    except OSError:
        return None


def decode_status(text: bytes) -> Status | None:
    """None if this release cannot read it. The events then tell most of it."""
    try:
        fields = json.loads(
            text.decode(errors="replace"),
            parse_int=lambda digits: int(_number(digits)),
            parse_float=_number,
            parse_constant=_number,
        )
        status = msgspec.convert(fields, Status)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None
    return status if status.version == VERSION else None


def _number(text: str) -> float:
    """Only one with which no date or quotient overflows."""
    if not abs(number := float(text)) <= _LARGEST_NUMBER:
        raise ValueError(text)
    return number if abs(number) >= 1 / _LARGEST_NUMBER else 0.0
