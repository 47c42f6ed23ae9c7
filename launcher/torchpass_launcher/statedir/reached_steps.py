"""How far each launch has come, so that a later start does not go back behind it, or round in circles."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from torchpass_launcher.files import replace_file
from torchpass_launcher.wording import encodable

VERSION = 1
_FOLDER = "reached"

Circumstance = Literal["resumed", "left its loop", "lost its nodes"]


class Reached(msgspec.Struct, frozen=True, kw_only=True):
    """`reached/<launch>.<requeues>.json`: in the job's state directory and in the one given to --resume."""

    version: int = VERSION
    job_id: str
    launch: str
    requeues: int
    first: int | None
    """The step at which this run began. None if it counts from 0 wherever the script goes on."""
    last: int
    circumstances: frozenset[Circumstance] = frozenset()
    state_dir: str
    follows: tuple[str, ...]
    """The launches whose snapshots it has gone on from, or has made out of date."""
    directory: str
    """The working directory."""

    def has_gone_behind(self, step: int) -> bool:
        """Then the job's files no longer lead up to that step."""
        return "resumed" in self.circumstances and self.first is not None and self.first < step


def write(state_dir: Path, reached: Reached) -> None:
    (state_dir / _FOLDER).mkdir(mode=0o700, exist_ok=True)
    replace_file(path_of(state_dir, reached), msgspec.json.encode(reached))


def path_of(state_dir: Path, reached: Reached) -> Path:
    return state_dir / _FOLDER / f"{reached.launch}.{reached.requeues}.json"


def runs_of(state_dir: Path, launch: str) -> list[Reached]:
    """The latest first."""
    return sorted(_read(state_dir, f"{launch}.*.json"), key=lambda each: -each.requeues)


def beyond(state_dir: Path, launch: str, step: int) -> list[Reached]:
    """Jobs that have left that launch's snapshot behind, in that state directory or this working one."""
    return [
        each
        for each in _read(state_dir, "*.json")
        if launch in each.follows
        and (each.last > step or each.has_gone_behind(step))
        and (each.directory == encodable(os.getcwd()) or (state_dir / "launches" / each.launch).exists())
    ]


def _read(state_dir: Path, pattern: str) -> Iterator[Reached]:
    for path in (state_dir / _FOLDER).glob(pattern):
        with suppress(OSError, msgspec.DecodeError):
            yield msgspec.json.decode(path.read_bytes(), type=Reached)
