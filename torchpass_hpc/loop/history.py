"""What a process remembers of its latest snapshots, to tell whether it can go back to one, and to do so."""

import logging
from typing import Any, NamedTuple

from torchpass_hpc import data
from torchpass_hpc.data.baselines import SourceBaselines
from torchpass_hpc.data.cursor import Unknown
from torchpass_hpc.loop.frames import Route
from torchpass_hpc.search import scopes
from torchpass_hpc.wire import messages as m
from torchpass_hpc.worker.worker import Worker

_KEPT = 3


class Record(NamedTuple):
    boundary: m.Boundary
    is_small: bool
    route: Route | None
    place: Any
    """What the loop's adapter needs to come back from a later epoch."""
    groups_made: int
    loader_uses: int
    baselines: SourceBaselines | Unknown
    modules: frozenset[str]
    log_files: list[tuple[str, str]]


class History:
    """It outlasts the step loops, since the latest snapshot may be many epochs old."""

    def __init__(self, worker: Worker) -> None:
        self.records: list[Record] = []
        """Oldest first."""
        self._worker = worker

    def note(self, boundary: m.Boundary, is_small: bool, route: Route | None, place: Any) -> None:
        worker, older = self._worker, slice(1 - _KEPT)
        self.records[older] = [
            each for each in self.records[older] if worker.snapshotter.is_retained(each.boundary)
        ]
        self.records.append(
            Record(
                boundary,
                is_small,
                route,
                place,
                worker.groups.calls,
                data.side_passes(),
                data.capture_baselines(),
                frozenset(scopes.own_modules()),
                _log_files(),
            )
        )

    def at(self, boundary: m.Boundary) -> Record | None:
        return next((each for each in self.records if each.boundary == boundary), None)

    def latest(self) -> Record | None:
        """The one that a failure would go back to. Small ones count only while they are being taken."""
        may_donate = bool(self._worker.small and self._worker.small.may_donate)
        return next((each for each in reversed(self.records) if may_donate or not each.is_small), None)

    def obstacle(self, record: Record) -> str:
        """What the script has done since then that no restore takes back."""
        if record.groups_made != self._worker.groups.calls:
            return "it has made a process group since"
        if imported := scopes.own_modules().keys() - record.modules:
            return f"it has imported {min(imported)} since, whose variables the snapshot lacks"
        return "its loggers write to other files by now" if record.log_files != _log_files() else ""


def _log_files() -> list[tuple[str, str]]:
    loggers = (logging.root, *list(logging.root.manager.loggerDict.values()))
    return [
        (logger.name, handler.baseFilename)
        for logger in loggers
        if isinstance(logger, logging.Logger) and logger.handlers
        for handler in logger.handlers
        if isinstance(handler, logging.FileHandler)
    ]
