"""Judges the runs. Bits and processes are taken from what the ranks wrote, not from the launcher."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torchpass_launcher.demo.results import RankResults
from torchpass_launcher.wording import count


@dataclass(frozen=True)
class Finding:
    holds: bool
    text: str


def check_cost(outcome: str, closing: Mapping[str, Any]) -> Finding:
    """A cold restart repeats the same losses too, so equal bits alone would not show it."""
    redone = closing["steps_redone"]
    if redone is None:
        return Finding(False, f"{outcome}: the training so far was lost")
    cost = f"paused {closing['pause_seconds']:.2f} s, {count(redone, 'step')} redone"
    return Finding(bool(closing["ranks"]) and redone <= 1, f"{outcome} at step {closing['step']}: {cost}")


def check_processes(moved: Collection[int], before: Sequence[int], after: Sequence[int]) -> Iterator[Finding]:
    """The ranks that were replaced, and no others, have a new pid."""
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
