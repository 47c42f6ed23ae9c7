"""Times the phases of a move or a recovery, each from the end of the one before."""

from torchpass_launcher.coordinator.job import Job


class Phases:
    def __init__(self, job: Job) -> None:
        self.seconds: dict[str, float] = {}
        self._job = job
        self._began = self._mark = job.now

    @property
    def total(self) -> float:
        return self._job.now - self._began

    def end(self, phase: str, at: float | None = None) -> None:
        at = self._job.now if at is None else at
        self.seconds[phase] = round(self.seconds.get(phase, 0.0) + at - self._mark, 4)
        self._mark = at
