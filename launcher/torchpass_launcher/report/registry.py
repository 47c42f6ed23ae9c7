"""Finds a job's state directory by its id, from any directory on any node that shares the user's home."""

import os
import pwd
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from torchpass_launcher.errors import UsageError
from torchpass_launcher.files import temporary_in
from torchpass_launcher.protocol.scheduler import SchedulerError
from torchpass_launcher.report import untrusted
from torchpass_launcher.scheduler.listing import ListedJob, list_jobs
from torchpass_launcher.statedir import event_log
from torchpass_launcher.statedir.run_dir import RunDir

DEFAULT_PARENT = ".torchpass"

Place = tuple[Path, int | None]
"""Where a record may be, and the user that it has to belong to, if that is known."""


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
    if state_dir := first_record(_places(job)):
        return state_dir
    raise UsageError(
        f"no record of a job {job!r}. A queued job has none until its torchpass-run starts; "
        "otherwise give its id, or the path of its state directory."
    )


def first_record(places: Iterable[Place]) -> Path | None:
    """Its real path. If there is none, and a place could not be read, this says why."""
    refusal = None
    for path, uid in places:
        try:
            with explaining(path):
                if untrusted.describe(path, event_log.FILE_NAME) or untrusted.describe(path, "runs"):
                    state_dir = untrusted.real_path(path)
                    if uid not in (None, untrusted.owner_of(state_dir)):
                        raise untrusted.Refused(path, "it does not belong to the job's owner")
                    return state_dir
        except UsageError as error:
            refusal = refusal or error
    if refusal:
        raise refusal
    return None


def places_of(job: ListedJob) -> list[Place]:
    parents = (*link_directories(job.uid), job.work_dir / DEFAULT_PARENT)
    return [(parent / job.id, job.uid) for parent in parents]


@contextmanager
def explaining(path: Path) -> Iterator[None]:
    """Ends the block silently if nothing is there."""
    try:
        with suppress(FileNotFoundError, NotADirectoryError):
            yield
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from None


def known() -> list[Path]:
    """The state directories of this user's jobs, and those in the working directory."""
    found = set()
    for path in (*_links().glob("*"), *Path(DEFAULT_PARENT).glob("*")):
        with suppress(OSError):
            found.add(untrusted.real_path(path))
    return sorted(found)


def running() -> list[RunDir]:
    """Those of this user's known jobs that have no outcome yet."""
    latest = (run for path in known() if is_own(path) for run in RunDir.newest_first(path)[:1])
    return [run for run in latest if run.latest_claim() and not run.outcome()]


def is_own(state_dir: Path) -> bool:
    with suppress(OSError):
        return (untrusted.writer_of if untrusted.is_root() else untrusted.owner_of)(state_dir) == os.getuid()
    return False


def all_users() -> set[int]:
    """A directory service may list only some."""
    return {user.pw_uid for user in pwd.getpwall()}


def user_name(uid: int) -> str:
    with suppress(KeyError):
        return pwd.getpwuid(uid).pw_name
    return str(uid)


def link_directories(uid: int) -> list[Path]:
    """Where that user's jobs are remembered. Another user's XDG_STATE_HOME cannot be known."""
    if uid == os.getuid():
        return [_links()]
    with suppress(KeyError):
        return [Path(pwd.getpwuid(uid).pw_dir, ".local/state/torchpass/jobs")]
    return []


def users_directory() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "torchpass"


def _places(job: str) -> Iterator[Place]:
    yield Path(job), None
    if os.sep not in job:
        yield _links() / job, None
        yield Path(DEFAULT_PARENT, job), None
    if re.fullmatch(r"[0-9]+(_[0-9]+)?", job):
        listed = []
        with suppress(SchedulerError):
            # An array's own id lists all of its tasks.
            listed = [
                each for each in list_jobs(f"--jobs={job}", "--states=all") if each.id == job or "_" in job
            ]
        for each in listed:
            yield from places_of(each)
        if not listed and untrusted.is_root():  # Slurm has forgotten it.
            yield from _remembered_by_anyone(job)


def _remembered_by_anyone(job: str) -> Iterator[Place]:
    for uid in sorted(all_users()):
        for directory in link_directories(uid):
            with suppress(OSError):
                if untrusted.describe(directory, job):
                    yield directory / job, uid


def _links() -> Path:
    return users_directory() / "jobs"
