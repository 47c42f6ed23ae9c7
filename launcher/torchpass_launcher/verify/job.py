"""Turns the user's command line into that of a job which can rehearse every fault, and harm nothing."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from torchpass_hpc.wire import guard_library
from torchpass_launcher.agent.launch_comparison import command_checksum
from torchpass_launcher.config import command_line
from torchpass_launcher.config.command_line import CommandLine
from torchpass_launcher.config.loader import load
from torchpass_launcher.config.settings import Settings
from torchpass_launcher.errors import UsageError
from torchpass_launcher.launch.layout import lay_out
from torchpass_launcher.report.record import Record
from torchpass_launcher.report.registry import DEFAULT_PARENT, running
from torchpass_launcher.scheduler.allocation import Allocation
from torchpass_launcher.statedir.launch_dir import LaunchDir
from torchpass_launcher.verify.workspace import Place
from torchpass_launcher.wording import count

_DROPPED = dict.fromkeys(("resume", "chain", "log-dir", "state-dir", "site-config"), True)
"""Each run begins at the script's first line, and keeps its record in a folder of its own."""
_SETTINGS = {
    "monitoring.hook": None,
    "monitoring.metrics_directory": None,
    "recovery.cold_restart": "never",
    "snapshots.directory": None,
    "spares.partition": None,
}
"""A rehearsal alerts nobody, starts nothing over, and asks the queue for nothing."""


@dataclass(frozen=True)
class Job:
    options: list[str]
    script: list[str]
    """With its arguments."""
    nodes: int
    """How many train."""
    place: Place
    settings: dict[str, dict[str, Any]]
    environment: dict[str, str]
    parent: Path
    """Of the workspace."""
    directory: Path | None = None
    """In which it runs, if not in the working directory."""
    is_private: bool = False
    """Whether it writes only where no other verify can."""


def take_flags(argv: Sequence[str], wanted: Mapping[str, bool]) -> tuple[dict[str, str], list[str]]:
    """Takes them from before the script's name. `wanted` says of each whether it has a value."""
    found: dict[str, str] = {}
    words, kept = list(argv), list[str]()
    while words:
        word = words.pop(0)
        flag, equals, value = word.partition("=")
        name = flag[2:].replace("_", "-")
        if not (flag.startswith("--") and name in wanted and _takes_flag(kept)):
            kept.append(word)
        elif wanted[name] and not (equals or words):
            raise UsageError(f"{flag} needs a value.")
        else:
            found[name] = words.pop(0) if wanted[name] and not equals else value
    return found, kept


def prepare(argv: Sequence[str], env: Mapping[str, str]) -> Job:
    given = command_line.parse(argv, env)
    words = take_flags(argv, _DROPPED)[1]
    script = [given.script, *given.script_args]
    options = [*words[: -len(script)]]
    options = [*(options[:-1] if options[-1:] == ["--"] else options), "--max-restarts=0"]
    _check_interpreter(env)
    _check_is_not_running(given)
    loaded = load(given.site_config, env)
    settings = msgspec.to_builtins(loaded.settings)
    for key in _SETTINGS.keys() - loaded.locks.keys():
        section, name = key.split(".")
        settings[section][name] = _SETTINGS[key]
    # A tracker would show six runs that never were.
    environment = {**env, "PYTHONDONTWRITEBYTECODE": "1"}
    if env.get("WANDB_MODE") != "disabled":
        environment["WANDB_MODE"] = "offline"
    allocation = _allocation(env)
    if allocation and len(allocation.job_nodes) > 1 and not (given.standalone or allocation.step):
        if given.nnodes is None and not given.spares and not _spares(given, loaded.settings, allocation, env):
            options.append("--spares=1")
        command = command_line.parse([*options, *script], env)
        if not (spares := _spares(command, loaded.settings, allocation, env)):
            raise UsageError(
                f"all {count(len(allocation.job_nodes), 'node')} of job {allocation.job_id} would train, and "
                "verify needs a spare. Ask for one node more, or lower --nnodes."
            )
        nodes, place = len(allocation.job_nodes) - spares, Place(True, given.srun_args)
    else:
        _check_this_machine(allocation, env)
        options += ["--standalone", "--spares=1"]
        nodes, place = (given.nnodes or (1, 1))[0], Place()
        if allocation and len(allocation.job_nodes) > 1:  # The launcher would look for its spare among those.
            del environment["SLURM_JOB_ID"]
    return Job(options, script, nodes, place, settings, environment, Path(given.state_dir or DEFAULT_PARENT))


def _takes_flag(words: list[str]) -> bool:
    """Whether a flag could follow, which it cannot as a value or after the script's name."""
    try:
        command = command_line.parse([*words, "SCRIPT"], {})
    except UsageError:
        return False
    return (command.script, command.script_args) == ("SCRIPT", []) and "--" not in words[-1:]


def _allocation(env: Mapping[str, str]) -> Allocation | None:
    allocation = Allocation.from_environment(env)
    if allocation and allocation.step and allocation.step.tasks > 1:
        raise UsageError(
            f"srun has started verify {allocation.step.tasks} times. Run it without srun: it starts its own."
        )
    return allocation


def _spares(command: CommandLine, settings: Settings, allocation: Allocation, env: Mapping[str, str]) -> int:
    return len(allocation.job_nodes) - lay_out(command, settings, allocation, env).slots


def _check_is_not_running(command: CommandLine) -> None:
    """To put the files back would also take back what that job has written to them meanwhile."""
    for run in running():
        for folder, launch in LaunchDir.oldest_first(run.state_dir).items():
            is_same = launch.traits.command == command_checksum(command) and folder.id in run.marks("launch")
            if is_same and Record(run.state_dir).is_running:
                raise UsageError(
                    f"job {launch.job_id} is running this same command here, and would lose what it writes "
                    "during the rehearsal. Wait for it, or give the script another folder for its output."
                )


def _check_interpreter(env: Mapping[str, str]) -> None:
    """Without the library, a worker would change files unguarded."""
    if python := env.get("PYTHON_EXEC"):
        with suppress(OSError):
            if not subprocess.run([python, "-c", "import torchpass_hpc"], capture_output=True).returncode:
                return
        raise UsageError(
            f"PYTHON_EXEC names {python}, which cannot import torchpass_hpc. Install it there, or unset that."
        )


def _check_this_machine(allocation: Allocation | None, env: Mapping[str, str]) -> None:
    if allocation and "SLURMD_NODENAME" not in env:
        raise UsageError(
            f"{os.uname().nodename} is not a node of job {allocation.job_id}, and verify would train on it. "
            "Put `srun --nodes=1 --ntasks=1` before the command."
        )
    if not guard_library.build():
        raise UsageError(
            "the write guard is not built, so verify could not put your files back. "
            "Install torchpass-hpc where it finds a C compiler."
        )
