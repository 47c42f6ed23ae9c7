"""Finds and reads the records of many users' jobs. One that cannot be read never hides the others."""

import os
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TypeVar

from torchpass_launcher import background
from torchpass_launcher.errors import UsageError
from torchpass_launcher.protocol.scheduler import SchedulerError
from torchpass_launcher.report import registry, untrusted
from torchpass_launcher.report.period import Period
from torchpass_launcher.report.record import Record, read_record
from torchpass_launcher.scheduler import listing
from torchpass_launcher.statedir import event_log, status_file

Result = TypeVar("Result")

_FILES = (event_log.FILE_NAME, event_log.PROGRESS_FILE_NAME, status_file.FILE_NAME)


def in_time(call: Callable[[], Result], what: object) -> Result:
    """A user's filesystem may hang."""
    try:
        return background.start(call).result(untrusted.DEADLINE)
    except futures.TimeoutError:
        raise UsageError(f"cannot read {what}: no answer in {untrusted.DEADLINE:g} s.") from None


@contextmanager
def noting(problems: list[str]) -> Iterator[None]:
    """Ends the block at a problem. A machine without Slurm has none."""
    try:
        yield
    except UsageError as error:
        problems.append(str(error))
    except SchedulerError as error:
        if not str(error).startswith("cannot run"):
            problems.append(f"{error}. Jobs may be missing.")


def records_of(
    period: Period, uid: int | None, checkpoint_interval: float, problems: list[str]
) -> list[Record]:
    """Of one user or of all, the oldest first. Adds to `problems` what it has to leave out."""
    state_dirs: set[Path] = set()
    for parent in _parents(period, uid, problems):
        with noting(problems):
            state_dirs.update(in_time(partial(_written_since, parent, period.since, uid, problems), parent))
    records = []
    for state_dir in sorted(state_dirs):
        with noting(problems):
            record = in_time(partial(read_record, state_dir, checkpoint_interval), state_dir)
            if record.history.launch and record.history.began < period.until and record.ended >= period.since:
                records.append(record)
    return sorted(records, key=lambda record: record.history.began)


def _parents(period: Period, uid: int | None, problems: list[str]) -> list[Path]:
    """The directories that may hold records, or links to them."""
    used: set[tuple[int, Path]] = set()
    with noting(problems):
        filters = ["--states=all"] if uid is None else ["--states=all", f"--user={uid}"]
        used |= {(job.uid, job.work_dir) for job in listing.list_jobs(*filters)}
        used |= listing.accounted_directories(*period, uid)
    users = {os.getuid(), *registry.all_users(), *(user for user, _ in used)} if uid is None else {uid}
    links = (directory for user in users for directory in registry.link_directories(user))
    return sorted(
        {*links, *(path / registry.DEFAULT_PARENT for path in (Path(), *(path for _, path in used)))}
    )


def _written_since(parent: Path, since: float, uid: int | None, problems: list[str]) -> list[Path]:
    names, found = [], []
    with noting(problems), registry.explaining(parent):
        names = untrusted.names_in(parent)
    for name in names:
        with noting(problems), registry.explaining(parent / name):
            state_dir = untrusted.real_path(parent / name)
            files = filter(None, (untrusted.describe(state_dir, each) for each in _FILES))
            if any(each.st_mtime >= since for each in files) and uid in (None, untrusted.owner_of(state_dir)):
                found.append(state_dir)
    return found
