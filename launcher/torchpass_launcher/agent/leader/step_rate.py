"""The job's step and its rate, from the reports of two ranks."""

from collections import deque

from torchpass_hpc.wire.progress import Progress

_WINDOW = 60.0


class StepRate:
    def __init__(self) -> None:
        self.latest: Progress | None = None
        self.steps_per_second: float | None = None
        self._source = ""
        self._recent: deque[Progress] = deque()
        self._restarted_at = 0.0

    def take(self, node: str, progress: Progress) -> bool:
        """Whether it is news. A rank that lags behind the other has not gone back."""
        latest, recent = self.latest, self._recent
        if latest and progress.time <= latest.time:
            return False
        is_behind = latest and progress.step <= latest.step
        if latest and is_behind and node != self._source and latest.time >= self._restarted_at:
            return False
        self.latest, self._source = progress, node
        if is_behind or (recent and recent[-1].time < self._restarted_at):
            recent.clear()
        recent.append(progress)
        while len(recent) > 2 and recent[1].time < progress.time - _WINDOW:
            recent.popleft()
        if len(recent) > 1:
            self.steps_per_second = (progress.step - recent[0].step) / (progress.time - recent[0].time)
        return True

    def restart(self, now: float) -> None:
        """Training goes on after a pause, perhaps from an earlier step."""
        self._restarted_at = now
