"""Finds a job's state directory by its id, from any directory on any node that shares the user's home."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from torchpass_launcher.errors import UsageError
from torchpass_launcher.files import temporary_in
from torchpass_launcher.scheduler.slurm import work_dir
from torchpass_launcher.statedir import event_log
from torchpass_launcher.statedir.run_dir import RunDir

DEFAULT_PARENT = ".torchpass"


def remember(job_id: str, state_dir: Path) -> None:
    """A job must run even where the home directory is missing or read-only."""
    array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    with suppress(OSError, RuntimeError):
        _links().mkdir(parents=True, exist_ok=True)
        for name in (job_id, f"{array}_{task}") if array and task else (job_id,):
            with temporary_in(_links()) as draft:
                draft.symlink_to(state_dir)
                draft.replace(_links() / name)


def find(job: str) -> Path:
    """`job` is a job's id, or its state directory."""
    for candidate in _candidates(job):
        if os.path.isdir(candidate / "runs") or os.path.isfile(candidate / event_log.FILE_NAME):
            return candidate.resolve()
    raise UsageError(
        f"no record of a job {job!r}. A queued job has none until its torchpass-run starts; "
        "otherwise give its id, or the path of its state directory."
    )


def known() -> list[Path]:
    """The state directories of this user's jobs, and those in the working directory."""
    return sorted(
        {path.resolve() for parent in (_links(), Path(DEFAULT_PARENT)) for path in parent.glob("*")}
    )


def running() -> list[RunDir]:
    """Those of the known jobs that have no outcome yet."""
    latest = (run for state_dir in known() for run in RunDir.newest_first(state_dir)[:1])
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
