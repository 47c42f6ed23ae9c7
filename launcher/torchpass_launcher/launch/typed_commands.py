"""Finds the numbers in a command that was typed into a job's shell. Any of them may come from a count."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

import psutil

from torchpass_launcher.launch.batch import source
from torchpass_launcher.launch.batch.counts import is_set_for_workers, split_arguments
from torchpass_launcher.launch.batch.launches import OURS
from torchpass_launcher.launch.batch.programs import imported_text, module_files, read_text
from torchpass_launcher.protocol.scheduler import SchedulerError
from torchpass_launcher.scheduler.allocation import Allocation
from torchpass_launcher.scheduler.jobs import read_row

CHECKED = "TORCHPASS_COUNTS_CHECKED"
_NUMBER = re.compile(
    r"""(?:^-[a-zA-Z]|(?<![^\s=:,\[("']))-?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?(?![^\s,\])}"'])"""
)
_WITH_VALUE = re.compile(r"(?<!\S)(?:--rcfile|--init-file|[-+][oO]) \S+")
_NOT_FOR_TRAINING = re.compile(r"\w*SHLVL|LINES|COLUMNS|DISPLAY|LS_COLORS|(?:TORCHPASS|SLURMD?|SRUN)_\w+")


def problem(allocation: Allocation, argv: Sequence[str], nodes: int, spares: int) -> str:
    """Why the job must not start. The shell has worked the command out, so its text is gone."""
    if os.environ.get(CHECKED) == "1" or not (number := next(_numbers(allocation, argv), "")):
        return ""
    return (
        f"$SLURM_NNODES is {nodes} in this job's shell, since it counts the spares too, and {number} may "
        f"have been computed from it there. If every number suits {nodes - spares} of the {nodes} nodes, "
        f"`export {CHECKED}=1` and start again. Or put the command into a batch script, which is checked."
    )


def _numbers(allocation: Allocation, argv: Sequence[str]) -> Iterator[str]:
    line = [psutil.Process(), *_in_job(allocation.job_id)]
    shells = [place for place, each in enumerate(line) if place and _reads_commands(each)]
    training = split_arguments(list(argv))[1]
    if shells:
        typed, before = line[shells[0] - 1], line[shells[-1]].environ()
        variables = {name: text for name, text in typed.environ().items() if before.get(name) != text}
    elif allocation.step and not _is_jobs_command(allocation.job_id):  # The shell is on another host.
        typed, named = line[-1], set(re.findall(r"\w+", source.parent_script() + _source_of(training)))
        variables = {name: text for name, text in typed.environ().items() if name in named}
    else:
        return
    is_launch = typed is line[0] or OURS in map(os.path.basename, typed.cmdline())  # As behind `uv run`.
    words = training if is_launch else typed.cmdline()
    yield from (f"the argument {word}" for word in words if _NUMBER.search(word))
    for name, text in variables.items():
        if _NUMBER.search(text) and not (_NOT_FOR_TRAINING.fullmatch(name) or is_set_for_workers(name)):
            yield f"the variable {name}"


def _in_job(job_id: str) -> Iterator[psutil.Process]:
    with suppress(psutil.Error):
        for parent in source.parents():
            with suppress(psutil.Error):  # A container's starter may be root's.
                if parent.environ().get("SLURM_JOB_ID") == job_id:
                    yield parent


def _reads_commands(process: psutil.Process) -> bool:
    """Whether it is a shell with neither a script nor `-c`."""
    program, *words = process.cmdline() or [""]
    return program.endswith("sh") and all(
        each.startswith("-") for each in re.sub(_WITH_VALUE, "", " ".join(words)).split()
    )


def _is_jobs_command(job_id: str) -> bool:
    """Then it was typed before there was a job to count."""
    with suppress(SchedulerError):
        return os.path.basename(read_row(job_id, ["Command"])[0].partition(" ")[0]) == OURS
    return False


def _source_of(training: list[str]) -> str:
    """With the files that its arguments name."""
    paths = [each for word in training[:1] for each in (word, *module_files(word, "."))]
    texts = {os.path.dirname(each): read_text(each) or "" for each in paths}
    named = (read_text(word.rpartition("=")[2]) or "" for word in training[1:])
    return "\n".join([*named, *(text + imported_text(text, home, home) for home, text in texts.items())])
