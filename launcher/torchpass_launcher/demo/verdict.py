"""Judges the runs by what the ranks wrote, not by what the launcher says of itself."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from torchpass_launcher.demo.results import RankResults


@dataclass(frozen=True)
class Finding:
    holds: bool
    text: str


def check_processes(moved: Collection[int], before: Sequence[int], after: Sequence[int]) -> Iterator[Finding]:
    """The ranks that moved, and no others, have a new pid."""
    for rank, (old, new) in enumerate(zip(before, after, strict=True)):
        fate = f"kept its process (pid {old})" if old == new else f"has a new process (pid {old} -> {new})"
        yield Finding((old != new) == (rank in moved), f"rank {rank} {fate}")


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
