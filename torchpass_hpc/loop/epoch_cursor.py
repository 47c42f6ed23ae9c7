"""The position in the items of a `tp.epochs` loop, and in a range of steps."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torchpass_hpc.comms.record import Record
from torchpass_hpc.refusal import Refusal
from torchpass_hpc.state.generators import GeneratorStates
from torchpass_hpc.stored import stored_as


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
    """One turn of a `tp.epochs` loop, with what its head found and did."""

    mark: EpochMark
    generators: GeneratorStates
    small_parts: dict[str, Any]
    head: Record | None = None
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


class RangeCursor:
    """A data cursor for a range."""

    def __init__(self, numbers: range) -> None:
        self._numbers = numbers
        self._next = 0

    def __next__(self) -> int:
        try:
            number = self._numbers[self._next]
        except IndexError:
            raise StopIteration from None
        self._next += 1
        return number

    def mark(self) -> object:
        return self._numbers[self._next - 1 :]

    def settle(self) -> None:
        pass

    def close(self) -> None:
        pass
