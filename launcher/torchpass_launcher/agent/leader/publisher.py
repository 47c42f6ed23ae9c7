"""Writes status.json and the metrics. It waits for filesystems, so it belongs on a thread."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from torchpass_launcher.errors import UsageError
from torchpass_launcher.files import replace_file
from torchpass_launcher.report.history import History
from torchpass_launcher.statedir import event_log
from torchpass_launcher.statedir.status_file import Status, write_status

METRICS_NAME = "metrics.prom"

_READABLE_BY_EXPORTER = 0o644


class Publisher:
    def __init__(self, state_dir: Path, job: str, collected: str | None, warn: Callable[[str], None]) -> None:
        """`collected` is a directory that holds a copy of the metrics for as long as the job runs."""
        self._state_dir = state_dir
        name = re.sub(r"[^\w-]", "_", job)
        self._copy = Path(collected, f"torchpass-{name}.prom") if collected else None
        self._warn = warn
        self._failed: set[Path] = set()
        self._history: History | None = None
        self._size = -1

    def publish(self, status: Status, exit_status: int | None = None) -> None:
        with self._writing_to(self._state_dir):
            write_status(self._state_dir, status)
            # Reading a long record would take the interpreter from the coordinator, while the ranks wait.
            if not self._history or exit_status is not None or status.phase not in ("moving", "recovering"):
                self._read_history()
        # Imported late, since only the coordinator's agent needs prometheus_client.
        from torchpass_launcher.agent.leader import metrics

        booked = self._history.ledger.interruptions if self._history else []
        text = metrics.render(status, booked, exit_status)
        with self._writing_to(self._state_dir):
            replace_file(self._state_dir / METRICS_NAME, text)
        if exit_status is not None:
            self.withdraw()
        elif self._copy:
            with self._writing_to(self._copy.parent):
                replace_file(self._copy, text, _READABLE_BY_EXPORTER)

    def withdraw(self) -> None:
        if self._copy:
            with suppress(OSError):
                self._copy.unlink()

    def _read_history(self) -> None:
        """From the record, so that counters last through a change of coordinator and a requeue."""
        with suppress(FileNotFoundError, UsageError):
            size = (self._state_dir / event_log.FILE_NAME).stat().st_size
            if size != self._size or (self._history and self._history.ledger.awaits_sample):
                self._history, self._size = History(self._state_dir), size

    @contextmanager
    def _writing_to(self, directory: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if directory not in self._failed:
                self._failed.add(directory)
                self._warn(f"cannot write the job's status or metrics to {directory}: {error.strerror}")
