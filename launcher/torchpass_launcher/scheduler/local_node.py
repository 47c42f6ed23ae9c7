"""What root's health check needs to know from Slurm about the node that it runs on."""

import os
import re
from contextlib import suppress
from itertools import pairwise

import psutil

from torchpass_launcher.scheduler import commands

_MIG_PROFILE = re.compile(r"[0-9]g\.[0-9]+gb")


def conf_of_slurmd() -> str | None:
    """The slurm.conf of the slurmd that has started this process, which does not pass it on."""
    with suppress(psutil.Error):
        for parent in psutil.Process().parents():
            if parent.name() == "slurmd" and parent.uids().real == 0:
                given = (value for option, value in pairwise(parent.cmdline()) if option == "-f")
                path = next(given, None) or parent.environ().get("SLURM_CONF")
                return path if path and os.path.isabs(path) else None
    return None


def configured_gpus(node: str) -> int:
    rows = commands.table(["sinfo", "--Node", f"--nodes={node}"], ["NodeList", "Gres"])
    return next((fewest_gpus(gres) for name, gres in rows if name == node), 0)


def fewest_gpus(gres: str) -> int:
    """The cards behind a node's Gres, such as `gpu:h100:8(S:0-1)`. All MIG instances may be on one."""
    whole, has_instances = 0, False
    for name, *rest in (entry.split(":") for entry in re.sub(r"\(.*?\)", "", gres).split(",")):
        if name == "gpu" and any(map(_MIG_PROFILE.search, rest)):
            has_instances = True
        elif name == "gpu":
            whole += int(rest[-1]) if rest and rest[-1].isdecimal() else 1
    return whole + has_instances
