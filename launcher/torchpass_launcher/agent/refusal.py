"""Says what is wrong with the input: once, though srun may have started a launcher on every node."""

import os
import sys
from collections.abc import Mapping

from torchpass_launcher.console import announcement
from torchpass_launcher.errors import UsageError
from torchpass_launcher.report.registry import users_directory

_NAMING_THE_STEP = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_SRUN_COMM_PORT")


def refuse(error: UsageError) -> None:
    if _is_first_to_speak(os.environ):
        print(announcement(str(error), "error"), file=sys.stderr)


def _is_first_to_speak(env: Mapping[str, str]) -> bool:
    """Not simply task 0, since the fault may be one node's. Without a shared home, every node speaks."""
    step, task = [env.get(name, "") for name in _NAMING_THE_STEP], env.get("SLURM_PROCID", "")
    if not all(part.isdecimal() for part in (*step, task)) or env.get("SLURM_STEP_NUM_TASKS") == "1":
        return True
    try:
        speaker = users_directory() / "refusals" / ".".join(step)
        speaker.parent.mkdir(parents=True, exist_ok=True)
        try:
            speaker.symlink_to(task)
        except FileExistsError:
            return os.readlink(speaker) == task  # A task's shell may call the launcher again.
    except (OSError, RuntimeError):
        pass
    return True
