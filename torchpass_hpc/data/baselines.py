"""Lets a survivor resume a source of an earlier epoch, which the search has rebuilt from the present one's.

A mark holds only the attributes that had changed since their object was first seen. A rebuilt object must
therefore be compared with what the earlier one was at first, not with what it was itself.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torchpass_hpc.data import creation_sites
from torchpass_hpc.data.attributes import AttributeState, Baselines
from torchpass_hpc.data.cursor import PositionError, Unknown, attempt, known
from torchpass_hpc.data.loader_info import state_of
from torchpass_hpc.data.stream_cursor import StreamCursor


@dataclass(frozen=True)
class SourceBaselines:
    """As of one snapshot. They stay in the process, and keep none of the script's objects alive."""

    loaders: dict[bytes, Baselines]
    streams: list[tuple[type, int, Baselines]]
    """With the type and the id of each open source that is no loader."""

    def has_iterator(self) -> bool:
        return any(issubclass(kind, Iterator) for kind, _, _ in self.streams)


_streams: "weakref.WeakSet[StreamCursor]" = weakref.WeakSet()
_returning: tuple[SourceBaselines | Unknown, bool] | None = None


def note_stream(cursor: StreamCursor) -> None:
    _streams.add(cursor)


def capture_baselines() -> SourceBaselines | Unknown:
    return attempt(_capture)


@contextmanager
def returning_to(saved: SourceBaselines | Unknown, has_new_iterators: bool) -> Iterator[None]:
    """Around a survivor's restore. `has_new_iterators` means that its one-shot sources are that epoch's."""
    global _returning
    creation_sites.found.clear()
    _returning = saved, has_new_iterators
    try:
        yield
    finally:
        _returning = None


def rebase_loaders() -> None:
    """Call once the search has filled the loaders."""
    for key, loader in list(creation_sites.found.items()) if _returning else ():
        assert _returning
        state_of(loader).rebase(known(_returning[0]).loaders.get(key, {}))


def rebase_stream(source: Any) -> None:
    if not _returning:
        return
    saved, has_new_iterators = _returning
    if isinstance(source, Iterator) and not has_new_iterators:
        raise PositionError("its source is an iterator, which cannot go back")
    alike = [each for each in known(saved).streams if each[0] is type(source) and each[2]]
    alike = [each for each in alike if each[1] == id(source)] or alike
    if len(alike) > 1:
        raise PositionError(f"it has made a new {type(source).__name__} since, and was reading several")
    for _, _, baselines in alike:
        AttributeState({"source": source}).rebase(baselines)


def _capture() -> SourceBaselines:
    # The snapshot that this process has come from knows a loader by another key than its own.
    keyed = [
        *creation_sites.found.items(),
        *((creation_sites.key_of(one), one) for one in creation_sites.loaders()),
    ]
    sources = (source for cursor in list(_streams) if (source := cursor.open_source) is not None)
    return SourceBaselines(
        {key: state_of(loader).baselines() for key, loader in keyed if key},
        [(type(each), id(each), AttributeState({"source": each}).baselines()) for each in sources],
    )
