"""The phrases that the log is made of."""

from torchpass_launcher.coordinator.job import Fault
from torchpass_launcher.coordinator.node import Node
from torchpass_launcher.protocol.findings import Finding
from torchpass_launcher.protocol.messages import Exit, Slot
from torchpass_launcher.protocol.scheduler import NodeFlag
from torchpass_launcher.wording import signal_name

_FLAGS = {
    "drain": "is draining",
    "fail": "is marked as failing",
    "reboot": "is to be rebooted",
    "maintenance": "is reserved for maintenance",
    "down": "is marked as down",
    "expiry": "is near its spare job's time limit",
}


def ranks(slot: Slot) -> str:
    return f"rank {slot.first_rank}" if slot.nproc == 1 else f"ranks {slot.first_rank}-{slot.ranks[-1]}"


def flag(node: str, flagged: NodeFlag) -> str:
    return f"{node} {_FLAGS[flagged.kind]}" + (f' ("{flagged.reason}")' if flagged.reason else "")


def why_leaving(node: Node) -> str:
    if node.flag:
        return flag(node.name, node.flag)
    if node.terminated:
        return f"{node.name} got {signal_name(node.terminated[0])}"
    if node.worst_finding:
        return sickness(node.name, node.worst_finding)
    return f"{node.name} was asked to migrate"


def sickness(node: str, finding: Finding) -> str:
    return f"{node} is unhealthy ({finding.text})"


def trigger(node: Node) -> str:
    if node.flag:
        return node.flag.kind
    return "signal" if node.terminated else "health" if node.worst_finding else "migrate"


def ending(exit: Exit) -> str:
    if exit.status < 0:
        return f"rank {exit.rank} was killed by {signal_name(-exit.status)}"
    return f"rank {exit.rank} exited with status {exit.status}"


def fault(fault: Fault) -> str:
    if fault.is_sick:
        return f"on {fault.node}, {fault.text}"
    if fault.kind == "lost":
        return f"{fault.node} is lost"
    return f"rank {fault.rank} on {fault.node} has failed: {fault.text.splitlines()[0][:300]}"
