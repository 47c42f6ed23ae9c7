"""What loader workers tell the training process about their state, and its record of that.

A report travels inside the pickle of its batch and is filed as that is unpickled, so the loader, its
pin-memory thread and the script see only the stock batch.
"""

import itertools
import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any

from torchpass_hpc.loop.data.cursor import Unknown
from torchpass_hpc.loop.data.holdings import State
from torchpass_hpc.loop.data.saved import Saved
from torchpass_hpc.loop.data.worker_memory import Carried
from torchpass_hpc.stored import stored_as


@stored_as("loader_worker_state")
@dataclass(frozen=True)
class WorkerState:
    holdings: State
    saved: Saved | None = None
    ended: bool = False
    memory: Carried | None = None
    is_complete: bool = True
    """If not, only a replay brings a new worker to this state."""
    buffer: str = ""
    """The name of something that `memory` lacks, and that a replay of this pass would not bring back."""
    imports: tuple[str, ...] = ()
    """The modules that have drawn random numbers as the worker imported them."""


Reported = WorkerState | Unknown | None  # None: as the worker started


@dataclass(frozen=True)
class Report:
    worker: int
    lap: int
    state: Reported
    lap_start: Reported = None
    has_batch: bool = True


@dataclass(frozen=True)
class Parcel:
    address: int
    report: Report
    batch: object = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _deliver, (self.address, self.report, self.batch)


_LEFT_EARLY = Unknown(
    "persistent workers were left in the middle of an iterable dataset, so their state is not known until "
    "they have each delivered a batch again. Read that loader to its end, or set persistent_workers=False."
)
_addresses = itertools.count()
_logs: "weakref.WeakValueDictionary[int, WorkerLog]" = weakref.WeakValueDictionary()


class WorkerLog:
    """One set of worker processes. A lap is one pass of theirs over the dataset."""

    def __init__(self, starts: list[Reported], iterable: bool) -> None:
        self.address = next(_addresses)
        self.inbox: deque[Report] = deque()  # the pin-memory thread may be the one that delivers
        self.lap_starts = list(starts)
        self._iterable = iterable
        self._resting = list(starts)
        self._queues: list[deque[Report]] = [deque() for _ in starts]
        self._lap = self._turn = 0
        _logs[self.address] = self

    def begin(self, lap: int, first_worker: int) -> None:
        """Call after iter(loader), by when every report of the earlier laps has arrived."""
        arrived = self._arrived()
        self._file([report for report in arrived if report.lap < lap])
        self._lap, self._turn = lap, first_worker
        self.lap_starts = list(self._resting)
        self._queues = [deque() for _ in self._queues]
        if self._iterable:
            self._resting = [_LEFT_EARLY] * len(self._queues)
        self._file([report for report in arrived if report.lap == lap])

    def take(self) -> Report | None:
        """The report of the batch just yielded. Workers take turns, leaving out those that have run out."""
        self._file(self._arrived())
        for _ in self._queues:
            queue = self._queues[self._turn]
            self._turn = (self._turn + 1) % len(self._queues)
            if queue:
                return queue.popleft()
        return None

    def go_on_from(self, lasts: list[Reported]) -> None:
        """For workers that take over in mid-lap: one with no batch left to load never reports."""
        for worker, last in enumerate(lasts):
            if last is not None and not self._iterable:
                self._resting[worker] = last

    def pass_turn(self) -> None:
        self._turn = (self._turn + 1) % len(self._queues)

    def resting(self) -> list[Reported]:
        """The states in which the workers would begin another lap."""
        self._file(self._arrived())
        return list(self._resting)

    def _arrived(self) -> list[Report]:
        return [self.inbox.popleft() for _ in range(len(self.inbox))]

    def _file(self, reports: list[Report]) -> None:
        for report in reports:
            self._resting[report.worker] = (
                _LEFT_EARLY if self._iterable and report.has_batch else report.state
            )
            if report.lap == self._lap and report.lap_start is not None:
                self.lap_starts[report.worker] = report.lap_start
            if report.lap == self._lap and report.has_batch:
                self._queues[report.worker].append(report)


def _deliver(address: int, report: Report, batch: object) -> object:
    if (log := _logs.get(address)) is not None:
        log.inbox.append(report)
    return batch
