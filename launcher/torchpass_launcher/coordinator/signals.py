"""Delivers a signal to all ranks, at the same step where the script's loop is known."""

from torchpass_hpc.wire import messages as m
from torchpass_launcher import wording
from torchpass_launcher.coordinator import events as e
from torchpass_launcher.coordinator.job import Job
from torchpass_launcher.coordinator.migration import SIGNAL_SPREAD
from torchpass_launcher.coordinator.procedure import Attempt, AttemptFailed, Procedure, stop_at_boundary
from torchpass_launcher.protocol import messages as p

_PATIENCE = 5.0


def raise_at_boundary(job: Job, signum: int) -> Procedure[bool]:
    """False if the ranks did not come to a boundary soon enough, and have not had the signal."""
    if not job.is_movable():
        return False
    attempt = _Hurried(job)
    try:
        pause = yield from stop_at_boundary(attempt, (), _PATIENCE)
    except AttemptFailed:
        job.send(job.training(), m.Cancel(attempt.number))
        return False
    job.send(job.training(), m.Raise(attempt.number, signum))
    job.note(
        "signal", f"all ranks got {wording.signal_name(signum)} at step {pause.mark.step}", signal=signum
    )
    return True


def forward(job: Job, signum: int) -> Procedure[None]:
    """Waits first, since the same signal may be on its way to the workers. Their agents then hold it back."""
    deadline = job.now + SIGNAL_SPREAD
    while job.now < deadline and not job.is_troubled:
        yield
    if not (yield from raise_at_boundary(job, signum)):
        job.send(job.training(), p.Signal(job.attempt, signum))
        job.note("signal", f"all ranks got {wording.signal_name(signum)}", signal=signum)


class _Hurried(Attempt):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._deadline = job.now + _PATIENCE

    def check(self, event: e.Event) -> None:
        job = self.job
        if job.failure or job.faults or job.loss or job.first_finish or job.now > self._deadline:
            raise AttemptFailed("there is no time to wait for a boundary")
