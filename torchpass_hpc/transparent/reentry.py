"""Brings a survivor back into a step loop that it has left, or whose frames cannot be taken back.

The failure's exception runs up to the outermost epoch loop. From there the survivor follows the resume points
of its latest full snapshot, as a replacement does, and parks once it is in that step loop again. The rollback
then undoes what this has done to variables and files. It overwrites weights too, so it can donate none.
"""

from typing import NamedTuple

from torchpass_hpc.loop.frames import Route
from torchpass_hpc.loop.history import History
from torchpass_hpc.transparent.resume_points import ResumePoints, ScriptPosition
from torchpass_hpc.worker.worker import Worker


class Place(NamedTuple):
    """What the history keeps of a snapshot in transparent mode."""

    position: ScriptPosition
    first_points: list[int]
    """Of each running loop."""


class Reentry:
    """Call `plan` where the failure shows, `begin` at the outermost loop, and `finish` at the step loop."""

    def __init__(self, worker: Worker, history: History, resume_points: ResumePoints) -> None:
        self.is_unwinding = False
        self._worker, self._history, self._resume_points = worker, history, resume_points
        self._run: object = None
        self._begun_before = (0, 0)

    def note_outermost(self, run: object) -> None:
        self._run, self._begun_before = run, self._begun()

    def plan(self) -> bool:
        """After a failure. Whether the script is to unwind."""
        worker = self._worker
        records = [each for each in self._history.records if not each.is_small]
        if self.is_unwinding:
            return True
        if worker.replacement or self._resume_points.goal or not records:
            return False
        # Until its communicators have been aborted, a GPU would run nothing of the prologue.
        if worker.aborter.uses_nccl or worker.protection.obstacle or not worker.protection.has_snapshots:
            return False
        latest = records[-1]
        if not latest.route or latest.route.runs[:1] != (self._run,) or self._history.obstacle(latest):
            return False
        place: Place = latest.place
        points = place.position.resume_points[place.first_points[0] :]
        if self._begun() != self._begun_before or not all(each.log and not each.log.gap for each in points):
            return False
        self.is_unwinding, self._history.records = True, records
        if worker.small:
            worker.small.give_up("")
        worker.follow_files()  # No step may have begun since the snapshot, or since a restore.
        worker.step_digests.end_step()
        worker.trackers.mute()
        return True

    def begin(self) -> None:
        place: Place = self._history.records[-1].place
        self.is_unwinding = False
        self._worker.replay.end()
        self._worker.replay.on_mismatch = self._worker.wait_for_restart
        self._resume_points.points = place.position.resume_points[: place.first_points[0]]
        self._resume_points.goal = place.position

    def finish(self) -> Route | None:
        """Returns that of the run whose frames have been made again."""
        self._worker.replay.on_mismatch = None
        return self._history.records[-1].route

    def _begun(self) -> tuple[int, int]:
        """A prologue that makes a process group, or begins a tracker's run, cannot do so alone or again."""
        return self._worker.groups.calls, self._worker.trackers.runs_begun()
