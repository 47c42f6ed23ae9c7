"""What loader workers tell the training process about their state, and its record of that.

A report travels inside the pickle of its batch and is filed as that is unpickled, so the loader, its
pin-memory thread and the script see only the stock batch.
"""

import itertools
import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any

from torchpass_hpc.data.attributes import State
from torchpass_hpc.data.cursor import Unknown
from torchpass_hpc.data.state_dicts import StateDicts
from torchpass_hpc.data.walk import Path
from torchpass_hpc.data.worker_memory import Carried
from torchpass_hpc.stored import stored_as


@stored_as("loader_worker_state")
@dataclass(frozen=True)
class LoaderWorkerState:
    source_state: State
    saved: StateDicts | None = None
    ended: bool = False
    memory: Carried | None = None
    is_complete: bool = True
    """If not, only a replay brings a new worker to this state."""
    is_checked: bool = True
    """If not, a large value may have changed unnoticed since the last state that was."""
    lost: tuple[Path, ...] = ()
    """What has changed, and is not in `memory`."""
    keeps_changing: bool = False
    fetches: tuple["RecordedFetch", ...] = ()
    """Of a map-style dataset: the latest that was seen to change what is lost, and the very latest."""
    writers: tuple[bytes, ...] = ()
    """The indices of some of its batches, among which is the first to change each thing that is lost."""
    kept: tuple[tuple[Path, int], ...] = ()
    """Of an iterable dataset between passes: what it keeps beside `source_state`, each with its hash."""
    first_pass: int = 0
    """How many fetches its first pass took."""
    small_globals: Carried | None = None
    """Of an iterable dataset between passes."""
    left_out: dict[Path, bytes] | None = None
    """Of an iterable dataset with `saved`: the small attributes that this seems to lack."""
    outcome: int | None = None
    """Of such a dataset's latest fetch."""

    @property
    def is_before_version_7(self) -> bool:
        """Whether it comes from such an archive, whose states lack the last fields."""
        return "outcome" not in vars(self)


@stored_as("loader_worker_fetch")
@dataclass(frozen=True)
class RecordedFetch:
    """A new worker, which lacks what is lost, must get the same from it."""

    before: LoaderWorkerState
    indices: bytes
    outcome: int


Reported = LoaderWorkerState | Unknown | None  # None: as the worker started


@dataclass(frozen=True)
class WorkerReport:
    worker: int
    pass_number: int
    state: Reported
    pass_start: Reported = None
    has_batch: bool = True
    refusal: str = ""
    """Why no new worker could begin one of this worker's later passes."""


@dataclass(frozen=True)
class BatchWithReport:
    address: int
    report: WorkerReport
    batch: object = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _deliver, (self.address, self.report, self.batch)


_LEFT_EARLY = Unknown(
    "persistent workers were left in the middle of an iterable dataset, so their state is not known until "
    "they have each delivered a batch again. Read that loader to its end, or set persistent_workers=False."
)
_addresses = itertools.count()
_logs: "weakref.WeakValueDictionary[int, WorkerLog]" = weakref.WeakValueDictionary()
_refusing: "weakref.WeakSet[WorkerLog]" = weakref.WeakSet()


class WorkerLog:
    """One set of worker processes. A pass is one pass of theirs over the dataset."""

    def __init__(self, starts: list[Reported], iterable: bool) -> None:
        self.address = next(_addresses)
        self.inbox: deque[WorkerReport] = deque()  # the pin-memory thread may be the one that delivers
        self.pass_starts = list(starts)
        self.refusal = ""
        self.is_past_first_pass = False
        """Until then a replay brings back all that the workers keep."""
        self._iterable = iterable
        self._between_passes = list(starts)
        self._queues: list[deque[WorkerReport]] = [deque() for _ in starts]
        self._pass_number = self._turn = 0
        _logs[self.address] = self

    def begin(self, pass_number: int, first_worker: int) -> None:
        """Call after iter(loader), by when every report of the earlier passes has arrived."""
        arrived = self._arrived()
        self._file([report for report in arrived if report.pass_number < pass_number])
        self._pass_number, self._turn = pass_number, first_worker
        self.pass_starts = list(self._between_passes)
        self._queues = [deque() for _ in self._queues]
        if self._iterable:
            self._between_passes = [_LEFT_EARLY] * len(self._queues)
        self._file([report for report in arrived if report.pass_number == pass_number])

    def take(self) -> WorkerReport | None:
        """The report of the batch just yielded. Workers take turns, leaving out those that have run out."""
        self._file(self._arrived())
        for _ in self._queues:
            queue = self._queues[self._turn]
            self._turn = (self._turn + 1) % len(self._queues)
            if queue:
                return queue.popleft()
        return None

    def go_on_from(self, lasts: list[Reported]) -> None:
        """For workers that take over in mid-pass: one with no batch left to load never reports."""
        for worker, last in enumerate(lasts):
            if last is not None and not self._iterable:
                self._between_passes[worker] = last

    def pass_turn(self) -> None:
        self._turn = (self._turn + 1) % len(self._queues)

    def between_passes(self) -> list[Reported]:
        """The states in which the workers would begin another pass."""
        self._file(self._arrived())
        return list(self._between_passes)

    def _arrived(self) -> list[WorkerReport]:
        return [self.inbox.popleft() for _ in range(len(self.inbox))]

    def _file(self, reports: list[WorkerReport]) -> None:
        for report in reports:
            if report.refusal and not self.refusal:
                self.refusal = report.refusal
                _refusing.add(self)
            self._between_passes[report.worker] = (
                _LEFT_EARLY if self._iterable and report.has_batch else report.state
            )
            if report.pass_number == self._pass_number and report.pass_start is not None:
                self.pass_starts[report.worker] = report.pass_start
            if report.pass_number == self._pass_number and report.has_batch:
                self._queues[report.worker].append(report)


def obstacle_in_workers() -> str:
    """Why no new process could take over some loader's persistent workers. Cheap enough for each step."""
    return next((log.refusal for log in list(_refusing) if log.is_past_first_pass), "") if _refusing else ""


def _deliver(address: int, report: WorkerReport, batch: object) -> object:
    if (log := _logs.get(address)) is not None:
        log.inbox.append(report)
    return batch
