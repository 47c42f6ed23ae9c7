"""Finds a job's state directory by its id, from any directory on any node that shares the user's home."""

import os
import secrets
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from torchpass_launcher.errors import UsageError
from torchpass_launcher.report.run_dir import RunDir
from torchpass_launcher.scheduler.slurm import work_dir

DEFAULT_PARENT = ".torchpass"


def remember(job_id: str, state_dir: Path) -> None:
    """A job must run even where the home directory is missing or read-only."""
    with suppress(OSError, RuntimeError):
        _links().mkdir(parents=True, exist_ok=True)
        draft = _links() / f".draft-{secrets.token_hex(8)}"
        draft.symlink_to(state_dir)
        draft.replace(_links() / job_id)


def find(job: str) -> Path:
    """`job` is a job's id, or its state directory."""
    for candidate in _candidates(job):
        if os.path.isdir(candidate / "runs"):
            return candidate.resolve()
    raise UsageError(f"no record of a job {job!r}. Give its id, or the path of its state directory.")


def running() -> list[RunDir]:
    """This user's runs that have no outcome yet, and those in the working directory."""
    known = {path.resolve() for parent in (_links(), Path(DEFAULT_PARENT)) for path in parent.glob("*")}
    latest = (run for state_dir in sorted(known) for run in RunDir.newest_first(state_dir)[:1])
    return [run for run in latest if run.latest_claim() and not run.outcome()]


def users_directory() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "torchpass"


def _candidates(job: str) -> Iterator[Path]:
    yield Path(job)
    if os.sep not in job:
        yield _links() / job
        yield Path(DEFAULT_PARENT) / job
        if job.isdecimal() and (directory := work_dir(job)):
            yield directory / DEFAULT_PARENT / job


def _links() -> Path:
    return users_directory() / "jobs"
