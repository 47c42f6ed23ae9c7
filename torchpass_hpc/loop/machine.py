"""The one step machine. `tp.steps`, the script's own loop and transparent mode are adapters on it."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torchpass_hpc import data, interrupts
from torchpass_hpc.loop.frames import LoopFrames, Route
from torchpass_hpc.loop.history import History, Record
from torchpass_hpc.refusal import Refusal
from torchpass_hpc.snapshot.reader import SnapshotReader
from torchpass_hpc.snapshot.writer import SnapshotWriter
from torchpass_hpc.values import rng
from torchpass_hpc.wire import messages as m
from torchpass_hpc.worker.mailbox import Aborted
from torchpass_hpc.worker.state import Registered
from torchpass_hpc.worker.worker import Worker

_FIRST_SEARCHES = 3
_SEARCH_AGAIN_EVERY = 16
_NO_SNAPSHOT = "it does not know that snapshot"


class StepMachine(ABC):
    """Takes one step loop from boundary to boundary, on the script's thread.

    At a boundary it saves the rank's state, and pauses if the job is to stop there. After a failure it parks,
    and returns to the boundary that the coordinator names. In a new process it begins at the job's boundary.
    An adapter says where its loop's boundaries lie, and how to bring its data to one.
    """

    def __init__(self, worker: Worker, number: int, history: History, frames: LoopFrames | None) -> None:
        self.number = number
        self.index = 0
        """Of the next boundary, or of the one that the loop has just been restored to."""
        self.is_cut_short = False
        self.has_boundaries = False
        self._worker = worker
        self._history = history
        self._frames = frames
        self._route = frames.route if frames else None
        self._made_for: Route | None = None
        """The earlier run of the loop whose prologue has run again to make these frames."""

    def advance(self, is_restored: bool = False) -> Any:
        """Returns the next step's item, after any number of recoveries."""
        worker = self._worker
        while True:
            try:
                if self.is_cut_short or (worker.mailbox.abort and self.has_boundaries):
                    raise Aborted
                return self._begin_step(is_restored)
            except Aborted:
                pass
            except Exception as error:
                if not worker.report_if_fault(error):
                    raise
            self._prepare_to_return()
            self._go_on_from(worker.recover(*self._earliest(), self._restore))
            is_restored = True

    def take_over(self) -> Any:
        """In a new process, in place of the first `advance`."""
        replacement = self._worker.replacement
        assert replacement
        with replacement.guarded():
            mark = self._restore(replacement.snapshot())
        self._go_on_from(mark)
        self._worker.finish_takeover(mark)
        return self.advance(is_restored=True)

    def end_step(self, error: BaseException | None) -> bool:
        """Whether a failure has cut the step short. The next `advance` then recovers."""
        self.is_cut_short = self._worker.end_step(error)
        return self.is_cut_short

    def leave(self) -> None:
        """The loop has ended. A `break` must not keep the other ranks waiting."""
        self._frames = None
        self._worker.step_digests.end_step()
        if self._worker.small:
            self._worker.small.let_go()
        self._worker.mailbox.skip_to((self.number + 1, 0))
        self._worker.mailbox.announce_loop_end(self.number)

    @abstractmethod
    def _begin_step(self, is_restored: bool) -> Any:
        """Fetches an item, and calls `_pass_boundary` unless the loop has just been restored to it."""

    @abstractmethod
    def _describe(self, mark: m.SnapshotId, writer: SnapshotWriter, is_stopping: bool) -> Registered | None:
        """Adds the loop's place and the loaders. Returns the registered state, if it has that already."""

    @abstractmethod
    def _load(self, snapshot: SnapshotReader) -> m.SnapshotId:
        """Restores the rank's state, and brings the data to the snapshot's boundary."""

    def _place(self, mark: m.SnapshotId) -> Any:
        """What the adapter needs to come back to that boundary from a later epoch."""
        return None

    def _obstacle_to_return(self, record: Record) -> str:
        """Why this process cannot go back to that snapshot."""
        if self._has_frames_of(record):
            return ""
        assert self._frames and record.route
        return self._frames.obstacle(record.route)

    def _prepare_to_return(self) -> None:  # noqa: B027
        """Before it parks. An adapter may raise, to leave frames from which it cannot go back."""

    def _leftovers(self) -> set[int]:
        """The ids of what earlier epochs have made that cannot be saved. No replacement runs those."""
        return set()

    def _is_proven(self, mark: m.SnapshotId) -> bool:
        """Whether enough of the script has run for the job to be called protected."""
        return True

    @interrupts.passed_on()
    def _pass_boundary(self, step: int, may_stop: bool = True, is_absolute: bool = False) -> None:
        worker, began = self._worker, time.monotonic()
        is_first, self.has_boundaries = not self.has_boundaries, True
        worker.step_digests.end_step()
        if is_first:
            worker.search.begin_loop(self._leftovers())
        try:
            mark, safe, stop = worker.reach((self.number, self.index), step, may_stop, is_first)
            worker.progress.begin_step(step, is_absolute, mark.finished)
            if worker.observer:
                worker.observer.reach(mark, safe)
            if safe and (difference := worker.replicas.difference(mark.finished)):
                worker.stop_for_mismatch(f"before step {step}, {difference}")
            if safe and not self._save(stop, mark, is_first):
                stop = None
        finally:
            worker.search.release()
        worker.snapshotter.leave(mark.boundary, worker.writes.is_quiet)
        if stop:
            worker.pause(stop, mark)
        worker.mailbox.check()
        worker.progress.seconds_at_boundaries += 0.0 if stop else time.monotonic() - began

    def _enter_step(self, step: int) -> None:
        """The boundary is behind the loop, and what follows may have run before."""
        if self.has_boundaries:
            began = time.monotonic()
            self._worker.follow_files()
            self._worker.progress.note_finished(self._worker.optimizers.finished)
            self._worker.step_digests.begin_step((self.number, self.index), step)
            self._worker.trackers.begin_step((self.number, self.index))
            self._worker.progress.seconds_at_boundaries += time.monotonic() - began
            if self._worker.observer:
                self._worker.observer.enter_step()
        self.index += 1

    def _wait_for_peers(self) -> None:
        """After the last step, which a peer may yet fail in."""
        self._worker.wait_for_peers(self.number, can_repeat=self._worker.protection.has_snapshots)

    def _has_used_loaders_since(self, mark: m.SnapshotId) -> bool:
        """A loader's workers are not started afresh unless it has."""
        record = self._history.at(mark.boundary)
        return not record or record.loader_uses != data.side_passes()

    def _has_frames_of(self, record: Record) -> bool:
        return record.route is self._route or record.route is self._made_for

    @contextmanager
    def _returning_to(self, mark: m.SnapshotId, renews_source: bool = False) -> Iterator[Record | None]:
        """Around the body of `_load`. In a survivor, gives the record of a snapshot from an earlier run."""
        worker, record = self._worker, self._history.at(mark.boundary)
        if not record:
            if not (worker.replacement or (self.has_boundaries and mark.boundary[0] == self.number)):
                raise Refusal(_NO_SNAPSHOT)
            yield None
            return
        if obstacle := self._obstacle_to_return(record):
            raise Refusal(obstacle)
        stands_in = not self._has_frames_of(record)
        if stands_in and (kinds := [type(each).__name__ for each in worker.search.unsaved_since_setup()]):
            raise Refusal(f"it is in a later epoch, and has made a {kinds[0]} that cannot be taken back")
        is_earlier = record.route is not self._route
        with data.returning_to(record.baselines, renews_source or (is_earlier and not stands_in)):
            yield record if is_earlier else None
        if stands_in:
            assert self._frames and record.route
            self._frames.check(record.route)
        if is_earlier:
            worker.search.begin_loop(set())

    def _go_on_from(self, mark: m.SnapshotId) -> None:
        self.index, self.is_cut_short = mark.boundary[1], False

    def _save(self, stop: m.StopAt | None, mark: m.SnapshotId, is_first: bool) -> bool:
        """False if the job is stopping for a snapshot that there will not be."""
        worker, search = self._worker, self._worker.search
        is_needed = bool(stop and stop.save)
        # Also where no snapshot is due, so that the user hears early of what cannot be saved.
        is_searching = is_first or mark.finished < _FIRST_SEARCHES or mark.finished.bit_count() == 1
        is_searching |= worker.protection.is_starting and self._is_proven(mark)
        is_searching |= bool(search.obstacle) and mark.finished % _SEARCH_AGAIN_EVERY == 0
        if (obstacle := data.obstacle_in_workers()) or worker.protection.is_refused:
            worker.protection.refuse("data", obstacle)
        was_refused, is_wanted = worker.protection.is_refused, worker.wants_snapshot(stop)
        began = time.monotonic()
        if is_wanted or is_searching:
            with worker.state.without_side_effects(is_audited=True):
                search.prepare()
            worker.protection.refuse("variables", search.obstacle)
            is_wanted = is_wanted or (was_refused and worker.wants_snapshot(stop))
        if is_first and not is_wanted:
            worker.snapshotter.note_search(time.monotonic() - began)
        if self._is_proven(mark):
            worker.protection.enter("live")
        worker.protection.note_loop()
        is_small = not (is_wanted or stop) and worker.wants_small_snapshot()
        if worker.small and is_small and self._save_small(mark, is_prepared=is_searching):
            worker.small.note_cost(time.monotonic() - began)
        if search.obstacle:
            if stop and is_needed:
                worker.connection.refuse(stop.attempt, search.obstacle)
            return not is_needed
        if not is_wanted:
            return True
        if writer := worker.begin_snapshot(stop, lambda writer: self._describe(mark, writer, is_needed)):
            worker.finish_snapshot(writer, mark)
            self._note_snapshot(mark)
        return bool(writer) or not is_needed

    def _save_small(self, mark: m.SnapshotId, is_prepared: bool) -> bool:
        """What rules one out does not end the job's protection, since no full snapshot is due."""
        worker = self._worker
        if not is_prepared:
            with worker.state.without_side_effects(is_audited=True):
                worker.search.prepare()
        if worker.small and worker.search.obstacle:
            worker.small.give_up(worker.search.obstacle)
            return False
        if is_taken := worker.take_small_snapshot(mark, lambda writer: self._describe(mark, writer, False)):
            self._note_snapshot(mark, is_small=True)
        return is_taken

    def _restore(self, snapshot: SnapshotReader) -> m.SnapshotId:
        worker, state = self._worker, self._worker.state
        worker.step_digests.end_step()
        with worker.restoring_files(snapshot), state.without_side_effects(), state.restoring(snapshot):
            mark = self._load(snapshot)
        self._worker.trackers.restore(snapshot)
        rng.restore(snapshot.load("generators"))
        self._worker.replicas.restore(snapshot, mark.finished)
        worker.step_digests.restore(snapshot)
        self._history.records.clear()
        self.number, self.has_boundaries = mark.boundary[0], True
        self._note_snapshot(mark)
        if worker.small:
            worker.small.note_restored(snapshot)
        if worker.observer:
            worker.observer.note_restored(mark)
        return mark

    def _note_snapshot(self, mark: m.SnapshotId, is_small: bool = False) -> None:
        self._history.note(mark.boundary, is_small, self._route, self._place(mark))

    def _earliest(self) -> tuple[m.Boundary | None, str]:
        """The earliest boundary that this process can return to, and why none before it."""
        earliest = None
        for each in reversed(self._history.records):
            if each.is_small and self._obstacle_to_return(each):
                continue  # It must not hide the full one before it. If the job picks it, `_load` refuses.
            if obstacle := self._history.obstacle(each) or self._obstacle_to_return(each):
                return earliest, obstacle
            earliest = each.boundary
        return earliest, _NO_SNAPSHOT
