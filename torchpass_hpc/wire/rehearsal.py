"""What `torchpass verify` and the workers of one of its runs tell each other, through a shared folder.

plan.json         what the workers are to do
originals/        the user's files as they were. See guard/native/originals.c
reports/RANK.N    what the rank's Nth process has reported, one JSON object on each line
marks/NAME        an empty file for each thing that has happened
"""

import os
from pathlib import Path
from typing import Literal

import msgspec

VARIABLE = "TORCHPASS_REHEARSAL"

Fault = Literal["none", "delay", "move", "kill", "lose_node", "stop"]
Mark = Literal["held", "go", "struck", "end"]
"""Rank 0 waits at the fault's step; the ranks may go on from there; the fault has happened; they may exit."""

LOSS, BATCH, MODEL_INPUT = "the loss", "the batch", "the model's input"
RANDOM_STATE = "'s random state"


class Plan(msgspec.Struct, frozen=True):
    steps: int
    fault: Fault = "none"
    fault_step: int = 0
    """It comes once this many steps are finished."""
    nodes: int = 1
    """How many train. A kill and a lost node hit the last of them."""


class Report(msgspec.Struct, frozen=True, omit_defaults=True):
    """A rank's state at a boundary, as a checksum or a short text for each name."""

    kind: Literal["reached", "restored", "final", "no_loop"]
    step: int
    """How many of the optimizer's steps are finished."""
    boundary: tuple[int, int] = (0, 0)
    training: dict[str, str] = {}
    """What the last step was given, its loss, and then the models' and optimizers' tensors."""
    variables: dict[str, str] = {}
    temporaries: dict[str, str] = {}
    """Variables that the script will not read again. They decide nothing, but may explain a difference."""
    read_at: str = ""
    """Where the last step has read from a connection."""
    refusal: str = ""
    step_seconds: float = 0.0
    protection_seconds: float = 0.0


class Folder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.plan = self.path / "plan.json"
        self.originals = self.path / "originals"
        self.reports = self.path / "reports"
        self._marks = self.path / "marks"

    def create(self, plan: Plan) -> None:
        for each in (self.path, self.originals, self.reports, self._marks):
            each.mkdir(0o700)
        self.plan.write_bytes(msgspec.json.encode(plan))

    def mark(self, name: Mark) -> None:
        (self._marks / name).touch()

    def has(self, name: Mark) -> bool:
        return name in os.listdir(self._marks)  # NFS would remember that a name was missing.
