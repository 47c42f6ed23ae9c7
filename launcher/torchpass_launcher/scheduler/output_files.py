"""The batch job's output files, which Slurm empties at the start of each run unless it appends to them."""

import hashlib
import os
import re
import shutil
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from torchpass_launcher.console import announcement
from torchpass_launcher.protocol.scheduler import SchedulerError
from torchpass_launcher.scheduler import commands
from torchpass_launcher.scheduler.jobs import read_facts, read_job, read_row

_COLUMNS = ["BatchFlag", "ArrayJobID", "ArrayTaskID", "BatchHost", "UserName", "Name"]
_NO_TASK = "4294967294"
_WIDEST = 10

_FOLDER = "output"
_INTERVAL = 0.5
_SLURM_INTERVAL = 60.0
_LAST_COPY = 2.0
_CHUNK = 2**20


@dataclass(frozen=True)
class OutputFile:
    """Standard output or standard error of one run of a job."""

    pattern: str
    """As sbatch takes it, with %j and the like."""
    path: Path
    job_id: str

    def earlier(self, restart: int) -> Path:
        """Where the output of the run before that restart is kept."""
        return Path(f"{self.path}{self._label()}.before-restart{restart}")

    def suffixed(self, restart: int) -> "OutputFile":
        """The file for the run after that restart."""
        pattern, path = (re.sub(r"\.restart\d+$", "", str(name)) for name in (self.pattern, self.path))
        suffix = f"{self._label()}.restart{restart}"
        return OutputFile(pattern + suffix, Path(path + suffix), self.job_id)

    def _label(self) -> str:
        """Jobs that share a name such as train.log must not overwrite each other's further files."""
        return "" if re.search(rf"(?<!\d)0*{self.job_id}(?!\d)", self.path.name) else f".{self.job_id}"


def restart_count(env: Mapping[str, str]) -> int:
    return int(env.get("SLURM_RESTART_COUNT") or 0)


def read_files(job_id: str, env: Mapping[str, str]) -> list[OutputFile]:
    """Standard output, then standard error. Empty unless it is a batch job."""
    batch_flag, array_id, task, host, user, name = read_row(job_id, _COLUMNS)
    if batch_flag == "0":
        return []
    is_array = task.isdecimal()
    number = task if is_array else _NO_TASK
    values = {"A": array_id, "a": number, "b": number[-1], "J": job_id, "j": job_id, "N": host}
    values |= {"n": "0", "r": str(restart_count(env)), "s": "batch", "t": "0", "u": user, "x": name}
    directory, files = read_job(job_id).work_dir, list[OutputFile]()
    default = str(directory / ("slurm-%A_%a.out" if is_array else "slurm-%j.out"))
    for column in ("STDOUT", "STDERR"):
        (pattern,) = read_row(job_id, [column])
        # For a file that the user has not named, squeue makes a name up, and a wrong one in an array.
        if pattern in ("", "N/A", "(null)", str(directory / f"slurm-{job_id}.out")):
            pattern = files[0].pattern if files else default
        files.append(OutputFile(pattern, directory / expand(pattern, values), job_id))
    return files


def expand(pattern: str, values: Mapping[str, str]) -> str:
    """By the rules under "filename pattern" in sbatch(1)."""
    if "\\" in pattern:
        return re.sub(r"\\(.?)", r"\1", pattern)

    def value_of(match: re.Match[str]) -> str:
        width, letter = match.groups()
        if letter not in values:
            return "%" if match[0] == "%%" else match[0]
        return values[letter].zfill(0 if letter in "Nsux" else min(int(width or 0), _WIDEST))

    return re.sub(r"%(\d*)(.)", value_of, pattern)


def emptied_by_requeue(job_id: str, env: Mapping[str, str]) -> list[OutputFile]:
    """As `read_files`, but empty if Slurm appends."""
    mode = env.get("SLURM_OPEN_MODE")
    if not mode:
        mode = "a" if commands.site_config().get("JobFileAppend", "").lower() in ("1", "yes") else "t"
    return [] if mode.startswith("a") else read_files(job_id, env)


def redirect_next_run(selector: str, files: list[OutputFile], restart: int) -> list[OutputFile]:
    """Returns the next run's files. Slurm takes new names only between two runs, and may refuse them."""
    if not files:
        return []
    output, errors = files
    new_output, new_errors = (_redirect(selector, "stdout", output, restart), errors)
    if errors.path != output.path:
        new_errors = _redirect(selector, "stderr", errors, restart)
    elif new_output != output:
        # Standard error follows by itself, unless the user has named the same file twice.
        with suppress(SchedulerError):
            if read_row(output.job_id, ["STDERR"]) != [errors.pattern]:
                return [new_output, new_output]
        new_errors = _redirect(selector, "stderr", errors, restart)
        if new_errors == errors:
            with suppress(SchedulerError):
                commands.run(["scontrol", "update", f"jobid={selector}", f"stdout={output.pattern}"])
                new_output = output
    return [new_output, new_errors]


def keep(files: list[OutputFile], next_files: list[OutputFile], restart: int) -> None:
    """Ends each file with the name of the next, and renames those that the next run would empty."""
    reused = {each.path for each in next_files}
    for file, following in {
        old.path: (old, new) for old, new in zip(files, next_files, strict=True)
    }.values():
        with suppress(OSError):
            append_line(file, announcement(f"the job's next run writes to {following.path}"))
        with suppress(OSError):
            if file.path in reused and file.path.is_file():
                file.path.resolve().rename(file.earlier(restart))


def append_line(file: OutputFile, line: str) -> None:
    if file.path.is_file():
        with open(file.path, "ab") as stream:
            stream.write(line.encode() + b"\n")


def _redirect(selector: str, stream: str, file: OutputFile, restart: int) -> OutputFile:
    if file.path != Path(os.devnull):
        following = file.suffixed(restart)
        with suppress(SchedulerError):
            commands.run(["scontrol", "update", f"jobid={selector}", f"{stream}={following.pattern}"])
            return following
    return file


class OutputCopy:
    """Keeps the output over a requeue without warning, after which no process runs before Slurm empties it.

    Its own thread copies them to the state directory as they grow, and the next run puts the copies beside
    them. Several processes may copy one file, since each byte has one place.
    """

    def __init__(self, state_dir: Path, env: Mapping[str, str]) -> None:
        self._folder = state_dir / _FOLDER
        self._env = dict(env)
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def start(self) -> None:
        if self._env.get("SLURM_JOB_ID"):
            self._thread.start()

    def close(self) -> None:
        self._is_closed.set()
        if self._thread.is_alive():
            self._thread.join(_LAST_COPY)

    def _run(self) -> None:
        files, restart = self._find_files(), restart_count(self._env)
        for file in files:
            for earlier in range(restart):
                with suppress(OSError):
                    _put_beside(self._copy_of(file, earlier), file.earlier(earlier + 1), file.path)
        is_last = False
        while files and not is_last:
            is_last = self._is_closed.wait(_INTERVAL)
            for file in files:
                with suppress(OSError):
                    _catch_up(file.path, self._copy_of(file, restart))

    def _find_files(self) -> set[OutputFile]:
        job_id = self._env["SLURM_JOB_ID"]
        while True:
            with suppress(SchedulerError):
                files = emptied_by_requeue(job_id, self._env)
                return set(files) if files and read_facts(job_id, self._env).can_requeue else set()
            if self._is_closed.wait(_SLURM_INTERVAL):
                return set()

    def _copy_of(self, file: OutputFile, restart: int) -> Path:
        key = hashlib.sha256(os.fsencode(file.path)).hexdigest()[:12]
        return self._folder / f"{file.job_id}.{restart}.{key}"


def _catch_up(source: Path, copy: Path) -> None:
    if not source.is_file():
        return
    copy.parent.mkdir(mode=0o700, exist_ok=True)
    with open(source, "rb") as file, open(os.open(copy, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as target:
        file.seek(target.seek(0, os.SEEK_END))
        shutil.copyfileobj(file, target, _CHUNK)


def _put_beside(copy: Path, kept: Path, original: Path) -> None:
    """The run may have renamed the file itself, or another launch may have had a longer copy."""
    if copy.stat().st_size > (kept.stat().st_size if kept.exists() else 0):
        shutil.copymode(original, copy)
        shutil.move(copy, kept)
    copy.unlink(missing_ok=True)
