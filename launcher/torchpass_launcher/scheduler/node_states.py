"""What Slurm says of nodes, as its commands print it."""

import re
import time
from collections.abc import Sequence

import msgspec

from torchpass_launcher.scheduler import commands
from torchpass_launcher.scheduler.jobs import read_hostlist
from torchpass_launcher.wording import encodable

NEVER = 2**53
"""The start of a floating reservation, which keeps its distance from the present."""

_RESERVATION = re.compile(
    r"^ReservationName=(?P<name>.*?) StartTime=(?P<start>\d+) EndTime=(?P<end>\d+) "
    r".*?\bNodes=(?P<nodes>\S*) .*?\bFlags=(?P<flags>\S*)",
    re.MULTILINE,
)


class NodeState(msgspec.Struct, frozen=True):
    state: str
    """The base state and the flags, such as `mixed+drain`."""
    reason: str = ""

    @property
    def words(self) -> list[str]:
        return re.findall(r"\w+", self.state.lower())


class Maintenance(msgspec.Struct, frozen=True):
    name: str
    start: int
    nodes: frozenset[str]


class NodeStates(msgspec.Struct, frozen=True):
    nodes: dict[str, NodeState]
    maintenance: list[Maintenance]


def ask_sinfo(nodes: Sequence[str] | None) -> dict[str, NodeState]:
    """None for the whole cluster."""
    sinfo = ["sinfo", "--Node", *([] if nodes is None else [f"--nodes={','.join(nodes)}"])]
    return {
        node: NodeState(state, "" if reason == "none" else encodable(reason))
        for node, state, reason in commands.table(sinfo, ["NodeList", "StateComplete", "Reason"])
    }


def read_maintenance() -> list[Maintenance]:
    found = []
    for match in _RESERVATION.finditer(commands.run(["scontrol", "--oneliner", "show", "reservation"])):
        flags = match["flags"].split(",")
        if "MAINT" in flags and int(match["end"]) > time.time():
            start = NEVER if "TIME_FLOAT" in flags else int(match["start"])
            nodes = frozenset(read_hostlist(match["nodes"]))
            found.append(Maintenance(encodable(match["name"]), start, nodes))
    return found
