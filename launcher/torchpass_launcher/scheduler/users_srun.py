"""Whether the user's own `srun` lives on when a task ends, or a node dies."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import psutil

from torchpass_launcher.protocol.scheduler import SchedulerError
from torchpass_launcher.scheduler import commands, options
from torchpass_launcher.scheduler.srun_endings import endings_of

_FIX = "Give it --no-kill -K0 --wait=0"


class Hazards(NamedTuple):
    """Each is empty if the step would live on."""

    of_exit: str | None = ""
    """None on any node but srun's own, which alone sees its arguments."""
    of_loss: str = ""


def hazards(env: Mapping[str, str]) -> Hazards:
    if not (arguments := _srun_arguments(env)):
        return Hazards(None)
    given = options.parse(arguments[1:], options.SRUN)[0]
    has_no_kill, (kills, _), (wait, _) = endings_of(given, env, _site_config())
    of_exit = "" if wait == "0" else f"srun would end the job {wait} s after any task exits. {_FIX}"
    ends_all = not has_no_kill or kills != "0"
    return Hazards(of_exit, f"srun would kill every task. {_FIX}" if ends_all else of_exit)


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


def _site_config() -> dict[str, str]:
    """The settings that are numbers."""
    with suppress(SchedulerError):
        return dict(re.findall(r"^(\w+)\s*=\s*(\d+)", commands.run(["scontrol", "show", "config"]), re.M))
    return {}
