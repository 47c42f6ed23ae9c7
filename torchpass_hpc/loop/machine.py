"""The one step machine. `tp.steps`, the script's own loop and transparent mode are adapters on it."""

from abc import ABC, abstractmethod
from collections import deque
from typing import Any, NamedTuple

from torchpass_hpc.loop import data
from torchpass_hpc.loop.gate import Aborted
from torchpass_hpc.loop.rank import Rank
from torchpass_hpc.loop.rank_state import Registered
from torchpass_hpc.state import generators
from torchpass_hpc.state.reader import Reader
from torchpass_hpc.state.writer import Writer
from torchpass_hpc.wire import messages as m

_KEPT_SNAPSHOTS = 3
_FIRST_SEARCHES = 3
_SEARCH_AGAIN_EVERY = 16


class _Snapshot(NamedTuple):
    turn: int
    groups_made: int
    loader_uses: int


class StepMachine(ABC):
    """Takes one step loop from boundary to boundary, on the script's thread.

    At a boundary it saves the rank's state, and pauses if the job is to stop there. After a failure it parks,
    and returns to the boundary that the coordinator names. In a new process it begins at the job's boundary.
    An adapter says where its loop's boundaries lie, and how to bring its data to one.
    """

    def __init__(self, rank: Rank, number: int) -> None:
        self.number = number
        self.index = 0
        """Of the next boundary, or of the one that the loop has just been restored to."""
        self.is_cut_short = False
        self.has_boundaries = False
        self._rank = rank
        self._snapshots: deque[_Snapshot] = deque(maxlen=_KEPT_SNAPSHOTS)

    def advance(self, is_restored: bool = False) -> Any:
        """Returns the next step's item, after any number of recoveries."""
        rank = self._rank
        while True:
            try:
                if self.is_cut_short or (rank.gate.abort and self.has_boundaries):
                    raise Aborted
                return self._begin_step(is_restored)
            except Aborted:
                pass
            except Exception as error:
                if not rank.report_if_fault(error):
                    raise
            self._go_on_from(rank.recover(*self._earliest(), self._restore))
            is_restored = True

    def take_over(self) -> Any:
        """In a new process, in place of the first `advance`."""
        takeover = self._rank.takeover
        assert takeover
        with takeover.guarded():
            mark = self._restore(takeover.snapshot())
        self._go_on_from(mark)
        self._rank.finish_takeover(mark)
        return self.advance(is_restored=True)

    def end_step(self, error: BaseException | None) -> bool:
        """Whether a failure has cut the step short. The next `advance` then recovers."""
        self.is_cut_short = self._rank.end_step(error)
        return self.is_cut_short

    def leave(self) -> None:
        """The loop has ended. A `break` must not keep the other ranks waiting."""
        self._rank.step_digests.end_step()
        self._rank.gate.skip_to((self.number + 1, 0))
        self._rank.gate.announce_loop_end(self.number)

    @abstractmethod
    def _begin_step(self, is_restored: bool) -> Any:
        """Fetches an item, and calls `_pass_boundary` unless the loop has just been restored to it."""

    @abstractmethod
    def _describe(self, mark: m.Mark, writer: Writer, is_stopping: bool) -> Registered | None:
        """Adds the loop's place and the loaders. Returns the registered state, if it has that already."""

    @abstractmethod
    def _load(self, snapshot: Reader) -> m.Mark:
        """Restores the rank's state, and brings the data to the snapshot's boundary."""

    def _obstacle_to_return(self, index: int) -> str:
        """Why this process cannot go back to that boundary, of which it has a snapshot."""
        return ""

    def _leftovers(self) -> set[int]:
        """The ids of what earlier epochs have made that cannot be saved. No replacement runs those."""
        return set()

    def _is_proven(self, mark: m.Mark) -> bool:
        """Whether enough of the script has run for the job to be called protected."""
        return True

    def _pass_boundary(self, step: int, may_stop: bool = True, is_absolute: bool = False) -> None:
        rank = self._rank
        is_first, self.has_boundaries = not self.has_boundaries, True
        rank.step_digests.end_step()
        if is_first:
            rank.state.search.begin_loop(self._leftovers())
        try:
            safe, stop = rank.reach((self.number, self.index), may_stop, is_first)
            mark = m.Mark((self.number, self.index), step, rank.state.trainers.finished)
            rank.progress.begin_step(step, is_absolute)
            if safe and (difference := rank.replicas.difference(mark.finished)):
                rank.stop_for_mismatch(f"before step {step}, {difference}")
            if safe and not self._save(stop, mark, is_first):
                stop = None
        finally:
            rank.state.search.release()
        if stop:
            rank.pause(stop, mark)
        rank.gate.check()

    def _enter_step(self, step: int) -> None:
        """The boundary is behind the loop, and what follows may have run before."""
        if self.has_boundaries:
            self._rank.follow_files()
            self._rank.step_digests.begin_step((self.number, self.index), step)
            self._rank.trackers.begin_step((self.number, self.index))
        self.index += 1

    def _wait_for_peers(self) -> None:
        """After the last step, which a peer may yet fail in."""
        self._rank.wait_for_peers(self.number, can_repeat=self._rank.coverage.has_snapshots)

    def _has_used_loaders_since(self, mark: m.Mark) -> bool:
        """A loader's workers are not started afresh unless it has."""
        uses = [each.loader_uses for each in self._snapshots if each.turn == mark.boundary[1]]
        return uses != [data.side_passes()]

    def _go_on_from(self, mark: m.Mark) -> None:
        self.number, self.index = mark.boundary
        self.is_cut_short, self.has_boundaries = False, True
        self._rank.step_digests.expect_repeats()

    def _save(self, stop: m.StopAt | None, mark: m.Mark, is_first: bool) -> bool:
        """False if the job is stopping for a snapshot that there will not be."""
        rank, search = self._rank, self._rank.state.search
        is_needed = bool(stop and stop.save)
        # Also where no snapshot is due, so that the user hears early of what cannot be saved.
        is_searching = is_first or mark.finished < _FIRST_SEARCHES or mark.finished.bit_count() == 1
        is_searching |= bool(search.obstacle) and mark.finished % _SEARCH_AGAIN_EVERY == 0
        was_refused, is_wanted = rank.coverage.is_refused, rank.wants_snapshot(stop, is_first)
        if is_wanted or is_searching:
            with rank.state.unobtrusively(is_vetted=True):
                search.prepare()
            rank.coverage.refuse("variables", search.obstacle)
            is_wanted = is_wanted or (was_refused and rank.wants_snapshot(stop, is_first))
        if self._is_proven(mark):
            rank.coverage.enter("live")
        if search.obstacle:
            if stop and is_needed:
                rank.link.refuse(stop.attempt, search.obstacle)
            return not is_needed
        if not is_wanted:
            return True
        if writer := rank.begin_snapshot(stop, lambda writer: self._describe(mark, writer, is_needed)):
            rank.finish_snapshot(writer, mark)
            self._note_snapshot(self.index)
        return bool(writer) or not is_needed

    def _restore(self, snapshot: Reader) -> m.Mark:
        rank = self._rank
        rank.step_digests.end_step()
        with rank.restoring_files(snapshot), rank.state.unobtrusively(), rank.state.restoring(snapshot):
            mark = self._load(snapshot)
        self._rank.trackers.restore(snapshot)
        generators.restore(snapshot.load("generators"))
        self._rank.replicas.restore(snapshot, mark.finished)
        self._snapshots.clear()
        self._note_snapshot(mark.boundary[1])
        return mark

    def _note_snapshot(self, index: int) -> None:
        is_full = len(self._snapshots) == _KEPT_SNAPSHOTS
        for position in range(_KEPT_SNAPSHOTS if is_full else 0):
            if (self.number, self._snapshots[position].turn) != self._rank.keeper.retained:
                del self._snapshots[position]
                break
        self._snapshots.append(_Snapshot(index, self._rank.stretches.groups.calls, data.side_passes()))

    def _earliest(self) -> tuple[m.Boundary | None, str]:
        """The earliest boundary that this process can return to, and why none before it."""
        earliest = None
        for each in reversed(self._snapshots):
            if each.groups_made != self._rank.stretches.groups.calls:
                return earliest, "it has made a process group since"
            if obstacle := self._obstacle_to_return(each.turn):
                return earliest, obstacle
            earliest = (self.number, each.turn)
        return earliest, "it has left that step loop, or has no snapshot of it"
