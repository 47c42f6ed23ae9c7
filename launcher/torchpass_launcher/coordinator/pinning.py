"""Keeps the snapshot from before the script's signal handler ran, for as long as its effect may last.

Later ones may hold a request to stop, which a requeued job would obey. They serve for recoveries in this job.
"""

from torchpass_hpc.wire import messages as m
from torchpass_launcher.coordinator.concerns import Pin
from torchpass_launcher.coordinator.job import Job
from torchpass_launcher.coordinator.node import Node


def take_report(job: Job, node: Node, boundary: m.Boundary | None) -> None:
    """`boundary` is the node's last before a handler ran, or None once that no longer matters."""
    if boundary is None:
        if job.snapshots.pin:
            job.snapshots.pin.nodes.discard(node.name)
            if not job.snapshots.pin.nodes:
                release(job)
        return
    if not job.snapshots.pin or boundary < job.snapshots.pin.boundary:
        job.snapshots.pin = Pin(boundary, job.now, job.snapshots.pin.nodes if job.snapshots.pin else set())
        job.send(job.present(), m.Pin(boundary))
    job.snapshots.pin.nodes.add(node.name)


def review(job: Job) -> None:
    """A node that has gone withdraws nothing."""
    if job.snapshots.pin and job.now > job.snapshots.pin.since + m.LONGEST_PIN:
        release(job)


def release(job: Job) -> None:
    if job.snapshots.pin:
        job.snapshots.pin = None
        job.send(job.present(), m.Pin(None))
