"""The position in the items of a `tp.epochs` loop, and in a range of steps."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from operator import is_
from types import FrameType
from typing import Any, NamedTuple

from torchpass_hpc.comms.replay import CollectiveLog
from torchpass_hpc.data.recipes import Parts, Recipe
from torchpass_hpc.loop import sources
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


class EpochSource(NamedTuple):
    """How to read the items of one `tp.epochs` loop again."""

    recipe: Recipe
    parts: Parts
    items: list[tuple[Any, ...]]
    """What each part held at first."""

    def is_unchanged(self) -> bool:
        pairs = zip(self.parts, self.items, strict=True)
        return all(len(part) == len(items) and all(map(is_, part, items)) for part, items in pairs)


class EpochCursor:
    """The items of one running `tp.epochs` loop. A survivor sends it back to an earlier one."""

    def __init__(
        self,
        source: Iterable[Any],
        start: EpochMark | None,
        frame: FrameType | None,
        is_from_setup: Callable[[object], bool],
    ) -> None:
        recipe, parts = sources.take_apart(source, frame)
        is_plain = all(
            type(each) in (list, tuple) and sources.is_constant(tuple(each), is_from_setup) for each in parts
        )
        self.source = EpochSource(recipe, parts, list(map(tuple, parts))) if recipe and is_plain else None
        self._items = marked_items(source, start)

    def __iter__(self) -> "EpochCursor":
        return self

    def __next__(self) -> tuple[EpochMark, Any]:
        return next(self._items)

    def go_to(self, source: EpochSource, mark: EpochMark) -> None:
        """Its next item is the one after the mark."""
        self.source, self._items = source, marked_items(source.recipe.build(source.parts), mark)
        next(self._items)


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
