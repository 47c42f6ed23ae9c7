"""Node states through pyslurm, in a child: libslurm has no deadlines, and exits when it is unhappy."""

import importlib.metadata
import re
import sys
from collections.abc import Sequence

import msgspec

from torchpass_launcher.protocol.scheduler import SchedulerError
from torchpass_launcher.scheduler import commands
from torchpass_launcher.scheduler.node_states import NodeState

_PROGRAM = """\
import sys
del sys.path[0]  # The job's working directory.
import json, pyslurm
wanted = set(sys.argv[1].split(","))
nodes = [node for node in pyslurm.Nodes.load().values() if node.name in wanted]
print(json.dumps({node.name: {"state": node.state, "reason": node.reason or ""} for node in nodes}))
"""


def installed_version() -> str | None:
    try:
        return importlib.metadata.version("pyslurm")
    except importlib.metadata.PackageNotFoundError:
        return None


def mismatch(version: str) -> str:
    """Empty if this pyslurm is the one for the cluster's release. Raises SchedulerError."""
    slurm = commands.run(["scontrol", "--version"]).strip()
    return "" if _release(version) == _release(slurm) else f"pyslurm {version} does not match {slurm}"


def ask_pyslurm(nodes: Sequence[str]) -> dict[str, NodeState]:
    output = commands.run([sys.executable, "-c", _PROGRAM, ",".join(nodes)])
    try:
        return msgspec.json.decode(output, type=dict[str, NodeState])
    except (msgspec.DecodeError, UnicodeError) as error:
        raise SchedulerError(f"cannot read its answer: {error}") from None


def _release(version: str) -> list[int]:
    """Slurm's 22.05 is pyslurm's 22.5."""
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
