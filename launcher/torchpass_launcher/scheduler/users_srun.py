"""Whether the user's own `srun` lives on when a task ends, as one must before its node is released."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

import psutil

from torchpass_launcher.scheduler import commands
from torchpass_launcher.scheduler.interface import SchedulerError


def exit_hazard(env: Mapping[str, str]) -> str | None:
    """Empty if the step would live on. None on any node but srun's own, which alone sees its arguments."""
    arguments = _srun_arguments(env)
    if not arguments:
        return None
    wait = wait_option(arguments) or env.get("SLURM_WAIT") or _site_wait_time()
    if wait in (None, "0"):
        return ""
    return f"srun would end the job {wait} s after any task exits. Give it --no-kill -K0 --wait=0"


def wait_option(arguments: Sequence[str]) -> str | None:
    """The training script may have an option of the same name."""
    own = " ".join(arguments).partition("torchpass-run ")[0]
    found = re.findall(r"(?:^| )(?:-W ?|--wait[= ])(\d+)(?= |$)", own)
    return found[-1] if found else None


def _srun_arguments(env: Mapping[str, str]) -> list[str]:
    """A job may have several sruns. This step's listens on the port that its tasks are told."""
    with suppress(psutil.Error, OSError):
        for entry in psutil.net_connections("tcp"):
            port = entry.laddr.port if entry.laddr and entry.status == psutil.CONN_LISTEN else None
            if entry.pid and port and str(port) == env.get("SLURM_SRUN_COMM_PORT"):
                process = psutil.Process(entry.pid)
                if process.name() == "srun" and process.environ().get("SLURM_JOB_ID") == env["SLURM_JOB_ID"]:
                    return process.cmdline()
    return []


def _site_wait_time() -> str | None:
    with suppress(SchedulerError):
        if found := re.search(r"^WaitTime\s*=\s*(\d+)", commands.run(["scontrol", "show", "config"]), re.M):
            return found[1]
    return None
