"""`tp.steps` on the step machine. Its boundary lies after the fetch, since a generator cannot go back."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import torch

from torchpass_hpc import data, interrupts
from torchpass_hpc.data.recipes import Parts, Recipe
from torchpass_hpc.data.sources import RangeCursor, without_progress_bar
from torchpass_hpc.loop import sources
from torchpass_hpc.loop.epoch_cursor import Epoch, EpochCursor, EpochSource
from torchpass_hpc.loop.frames import LoopFrames
from torchpass_hpc.loop.history import History, Record
from torchpass_hpc.loop.library_search import LibrarySearch
from torchpass_hpc.loop.machine import StepMachine
from torchpass_hpc.refusal import Refusal
from torchpass_hpc.search import iterators
from torchpass_hpc.snapshot.reader import SnapshotReader
from torchpass_hpc.snapshot.writer import SnapshotWriter
from torchpass_hpc.stored import stored_as
from torchpass_hpc.values import digest
from torchpass_hpc.wire import messages as m
from torchpass_hpc.worker.worker import Worker

END = object()


@stored_as("library_position")
@dataclass
class LoopPosition:
    epochs: list[Epoch]
    mark: m.SnapshotId
    position: object
    item: digest.Digest


class Surroundings(NamedTuple):
    """The `tp.epochs` loops around a step loop, which a survivor takes back with it."""

    search: LibrarySearch
    epochs: list[Epoch]
    cursors: list[EpochCursor]
    leftovers: dict[int, list[Any]]


class _Place(NamedTuple):
    epochs: list[Epoch]
    epoch_sources: list[EpochSource | None]
    recipe: Recipe | None
    """Of the source, if the snapshot holds its parts."""
    parts: int


class StepLoop(StepMachine):
    """Holds the source's cursor and its latest item. To return to an earlier one, it fetches that again."""

    def __init__(
        self, worker: Worker, number: int, history: History, frames: LoopFrames, around: Surroundings
    ) -> None:
        super().__init__(worker, number, history, frames)
        self.step = 0
        """Counts iterations across loops. In a lone range, it is the range's number."""
        self._around = around
        self._epochs = list(around.epochs)
        self._source: Any = ()
        self._recipe: Recipe | None = None
        self._parts: Parts = ()
        self._is_source_saved = False
        self._cursor: data.Cursor | None = None
        self._fetched = -1
        """The index of the latest item."""
        self._item: Any = None
        self._checksums: digest.Digest | None = None
        self._spare_item: Any = None

    def open(self, source: Iterable[Any], frame: FrameType, step: int) -> None:
        self._source, self.step = source, step
        self._recipe, self._parts = sources.take_apart(source, frame)
        is_from_setup = self._worker.search.is_from_setup
        if self._epochs and self._recipe and sources.is_worth_saving(self._parts, is_from_setup):
            self._around.search.parts[:], self._is_source_saved = self._parts, True

    def is_in(self, epochs: list[Epoch]) -> bool:
        return not self._epochs or bool(epochs and epochs[-1] is self._epochs[-1])

    @property
    def _is_one_shot(self) -> bool:
        return isinstance(without_progress_bar(self._source), Iterator)

    def leave(self) -> None:
        if self._cursor:
            self._cursor.close()
        self._item = self._spare_item = None
        self._parts = ()
        self._around.search.parts.clear()
        super().leave()

    def _begin_step(self, is_restored: bool) -> Any:
        data.note_iteration()
        if not is_restored:
            self._fetch()
            if self._item is END:
                self._wait_for_peers()
                return END
            if is_lone_range := isinstance(self._source, range) and not self._epochs:
                self.step = self._item
            self._pass_boundary(self.step, is_absolute=is_lone_range)
        self._enter_step(self.step)
        self._worker.step_digests.note_batch(self._item)
        self.step += 1
        self._worker.compute_timer.begin_step()
        return self._item if isinstance(self._source, range) else (self._fetched, self._item)

    def _fetch(self) -> None:
        if self._cursor is None:
            source = self._source
            self._cursor = RangeCursor(source) if isinstance(source, range) else data.open_cursor(source)
        self._fetched, self._checksums, self._spare_item = self.index, None, None
        self._item = next(self._cursor, END)

    def _describe(self, mark: m.SnapshotId, writer: SnapshotWriter, is_stopping: bool) -> None:
        assert self._cursor
        position, loaders = self._cursor.mark(), data.capture_loaders(self._source)
        self._keep(digest.digest(self._item))
        writer.add("place", LoopPosition(self._epochs, mark, position, self._checksums or {}))
        writer.add("loaders", loaders)

    def _keep(self, checksums: digest.Digest) -> None:
        """The step may change its item in place."""
        self._checksums = checksums
        self._spare_item = _duplicate(self._item) if self._is_one_shot else None

    def _leftovers(self) -> set[int]:
        return {id(each) for found in self._around.leftovers.values() for each in found}

    def _place(self, mark: m.SnapshotId) -> _Place:
        recipe = self._recipe if self._is_source_saved else None
        return _Place(self._epochs, [each.source for each in self._around.cursors], recipe, len(self._parts))

    def _obstacle_to_return(self, record: Record) -> str:
        if not self._has_frames_of(record):
            return super()._obstacle_to_return(record) or self._obstacle_to_epoch(record.place)
        if self._recipe or not self._is_one_shot:
            return ""
        if record.boundary[1] != self._fetched:
            return "it has fetched the next batch from an iterator, which cannot go back"
        is_intact = self._checksums in (digest.digest(self._item), digest.digest(self._spare_item))
        return "" if is_intact else "its step has changed a batch that cannot be copied"

    def _obstacle_to_epoch(self, earlier: _Place) -> str:
        for own, epoch, source in zip(self._epochs, earlier.epochs, earlier.epoch_sources, strict=True):
            if own is not epoch and not (source and source.is_unchanged()):
                return "it is in a later epoch, and the source of tp.epochs cannot be read again"
        return (
            "" if earlier.recipe else "it is in a later epoch, and lacks the earlier one's source of tp.steps"
        )

    def _load(self, snapshot: SnapshotReader) -> m.SnapshotId:
        place: LoopPosition = snapshot.load("place")
        with self._returning_to(place.mark, renews_source=True) as earlier:
            if earlier:
                self._return_to_epoch(earlier.place, snapshot)
            self._load_step(place, snapshot, has_new_source=bool(earlier))
        return place.mark

    def _return_to_epoch(self, earlier: _Place, snapshot: SnapshotReader) -> None:
        around = self._around
        for depth, (epoch, source) in enumerate(zip(earlier.epochs, earlier.epoch_sources, strict=True)):
            if source and epoch is not self._epochs[depth]:
                around.cursors[depth].go_to(source, epoch.mark)
        around.epochs[:] = self._epochs = earlier.epochs
        around.leftovers.clear()
        self._close()
        self._set_source(())
        parts = around.search.parts
        parts.append(None)  # It stays there if the snapshot has no such list.
        self._worker.state.restore_variables(snapshot)
        if len(parts) != earlier.parts or any(each is None for each in parts):
            raise Refusal("the snapshot lacks the source of its step loop")
        self._recipe, self._parts, self._is_source_saved = earlier.recipe, tuple(parts), True
        self._renew_source()

    def _renew_source(self) -> None:
        assert self._recipe
        self._close()
        self._set_source(())
        self._set_source(self._recipe.build(self._parts))

    def _set_source(self, source: Iterable[Any]) -> None:
        """A progress bar stays, since the script may hold it."""
        if without_progress_bar(self._source) is self._source:
            self._source = source
        else:
            self._source.iterable = source
        self._around.search.sources.pop()
        self._around.search.note_source(self._source)

    def _close(self) -> None:
        if self._cursor:
            self._cursor.close()
        self._cursor, self._fetched = None, -1

    def _load_step(self, place: LoopPosition, snapshot: SnapshotReader, has_new_source: bool) -> None:
        state = self._worker.state
        streams = iterators.streams_behind([without_progress_bar(self._source)])
        untouched = {*streams, id(self._around.search.parts)}
        is_here = place.mark.boundary[1] == self._fetched
        if is_here and self._is_one_shot and digest.digest(self._item) != place.item:
            self._item = self._spare_item
        if is_here and digest.digest(self._item) == place.item:
            state.restore(snapshot, untouched, data.source_preserved(self._source))
            if self._has_used_loaders_since(place.mark):
                data.restore_loaders(snapshot.load("loaders"), self._source)
        else:
            # A sample may depend on a variable. A source that is replayed needs those of the epoch's start.
            is_loaded = data.is_self_contained(self._source) and not isinstance(self._source, range)
            if (streams or is_loaded) and not has_new_source:
                state.restore_variables(snapshot, untouched - streams)
            if self._is_one_shot and not (has_new_source or self._worker.replacement):
                self._renew_source()
            cursor = self._find(place)
            state.restore(snapshot, untouched)
            data.restore_loaders(snapshot.load("loaders"), self._source)
            cursor.settle()
        state.restore_hidden(snapshot)
        self._keep(place.item)
        self.step = place.mark.step

    def _find(self, goal: LoopPosition) -> data.Cursor:
        self._close()
        try:
            if isinstance(self._source, range) and isinstance(goal.position, range):
                self._cursor = RangeCursor(goal.position)
            else:
                self._cursor = data.resume_cursor(self._source, goal.position)
            self._item = next(self._cursor)
        except StopIteration:
            raise Refusal("its data ends before the job's place in it") from None
        if path := digest.first_difference(goal.item, digest.digest(self._item)):
            raise Refusal(
                f"batch {goal.mark.boundary[1]} comes out differently the second time (at {path}); "
                "seed whatever shuffles or augments the data"
            )
        self._fetched = goal.mark.boundary[1]
        return self._cursor


@interrupts.passed_on()
def _duplicate(item: Any) -> Any:
    """A deep copy of a tensor would take all the storage that it is a view of."""
    try:
        tensors = (leaf for _, leaf in digest.leaves(item) if isinstance(leaf, torch.Tensor))
        return copy.deepcopy(item, {id(tensor): tensor.clone() for tensor in tensors})
    except Exception:
        return None
