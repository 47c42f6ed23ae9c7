"""A job's history together with its latest status: how it stands, and how far that can be trusted."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

from torchpass_launcher.errors import OUT_OF_HARDWARE
from torchpass_launcher.report.entries import Event
from torchpass_launcher.report.history import CHECKPOINT_INTERVAL, History
from torchpass_launcher.scheduler.jobs import has_left_queue
from torchpass_launcher.statedir.status_file import StatusPhase, read_status

State = StatusPhase | Literal["finished", "failed", "stopped", "requeued", "stale"]

_STALE_AFTER = 60.0
"""For a record with no status file."""
_LEFT_QUEUE = "it was requeued, and has left Slurm's queue without starting again"


class Record:
    """What `torchpass status` and `torchpass report` have read from one state directory."""

    def __init__(
        self, state_dir: Path, checkpoint_interval: float = CHECKPOINT_INTERVAL, is_over: bool = False
    ) -> None:
        """`is_over` is Slurm's word, from before the record is read."""
        self.state_dir = state_dir
        # First, so that a job that ends in between is not taken for one that has started again.
        status = read_status(state_dir)
        self.history = history = History(state_dir, checkpoint_interval)
        launch, now = history.launch, time.time()
        self.status = status if status and not (launch and status.time < launch.began) else None
        self.ending = launch.ending if launch else None
        is_starting_again = self._is_starting_again()
        self.updated = max(
            history.last_time, self.status.time if self.status else self._recent_sign_of_life(now)
        )
        if self.ending and not is_starting_again:
            self.updated = self.ending.time
        is_fresh = now - self.updated <= (self.status.stale_after if self.status else _STALE_AFTER)
        self.state = self._state(is_fresh, is_starting_again)
        last_seen = history.launch_seen_at if is_starting_again else self.updated
        self.ended = self.ending.time if self.ending else last_seen
        if launch and not self.ending:
            history.close(self.ended, is_running=self.state != "stale")
        if is_starting_again:
            self.ending = None
        if is_over and self.state == "requeued":
            self._end_in_queue()

    @property
    def job(self) -> str:
        launch = self.history.launch
        return (self.status.job if self.status else launch.job if launch else "") or self.state_dir.name

    @property
    def is_running(self) -> bool:
        return self.state in ("starting", "training", "moving", "recovering")

    def is_over_for_slurm(self) -> bool:
        """Only of the user's own jobs, since Slurm may hide those of others."""
        with suppress(OSError):
            is_own = self.state_dir.stat().st_uid == os.getuid()
            return is_own and self.job.isdecimal() and has_left_queue(self.job)
        return False

    def _end_in_queue(self) -> None:
        self.state = "stopped"
        self.ending = Event(self.ended, "job_ended", reason=_LEFT_QUEUE, status=OUT_OF_HARDWARE)
        for each in self.history.interruptions:
            if each.outcome == "ongoing":
                each.outcome = "ended"

    def _is_starting_again(self) -> bool:
        """A launch is in the events only once its nodes have all joined."""
        status = self.status
        if not (status and self.history.launch and status.phase == "starting" and not status.survives):
            return False
        return status.coordinating_since > self.history.launch_seen_at

    def _state(self, is_fresh: bool, is_starting_again: bool) -> State:
        launch = self.history.launch
        if launch and launch.is_requeued and not is_starting_again:
            return "requeued"
        if self.ending and not is_starting_again:
            if self.ending.ended_by == "signal":
                return "stopped"
            return "finished" if self.ending.status == 0 else "failed"
        if not is_fresh:
            return "stale"
        if self.status:
            return self.status.phase
        return "recovering" if self.history.is_recovering else "training" if launch else "starting"

    def _recent_sign_of_life(self, now: float) -> float:
        """An old one is no guide to when the job died: copying the directory may have dated it."""
        with suppress(OSError):
            paths = (*self.state_dir.glob("runs/*/pulse"), *self.state_dir.glob("runs/*/secret"))
            pulse = max((path.stat().st_mtime for path in paths), default=0.0)
            return pulse if now - pulse <= _STALE_AFTER else 0.0
        return 0.0


def read_record(state_dir: Path, checkpoint_interval: float = CHECKPOINT_INTERVAL) -> Record:
    """A job that is cancelled while it waits in the queue can write nothing, so Slurm is asked."""
    record = Record(state_dir, checkpoint_interval)
    if record.state == "requeued" and record.is_over_for_slurm():
        return Record(state_dir, checkpoint_interval, is_over=True)
    return record
