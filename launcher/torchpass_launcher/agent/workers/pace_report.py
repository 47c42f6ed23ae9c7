"""Tells the coordinator the pace of a node's ranks, no more often when their steps are shorter."""

import time
from collections.abc import Callable

from torchpass_hpc.wire import messages as m


class PaceReport:
    def __init__(self, interval: float, report: Callable[[m.ComputeTime], None]) -> None:
        self._interval = interval
        self._report = report
        self._paces: dict[int, float] = {}
        self._due_at = 0.0

    def note(self, rank: int, seconds: float) -> None:
        self._paces[rank] = seconds
        if (now := time.monotonic()) >= self._due_at:
            self._due_at = now + self._interval
            self._report(m.ComputeTime(max(self._paces.values())))

    def forget(self) -> None:
        self._paces.clear()
