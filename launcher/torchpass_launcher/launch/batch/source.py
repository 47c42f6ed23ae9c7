"""Gets the text of the scripts that have started this launcher."""

import itertools
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache

import psutil

from torchpass_launcher.errors import UsageError
from torchpass_launcher.launch.batch.counts import read_shell_script
from torchpass_launcher.launch.batch.programs import read_text
from torchpass_launcher.protocol.scheduler import SchedulerError
from torchpass_launcher.scheduler.jobs import read_batch_script, read_job

VARIABLE = "TORCHPASS_BATCH_SCRIPT"
_MAKEFILES = ("GNUmakefile", "makefile", "Makefile")
_STARTERS = ("salloc", "slurmstepd")
_SHELLS_SCRIPT = 255
"""The descriptor on which bash keeps its script open."""


@cache
def selector(job_id: str) -> str:
    """Under a user's srun every node comes here, so Slurm is asked only about a job array."""
    return read_job(job_id).selector if "SLURM_ARRAY_JOB_ID" in os.environ else job_id


@cache
def batch_script(job_id: str) -> str:
    """As any node can get it: from Slurm, or from the file that the user names. Otherwise empty."""
    with suppress(SchedulerError):
        if script := read_batch_script(selector(job_id)):
            return script
    if not (path := os.environ.get(VARIABLE)):
        return ""
    if not (named := read_text(os.path.join(os.environ.get("SLURM_SUBMIT_DIR", ""), path))):
        raise UsageError(f"{VARIABLE} is {path}, which cannot be read here. Give the batch script's path.")
    return named


def running_batch_script(job_id: str) -> str:
    """Only the batch host has it. A container may hide slurmd's folder, and still show the shell's file."""
    ending = f"/job{int(job_id):05}/slurm_script"
    for process in psutil.process_iter(["cmdline"]):
        for path in (word for word in process.info["cmdline"] or () if word.endswith(ending)):
            if script := read_text(path) or read_text(f"/proc/{process.pid}/fd/{_SHELLS_SCRIPT}"):
                return script
    return ""


def parent_script() -> str:
    """The shell script that this process runs under, if there is one."""
    for directory, program, words in _parents():
        if program.endswith("sh") and words and not words[0].startswith("-"):
            return read_shell_script(os.path.join(directory, words[0])) or ""
    return ""


def parent_programs() -> Iterator[tuple[str, str]]:
    """The path and text of each makefile, Python, Perl or Ruby program that this process runs under."""
    for directory, program, words in _parents():
        if program.endswith("make"):
            names = words[words.index("-f") + 1 :][:1] if "-f" in words else list(_MAKEFILES)
        elif program.startswith(("python", "perl", "ruby")):
            names = [word for word in words if not word.startswith("-")][:1]
        else:
            continue
        for path in (os.path.join(directory, name) for name in names):
            if text := read_text(path):
                yield path, text


def parent_commands() -> Iterator[str]:
    """The text after each `sh -c` that this process runs under. salloc still has it if its shell is gone."""
    with suppress(psutil.Error):
        for parent in psutil.Process().parents():
            words = parent.cmdline()
            for shell, flag, text in zip(words, words[1:], words[2:], strict=False):
                if shell.endswith("sh") and re.fullmatch(r"-[a-z]*c[a-z]*", flag):
                    yield text
            if parent.name() in _STARTERS:
                return


def parents() -> Iterator[psutil.Process]:
    """Those inside the job, the nearest first."""
    return itertools.takewhile(lambda each: each.name() not in _STARTERS, psutil.Process().parents())


def _parents() -> Iterator[tuple[str, str, list[str]]]:
    """Each with its directory, its program's name and its arguments."""
    with suppress(psutil.Error):
        for parent in parents():
            program, *words = parent.cmdline() or [""]
            yield parent.cwd(), os.path.basename(program), words
