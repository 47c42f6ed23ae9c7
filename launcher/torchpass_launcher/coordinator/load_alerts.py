"""Notices a signal that follows ranks from node to node. Its cause is then their load, and not the nodes."""

from torchpass_launcher.coordinator.job import Job
from torchpass_launcher.coordinator.node import Node
from torchpass_launcher.protocol import messages as p
from torchpass_launcher.protocol.findings import Finding

_CAUSED_BY_LOAD = ("check", "hw_slowdown", "straggler", "temperature", "temperature_trend")
_MOST_MOVES = 2
_FORGOTTEN_AFTER = 1800.0


def note(job: Job, node: Node, finding: Finding) -> None:
    """The node's ranks are to move for this."""
    if node.slot and finding.signal in _CAUSED_BY_LOAD:
        job.health.trails[node.slot.index] = p.Trail(
            node.slot.index, finding.topic, (*_left(job, node, finding), node.name)
        )
        job.health.trail_seen_at[node.slot.index] = job.now


def is_following(job: Job, node: Node, finding: Finding) -> bool:
    left = _left(job, node, finding)
    if len(left) < _MOST_MOVES or not node.slot:
        return False
    # A check that goes on failing without the ranks was the node's after all.
    if finding.signal == "check" and all(
        name in job.nodes and job.nodes[name].worst_finding for name in left[-1:]
    ):
        return False
    job.health.trail_seen_at[node.slot.index] = job.now
    if job.is_news(f"{finding.topic} follows slot {node.slot.index}"):
        reason = f"{node.name}: {finding.text}. That has followed its ranks from {' and '.join(left[-2:])}"
        job.warn("health_widespread", f"{reason}, so they stay", node=node.name, signal=finding.signal)
    return True


def _left(job: Job, node: Node, finding: Finding) -> tuple[str, ...]:
    """The nodes that these ranks have lately left for that signal."""
    trail = job.health.trails.get(node.slot.index) if node.slot else None
    if not trail or trail.topic != finding.topic:
        return ()
    if job.now > job.health.trail_seen_at.setdefault(trail.slot, job.now) + _FORGOTTEN_AFTER:
        return ()
    return trail.nodes[:-1] if trail.nodes[-1] == node.name else trail.nodes[-_MOST_MOVES:]
