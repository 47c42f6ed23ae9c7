"""How a new process gets into the script's loops.

The way to the job's step is a series of resume points: into the current iteration of each loop around the
step loop, and over each training loop that has ended meanwhile. A replacement runs the code between two of
them again, from the small values that the original had, with its collectives answered from the log and the
job's files guarded. So does a survivor that has had to leave the frames of its step loop.
"""

from dataclasses import dataclass
from typing import NoReturn

from torchpass_hpc.comms.replay import CollectiveLog
from torchpass_hpc.refusal import giving_up_on_error
from torchpass_hpc.search.script_state import ScriptState, Tree
from torchpass_hpc.source import files
from torchpass_hpc.source.loop_detection import Role
from torchpass_hpc.source.rewriting import Site
from torchpass_hpc.stored import stored_as
from torchpass_hpc.transparent import call_stack
from torchpass_hpc.values import rng
from torchpass_hpc.wire import messages as m
from torchpass_hpc.worker.worker import Worker

_MOST_POINTS = 16


@stored_as("resume_point")
@dataclass
class ResumePoint:
    site: str
    is_into: bool
    small_values: Tree
    rng_states: rng.RngStates
    log: CollectiveLog | None = None
    """Of the code that follows it."""
    stack: call_stack.Stack = ()


@stored_as("transparent_position")
@dataclass
class ScriptPosition:
    resume_points: list[ResumePoint]
    site: str
    mark: m.SnapshotId
    sources: dict[str, int]
    """The checksum of each of the script's files."""
    shared_sites: set[str]
    layers_trained: int


class ResumePoints:
    """Records the points as the script runs, and follows them to a `goal`. On the script's thread."""

    def __init__(self, worker: Worker, search: ScriptState) -> None:
        self.points: list[ResumePoint] = []
        self.goal: ScriptPosition | None = None
        self._worker, self._search = worker, search

    def add(self, site: Site, stack: call_stack.Stack, first_point: int, is_into: bool) -> None:
        """In place of those from the loop's earlier iterations, which begin at `first_point`."""
        del self.points[first_point:]
        if len(self.points) <= _MOST_POINTS:
            with self._worker.at_loop_edge():
                small_values = self._search.small_values()
            self.points.append(ResumePoint(site.name, is_into, small_values, rng.capture(), stack=stack))
            self._worker.replay.begin("the code between two loops", None)

    def end_section(self) -> None:
        if (log := self._worker.replay.end()) and self.points:
            self.points[-1].log = log

    def check_way(
        self, site: Site, stack: call_stack.Stack, first_point: int, running: list[call_stack.StackEntry]
    ) -> None:
        ended = (point.stack for point in self.points[:first_point] if not point.is_into)
        if len(self.points) > _MOST_POINTS:
            reason = f"the loop in {site} comes after too many others"
        elif call := call_stack.trains_again(stack, ended, running):
            reason = f"{call.path} line {call.line} runs several training loops in one statement"
        else:
            return
        self._worker.protection.refuse("loops", f"{reason}; call them from one `for` loop")

    def load_goal(self) -> None:
        if not (replacement := self._worker.replacement):
            return
        with replacement.guarded():
            goal: ScriptPosition = replacement.snapshot().load("place")
            if not isinstance(goal, ScriptPosition):
                self.fail("the snapshot is of a run with the library's loops; add --no-transparent")
            own = checksums()
            for path, checksum in goal.sources.items():
                if own.get(path, checksum) != checksum:
                    replacement.give_up(f"{path} has been edited since the job began")
            self.goal = goal
            if goal.resume_points:
                self._worker.state.restore_weights(replacement.snapshot())

    def role_in_goal(self, site: Site) -> Role | None:
        """The release that took the snapshot may have judged the loop otherwise, and its judgement stands."""
        if not self.goal:
            return None
        if any(point.is_into and point.site == site.name for point in self.goal.resume_points):
            return Role.EPOCHS
        return Role.STEPS if site.name == self.goal.site else None

    def enter(self, site: Site) -> tuple[int, ResumePoint | None]:
        """Where that loop's points begin, and on the way to a goal the one that leads into it or over it."""
        if not self.goal:
            return len(self.points), None
        ahead = self.goal.resume_points[len(self.points) :]
        # A loop that has ended may not be there this time, if the script has found a checkpoint.
        while ahead and not ahead[0].is_into and ahead[0].site != site.name:
            self.points.append(ahead.pop(0))
        if (ahead[0].site if ahead else self.goal.site) != site.name:
            self.fail(f"it comes to the loop in {site} instead")
        if not ahead:
            return len(self.points), None
        self.points.append(point := ahead[0])
        with giving_up_on_error(self._give_up):
            with self._worker.state.without_side_effects():
                self._search.follow(point.small_values)
            rng.restore(point.rng_states)
        if point.is_into:
            self._worker.replay.begin("the prologue of the epoch", point.log)
        return len(self.points) - 1, point

    def fail(self, how: str) -> NoReturn:
        self._give_up(f"the script does not come to the job's place again: {how}")

    def _give_up(self, reason: str) -> NoReturn:
        if replacement := self._worker.replacement:
            replacement.give_up(reason)
        self._worker.wait_for_restart(reason)


def checksums() -> dict[str, int]:
    return {file.path: file.checksum for file in files.indexed if file.has_run}
