"""What `torchpass status` shows. These fields are its JSON."""

from msgspec import Struct

from torchpass_launcher.protocol.status import NodeStatus, Survivability
from torchpass_launcher.report.record import Record, State
from torchpass_launcher.report.summary import InterruptionLine, line_of

VERSION = 1


class Overview(Struct, frozen=True, kw_only=True):
    version: int = VERSION
    job: str
    state_dir: str
    state: State
    is_stale: bool
    exit_status: int | None
    reason: str | None
    started: float | None
    updated: float | None
    coordinator: str | None
    step: int | None
    step_began: float | None
    steps_per_second: float | None
    nodes: tuple[NodeStatus, ...]
    survives: Survivability | None
    interruptions: int
    downtime_seconds: float
    last_interruption: InterruptionLine | None


def overview_of(record: Record) -> Overview:
    history, status, ending = record.history, record.status, record.ending
    booked = [each for each in history.interruptions if each.outcome != "cancelled"]
    curve = history.curve
    step_began, step = curve[-1] if curve else (None, None)
    if status and status.step is not None:
        step_began, step = status.step_began, status.step
    return Overview(
        job=record.job,
        state_dir=str(record.state_dir),
        state=record.state,
        is_stale=record.state == "stale",
        exit_status=ending.status if ending else None,
        reason=ending.reason if ending else None,
        started=history.began if history.launch else None,
        updated=record.updated or None,
        coordinator=status.coordinator if status else None,
        step=step,
        step_began=step_began,
        steps_per_second=status.steps_per_second if status else None,
        nodes=_nodes(record),
        survives=status.survives if status and record.is_running else None,
        interruptions=len(booked),
        downtime_seconds=round(sum(each.downtime for each in history.interruptions), 4),
        last_interruption=line_of(booked[-1]) if booked else None,
    )


def _nodes(record: Record) -> tuple[NodeStatus, ...]:
    """Of a node that has gone, the events know more than a coordinator that came after it."""
    told = {
        name: NodeStatus(name, member.role, member.ranks, "unknown", member.note)
        for name, member in record.history.timeline.members.items()
    }
    if not record.status:
        return tuple(told.values())
    gone = {name: node for name, node in told.items() if node.role in ("lost", "released")}
    if not record.status.survives:  # It has not formed, so those are another launch's.
        gone = {}
    nodes = {node.name: node for node in record.status.nodes}
    return tuple((nodes | gone).values())
