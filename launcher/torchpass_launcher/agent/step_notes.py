"""Notes when a launch first trained and how far each run has come, and judges the earlier runs by that."""

import asyncio
import itertools
import os
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from torchpass_launcher.assignment import Assignment
from torchpass_launcher.statedir import reached_steps, stored_snapshot
from torchpass_launcher.statedir.launch_dir import LaunchDir
from torchpass_launcher.statedir.reached_steps import Circumstance, Reached
from torchpass_launcher.wording import encodable

_LEAST_REPEATS = 3
_HARDLY_ANY_STEPS = 2

_TRAINED = "setup/trained"
"""A trial takes only a later file for a checkpoint of the job's.
In that folder, it goes when the launch starts over, and is copied for a job that resumes it."""
_FILESYSTEM_TIMEOUT = 30.0


class StepNotes:
    """`note` only remembers; `write` waits for filesystems."""

    def __init__(self, assignment: Assignment) -> None:
        self.circumstances: frozenset[Circumstance] = frozenset()
        self._assignment = assignment
        self._first: int | None = None
        self._last: int | None = None
        self._written: Reached | None = None
        self._writing = threading.Lock()

    def note(self, step: int, is_absolute: bool) -> None:
        if self._last is None and is_absolute:
            self._first = step
        self._last = max(step, self._last or 0)

    def write(self) -> None:
        with self._writing, suppress(OSError):
            last, written = self._last, self._written
            if last is None:
                return
            if not (written and written.last >= last and written.circumstances >= self.circumstances):
                self._write(last)

    def _write(self, last: int) -> None:
        assignment, state_dir = self._assignment, Path(self._assignment.state_dir)
        launch = assignment.launch_dir.read()
        # An earlier coordinator may have begun it.
        runs = [self._written] if self._written else reached_steps.runs_of(state_dir, assignment.launch)
        begun = next((each for each in runs if each.requeues == assignment.requeues), None)
        self._written = Reached(
            job_id=assignment.job_id,
            launch=assignment.launch,
            requeues=assignment.requeues,
            first=begun.first if begun else self._first,
            last=max(last, begun.last) if begun else last,
            circumstances=self.circumstances.union(begun.circumstances if begun else ()),
            state_dir=assignment.state_dir,
            follows=(*launch.supersedes, *([launch.resumed] if assignment.resume_dir else [])),
            directory=encodable(os.getcwd()),
        )
        reached_steps.write(state_dir, self._written)
        if assignment.resume_dir:
            reached_steps.write(Path(assignment.resume_dir), self._written)


def repeated_runs(assignment: Assignment) -> list[Reached]:
    """The launch's latest runs before this one, as long as they began at the same step and did not finish."""
    runs = reached_steps.runs_of(Path(assignment.state_dir), assignment.launch)
    runs = [each for each in runs if each.requeues < assignment.requeues]

    def is_repeat(run: Reached) -> bool:
        has_finished = assignment.launch_dir.has(f"finished.{run.requeues}")
        return run.first is not None and run.first == runs[0].first and not has_finished

    return list(itertools.takewhile(is_repeat, runs))


def why_pass_over(assignment: Assignment, step: int) -> str:
    """Empty unless the snapshot of that step keeps a script that ends its runs by itself from getting on."""
    if sum(each.first == step and each.last > step + 1 for each in repeated_runs(assignment)) > 1:
        return f"the job has twice trained on from step {step}, and has been requeued with no later snapshot"

    def is_futile(run: Reached) -> bool:
        is_short = run.first is not None and run.first <= step and run.last <= run.first + _HARDLY_ANY_STEPS
        return is_short and "resumed" in run.circumstances and "lost its nodes" not in run.circumstances

    runs = reached_steps.runs_of(Path(assignment.state_dir), assignment.launch)
    futile = list(
        itertools.takewhile(is_futile, (each for each in runs if each.requeues < assignment.requeues))
    )
    if len(futile) > 1 or (futile and "left its loop" in futile[0].circumstances):
        return f"the job was requeued as soon as it had resumed, so the state of step {step} may ask for that"
    return ""


def why_stalled(assignment: Assignment) -> str:
    """Empty unless the job has been requeued again and again, and is about to begin at the same step."""
    runs = repeated_runs(assignment) if assignment.requeues else []
    if len(runs) <= max(_LEAST_REPEATS, assignment.settings.recovery.max_requeues):
        return ""
    manifest = None
    with suppress(stored_snapshot.SnapshotError):
        manifest = stored_snapshot.read_manifest(Path(assignment.state_dir), assignment.launch)
    # The latest run may have got far enough for a snapshot, or for a checkpoint of the script's.
    if runs[0].last > max(each.last for each in runs[1:]) or (
        manifest and manifest.step > (runs[0].first or 0)
    ):
        return ""
    return (
        f"the job has begun at step {runs[0].first} {len(runs)} times in a row, and has been requeued "
        "each time with no progress saved. Find out what requeues it, or give it more time, and submit it"
        + (f" with --resume {assignment.state_dir}" if manifest else "")
    )


def note_training(launch_dir: LaunchDir) -> None:
    """Does not wait. Only the first call in the whole launch has an effect."""

    def mark() -> None:
        with suppress(OSError):
            launch_dir.mark(_TRAINED)

    asyncio.get_running_loop().run_in_executor(None, mark)


async def training_period(launch_dir: LaunchDir) -> tuple[int, int]:
    """Both times are the filesystem's, whose clock may differ from this node's. Raises OSError."""

    def read() -> tuple[int, int]:
        if not launch_dir.has(_TRAINED):
            raise OSError("it has not been seen to train, so no file is known to be its checkpoint")
        with tempfile.TemporaryFile(dir=launch_dir.path) as file:
            return (launch_dir.path / _TRAINED).stat().st_mtime_ns, os.fstat(file.fileno()).st_mtime_ns

    try:
        return await asyncio.wait_for(asyncio.to_thread(read), _FILESYSTEM_TIMEOUT)
    except asyncio.TimeoutError:
        raise OSError(f"{launch_dir.path} does not answer") from None
