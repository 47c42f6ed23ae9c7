"""Slurm before 23.02.2 gives no GPUs to the next run of a job that was requeued with a dead node.

The job's last node then leaves it by going DOWN, and on that path Slurm does not clear the old allocation.
"""

import re
import socket
from collections.abc import Collection

from torchpass_launcher.scheduler import commands
from torchpass_launcher.scheduler.shares import shares_in

_MENDED_IN = (23, 2, 2)
_ANSWER_TIMEOUT = 3.0
_TIMEOUTS, _MARGIN = 2, 60.0
"""Slurm pings its nodes only a few times in each SlurmdTimeout."""


def time_to_notice(selector: str) -> float:
    """How long Slurm may take to find a node dead. 0 if the job's requeue need not wait for that."""
    config = commands.site_config()
    version = tuple(map(int, re.findall(r"\d+", config["SLURM_VERSION"])))
    if version >= _MENDED_IN:
        return 0.0
    shares = shares_in(commands.run(["scontrol", "--details", "show", "job", selector]))
    has_gres = any(share.gres[:1].isalnum() for share in shares)
    timeout = int(config["SlurmdTimeout"].split()[0])
    return _TIMEOUTS * timeout + _MARGIN if has_gres and timeout else 0.0


def first_dead(nodes: Collection[str]) -> str | None:
    """A node can be lost to the job although its slurmd lives. Slurm would never find that one dead."""
    return next((node for node in nodes if not _answers(node)), None)


def _answers(node: str) -> bool:
    [(address, port), *_] = commands.table(["sinfo", "--Node", f"--nodes={node}"], ["NodeAddr", "Port"])
    try:
        socket.create_connection((address, int(port)), _ANSWER_TIMEOUT).close()
    except OSError:
        return False
    return True
