"""The position in the items of a `tp.epochs` loop, and in a range of steps."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torchpass_hpc.comms.replay import CollectiveLog
from torchpass_hpc.refusal import Refusal
from torchpass_hpc.stored import stored_as
from torchpass_hpc.values.rng import RngStates


@stored_as("epoch_position")
@dataclass
class EpochMark:
    index: int
    label: int | float | str | None
    """The item itself, where that is simple enough to compare."""
    counts_up: bool
    """Whether the items so far were rising numbers, which a resumed script may start later."""
    remaining: range | None


@stored_as("epoch")
@dataclass
class Epoch:
    """One iteration of a `tp.epochs` loop, with what its prologue found and did."""

    mark: EpochMark
    rng_states: RngStates
    small_parts: dict[str, Any]
    prologue: CollectiveLog | None = None
    has_loop: bool = False
    variables: dict[str, Any] | None = None
    """Their small values. A snapshot of version 3 lacks them."""


def marked_items(source: Iterable[Any], start: EpochMark | None) -> Iterator[tuple[EpochMark, Any]]:
    """From `start` on. A range goes on by value, wherever the script has made it begin this time."""
    if start and start.remaining is not None:
        source = start.remaining
    mark: EpochMark | None = None
    for offset, item in enumerate(source):
        label = item if isinstance(item, (int, float, str)) else None
        remaining = source[offset:] if isinstance(source, range) else None
        if mark:
            rises = isinstance(label, int) and isinstance(mark.label, int) and label > mark.label
            mark = EpochMark(mark.index + 1, label, mark.counts_up and rises, remaining)
        elif start is None:
            mark = EpochMark(0, label, isinstance(label, int), remaining)
        elif label == start.label and (start.counts_up or remaining is not None or offset == start.index):
            mark = start
        elif offset < start.index:
            continue
        else:
            break
        yield mark, item
    if start and mark is None:
        raise Refusal(
            f"tp.epochs does not come to the job's epoch ({start.label!r}, turn {start.index}) again"
        )
