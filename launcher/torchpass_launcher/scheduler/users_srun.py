"""Whether the user's own `srun` lives on when a task ends, as one must before its node is released."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

import psutil

from torchpass_launcher.scheduler import commands
from torchpass_launcher.scheduler.interface import SchedulerError


def exit_hazard(env: Mapping[str, str]) -> str:
    """Empty if nothing in sight says that the step would end. Only the batch host sees srun's arguments."""
    wait = wait_option(_srun_arguments(env["SLURM_JOB_ID"])) or env.get("SLURM_WAIT") or _site_wait_time()
    if wait in (None, "0"):
        return ""
    return f"srun would end the job {wait} s after any task exits. Give it --no-kill -K0 --wait=0"


def wait_option(arguments: Sequence[str]) -> str | None:
    found = re.findall(r"(?:^| )(?:-W ?|--wait[= ])(\d+)(?= |$)", " ".join(arguments))
    return found[-1] if found else None


def _srun_arguments(job_id: str) -> list[str]:
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.name() == "srun" and process.environ().get("SLURM_JOB_ID") == job_id:
                return process.cmdline()
    return []


def _site_wait_time() -> str | None:
    with suppress(SchedulerError):
        if found := re.search(r"^WaitTime\s*=\s*(\d+)", commands.run(["scontrol", "show", "config"]), re.M):
            return found[1]
    return None
