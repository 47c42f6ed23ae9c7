"""`tp.steps` on the step machine. Its boundary lies after the fetch, since a generator cannot go back."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from torchpass_hpc import data, interrupts
from torchpass_hpc.data.sources import RangeCursor, without_progress_bar
from torchpass_hpc.loop.epoch_cursor import Epoch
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


class StepLoop(StepMachine):
    """Holds the source's cursor and its latest item. To return to an earlier one, it fetches that again."""

    def __init__(
        self,
        worker: Worker,
        source: Iterable[Any],
        epochs: list[Epoch],
        number: int,
        step: int,
        leftovers: set[int],
    ) -> None:
        super().__init__(worker, number)
        self.step = step
        """Counts iterations across loops. In a lone range, it is the range's number."""
        self._source = source
        self._is_one_shot = isinstance(without_progress_bar(source), Iterator)
        self._epochs = epochs
        self._from_earlier_epochs = leftovers
        self._cursor: data.Cursor | None = None
        self._fetched = -1
        """The index of the latest item."""
        self._item: Any = None
        self._checksums: digest.Digest | None = None
        self._spare_item: Any = None

    def leave(self) -> None:
        if self._cursor:
            self._cursor.close()
        self._item = self._spare_item = None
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
        return self._from_earlier_epochs

    def _obstacle_to_return(self, index: int) -> str:
        if not self._is_one_shot:
            return ""
        if index != self._fetched:
            return "it has fetched the next batch from an iterator, which cannot go back"
        is_intact = self._checksums in (digest.digest(self._item), digest.digest(self._spare_item))
        return "" if is_intact else "its step has changed a batch that cannot be copied"

    def _load(self, snapshot: SnapshotReader) -> m.SnapshotId:
        state, place = self._worker.state, snapshot.load("place")
        streams = iterators.streams_behind([without_progress_bar(self._source)])
        is_here = place.mark.boundary[1] == self._fetched
        if is_here and self._is_one_shot and digest.digest(self._item) != place.item:
            self._item = self._spare_item
        if is_here and digest.digest(self._item) == place.item:
            state.restore(snapshot, streams, data.source_preserved(self._source))
            if self._has_used_loaders_since(place.mark):
                data.restore_loaders(snapshot.load("loaders"), self._source)
        else:
            # A sample may depend on a variable. A source that is replayed needs those of the epoch's start.
            if streams or (data.is_self_contained(self._source) and not isinstance(self._source, range)):
                state.restore_variables(snapshot)
            cursor = self._find(place)
            state.restore(snapshot, streams)
            data.restore_loaders(snapshot.load("loaders"), self._source)
            cursor.settle()
        state.restore_hidden(snapshot)
        self._keep(place.item)
        self.step = place.mark.step
        mark: m.SnapshotId = place.mark
        return mark

    def _find(self, goal: LoopPosition) -> data.Cursor:
        if self._cursor:
            self._cursor.close()
        self._cursor, self._fetched = None, -1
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
