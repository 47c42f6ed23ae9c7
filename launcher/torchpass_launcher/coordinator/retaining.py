"""Keeps the last snapshot that all ranks have, while some take none because of a write in flight."""

from torchpass_hpc.wire import messages as m
from torchpass_launcher.coordinator.job import Job
from torchpass_launcher.coordinator.node import Node


def take_report(job: Job, node: Node) -> None:
    """`node.agent_status.retains` has the last snapshot of each rank that skips them, or just did."""
    earlier, node.retains = node.retains, node.agent_status.retains
    asked = {boundary for each in job.training() for boundary in each.retains}
    generation, kept = job.snapshots.retained
    kept = kept if generation == job.generation else ()
    is_agreed = len(asked) == 1 and asked <= set(node.retains) - set(earlier)
    if not asked:
        wanted: tuple[m.Boundary, ...] = ()
    elif not kept or min(asked) < kept[0] or (is_agreed and min(asked) != kept[0]):
        wanted = (min(asked), *kept[:1])
    else:
        wanted = kept  # A later one may fall in the time when another rank took none.
    job.snapshots.retained = job.generation, wanted
    is_for_all = wanted != kept or not wanted
    receivers = job.present() if is_for_all else [node]  # A spare may hold copies.
    job.send(receivers, m.Retained(wanted, tuple(sorted(asked))))
