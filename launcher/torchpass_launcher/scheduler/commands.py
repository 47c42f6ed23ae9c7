"""Runs Slurm's commands so that the user's settings cannot change what they print."""

import os
import re
import secrets
import signal
import subprocess
from collections.abc import Mapping

from torchpass_launcher.protocol.scheduler import SchedulerError
from torchpass_launcher.reaping import signals_blocked

DEADLINE = 30.0  # seconds; well above Slurm's default MessageTimeout, so that its own error comes first

_SETTINGS = ("SINFO_", "SQUEUE_", "SCONTROL_", "SCANCEL_", "SLURM_CLUSTERS")
# Free text comes last in a row and may hold newlines, so rows end with ASCII's record separator.
_END_OF_ROW = "\x1e"


def run(command: list[str], cwd: str | None = None, env: Mapping[str, str] | None = None) -> str:
    """The command's output, decoded as a file name is. Raises SchedulerError if it fails or hangs."""
    if env is None:
        env = _environment()
    try:
        # Slurm signals every process of a job that it ends, just when the job must ask why.
        with signals_blocked([signal.SIGTERM]):
            result = subprocess.run(
                command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=DEADLINE
            )
    except subprocess.TimeoutExpired:
        raise SchedulerError(f"{command[0]} gave no answer in {DEADLINE:g} s") from None
    except OSError as error:
        raise SchedulerError(f"cannot run {command[0]}: {error.strerror}") from None
    if result.returncode:
        complaint = " ".join((result.stderr or result.stdout).decode(errors="replace").split())
        raise SchedulerError(f"{command[0]} failed: {complaint or f'exit status {result.returncode}'}")
    return os.fsdecode(result.stdout)


def site_config() -> dict[str, str]:
    """slurm.conf, as the controller has it."""
    return dict(re.findall(r"^(\w+) *= *(.*)", run(["scontrol", "show", "config"]), re.MULTILINE))


def start_detached(command: list[str]) -> None:
    """It outlives this process, and nothing waits for it."""
    null = subprocess.DEVNULL
    subprocess.Popen(command, cwd="/", env=_environment(), stdin=null, stdout=null, stderr=null)


def table(command: list[str], columns: list[str], is_of_others: bool = False) -> list[list[str]]:
    """Rows from sinfo or squeue, hidden partitions included. Only the last column may hold free text.

    With `is_of_others` any may, and the separators are random, so that no user's text can pass for a row.
    """
    mark = secrets.token_hex(8) if is_of_others else ""
    layout = f":|{mark},".join(columns) + f":{_END_OF_ROW}{mark}"
    output = run([*command, "--all", "--noheader", f"--Format={layout}"])
    rows = (row.split(f"|{mark}", len(columns) - 1) for row in output.split(f"{_END_OF_ROW}{mark}\n"))
    return [row for row in rows if len(row) == len(columns)]


def _environment() -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if not name.startswith(_SETTINGS)}
    # These stand for --local. Other clusters of a federation may have nodes of the same names, and to ask
    # whether there is one costs a request.
    return kept | {"SLURM_TIME_FORMAT": "%s", "SINFO_LOCAL": "1", "SQUEUE_LOCAL": "1"}
