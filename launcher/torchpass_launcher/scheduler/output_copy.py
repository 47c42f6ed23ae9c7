"""Keeps the job's output over a requeue that comes without warning.

Slurm empties the files before any process of the next run starts. So they are copied to the state directory
as they grow, and the next run puts the copies beside them.
"""

import hashlib
import os
import shutil
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from torchpass_launcher.protocol.scheduler import SchedulerError
from torchpass_launcher.scheduler import job_control, output_files
from torchpass_launcher.scheduler.output_files import OutputFile

_FOLDER = "output"
_INTERVAL = 0.5
_SLURM_INTERVAL = 60.0
_LAST_COPY = 2.0
_CHUNK = 2**20


class OutputCopy:
    """Works on a thread of its own. Several processes may copy one file, since each byte has one place."""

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
        files, restart = self._find_files(), output_files.restart_count(self._env)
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
                files = output_files.emptied_by_requeue(job_id, self._env)
                return (
                    set(files) if files and job_control.read_facts(job_id, self._env).can_requeue else set()
                )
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
