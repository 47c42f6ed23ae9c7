"""Measures what a snapshot costs the script, and how long its steps take."""

import statistics
from collections import deque
from collections.abc import Callable

_STEPS = 31
_SNAPSHOTS = 5
_ENOUGH = 3
_BASELINE_LASTS = 16
"""In snapshots."""
_MOST_FOR_SEARCHES = 3
"""Times a snapshot's own time. Searches that took the whole budget would put snapshots off for ever."""


class CostMeter:
    """A snapshot costs the time for which the script stands still, and by which later steps are slower.

    Those may be slower because the copy shares their cores, their GPU or their network. Medians keep an
    evaluation or a checkpoint out of both figures. `SnapshotRounds` calls it, under its lock.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self.stall = 0.0
        """Of the latest snapshot, and the searches at loops' edges since the one before."""
        self.iterations = 1
        """How many of them the latest step had. With gradient accumulation there are several."""
        self._clock = clock
        self._searched = 0.0
        self._left_at: float | None = None
        self._arrived_at = clock()
        self._running, self._counted = 0.0, 0
        self._is_disturbed = False
        self._quiet: deque[float] = deque(maxlen=_STEPS)
        self._disturbed: list[float] = []
        self._latest_disturbed: list[float] = []
        self._delays: deque[float] = deque(maxlen=_SNAPSHOTS)
        self._quiet_run = 0
        self._baseline_age = _BASELINE_LASTS

    @property
    def step_seconds(self) -> float:
        """0 until a step has ended."""
        steps = self._quiet if self._baseline_age < _BASELINE_LASTS else None
        return statistics.median_low(
            steps or self._disturbed or self._latest_disturbed or self._quiet or [0.0]
        )

    @property
    def delay(self) -> float:
        """By how much one snapshot has lately slowed the steps after it."""
        return max(0.0, statistics.median_low(self._delays)) if len(self._delays) >= _ENOUGH else 0.0

    @property
    def needs_quiet_steps(self) -> bool:
        """Whether copies have been on their way for so long that nothing shows what they cost."""
        return self._baseline_age >= _BASELINE_LASTS and len(self._disturbed) > 1

    @property
    def seconds_in_iteration(self) -> float:
        return self._clock() - self._arrived_at

    def arrive(self, ends_step: bool) -> None:
        """At a boundary."""
        self._arrived_at = now = self._clock()
        if self._left_at is None:
            return
        self._running, self._counted = self._running + now - self._left_at, self._counted + 1
        if not ends_step:
            return
        (self._disturbed if self._is_disturbed else self._quiet).append(self._running)
        self._quiet_run = 0 if self._is_disturbed else self._quiet_run + 1
        if self._quiet_run >= _ENOUGH:
            self._baseline_age = 0
        self.iterations, self._running, self._counted, self._is_disturbed = self._counted, 0.0, 0, False

    def leave(self, was_due: bool, is_sending: bool) -> None:
        self._left_at = self._clock()
        self._is_disturbed |= is_sending or was_due
        if not was_due:
            return
        own = self._left_at - self._arrived_at
        self.stall, self._searched = own + min(self._searched, _MOST_FOR_SEARCHES * own), 0.0
        if self._disturbed and self._baseline_age < _BASELINE_LASTS:
            slower_by = statistics.median_low(self._disturbed) - statistics.median(self._quiet)
            self._delays.append(slower_by * len(self._disturbed))
        self._latest_disturbed, self._disturbed = self._disturbed[-_STEPS:], []
        self._baseline_age += 1

    def note_search(self, seconds: float) -> None:
        self._searched += seconds

    def skip_step(self) -> None:
        """A pause or a recovery is no measure of a step."""
        self._left_at, self._running, self._counted = None, 0.0, 0
