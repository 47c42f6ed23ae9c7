"""What the training script has written, and the verdict on it, which takes nothing from the launcher."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec


class Step(msgspec.Struct, frozen=True, tag_field="kind", tag="step"):
    step: int
    loss: str
    """As `float.hex` gives it, so that equal text means equal bits."""
    pid: int


class Final(msgspec.Struct, frozen=True, tag_field="kind", tag="final"):
    weights: str
    sample: str


@dataclass
class RankResults:
    steps: list[Step] = field(default_factory=list)
    """In the order of running: a step that was redone is here twice."""
    final: Final | None = None


class Results:
    def __init__(self, directory: Path, world_size: int) -> None:
        self.ranks = [RankResults() for _ in range(world_size)]
        self._directory = directory
        self._offsets = [0] * world_size

    def read_on(self) -> None:
        for number, rank in enumerate(self.ranks):
            for line in self._new_lines(number):
                entry = msgspec.json.decode(line, type=Step | Final)
                if isinstance(entry, Step):
                    rank.steps.append(entry)
                else:
                    rank.final = entry

    @property
    def steps_done(self) -> int:
        """By the rank that is furthest behind."""
        return min(rank.steps[-1].step + 1 if rank.steps else 0 for rank in self.ranks)

    @property
    def pids(self) -> list[int]:
        """The process that ran each rank's latest step."""
        return [rank.steps[-1].pid for rank in self.ranks]

    def _new_lines(self, rank: int) -> list[bytes]:
        """Leaves a line that is still being written for the next time."""
        try:
            with open(self._directory / f"rank{rank}.jsonl", "rb") as file:
                file.seek(self._offsets[rank])
                whole, newline, _ = file.read().rpartition(b"\n")
        except FileNotFoundError:
            return []
        self._offsets[rank] += len(whole + newline)
        return whole.splitlines()


@dataclass(frozen=True)
class Finding:
    holds: bool
    text: str


def compare_losses(ours: Sequence[RankResults], plain: Sequence[RankResults]) -> Finding:
    """A step that was redone must give the same loss each time."""
    compared = 0
    for rank, (our, their) in enumerate(zip(ours, plain, strict=True)):
        expected = {entry.step: entry.loss for entry in their.steps}
        if unmatched := expected.keys() ^ {entry.step for entry in our.steps}:
            return Finding(False, f"rank {rank} ran step {min(unmatched)} in only one of the runs")
        for entry in our.steps:
            if entry.loss != expected[entry.step]:
                values = f"{float.fromhex(entry.loss)}, not {float.fromhex(expected[entry.step])}"
                return Finding(False, f"rank {rank}'s loss differs at step {entry.step}: {values}")
        compared += len(expected)
    return Finding(compared > 0, f"all {compared} losses of {len(ours)} ranks equal torchrun's, bit for bit")


def compare_weights(ours: Sequence[RankResults], plain: Sequence[RankResults]) -> Finding:
    checksum = ""
    for rank, (our, their) in enumerate(zip(ours, plain, strict=True)):
        if not (our.final and their.final):
            return Finding(False, f"rank {rank} left no final weights")
        if (checksum := our.final.weights) != their.final.weights:
            return Finding(False, f"rank {rank}'s final weights differ from torchrun's")
    return Finding(True, f"the final weights equal torchrun's, bit for bit (sha256 {checksum[:12]})")
