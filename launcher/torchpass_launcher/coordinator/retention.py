"""Which snapshots the nodes must keep beyond the latest.

The pin is the one from before the script's signal handler ran, for as long as its effect may last. Later ones
may hold a request to stop, which a requeued job would obey. They serve for recoveries in this job.
"""

from torchpass_hpc.wire import messages as m
from torchpass_launcher.coordinator.concerns import Pin
from torchpass_launcher.coordinator.job import Job
from torchpass_launcher.coordinator.node import Node


def take_pin(job: Job, node: Node, boundary: m.Boundary | None) -> None:
    """`boundary` is the node's last before a handler ran, or None once that no longer matters."""
    if boundary is None:
        if job.snapshots.pin:
            job.snapshots.pin.nodes.discard(node.name)
            if not job.snapshots.pin.nodes:
                release_pin(job)
        return
    if not job.snapshots.pin or boundary < job.snapshots.pin.boundary:
        job.snapshots.pin = Pin(boundary, job.now, job.snapshots.pin.nodes if job.snapshots.pin else set())
        job.send(job.present(), m.Pin(boundary))
    job.snapshots.pin.nodes.add(node.name)


def expire_pin(job: Job) -> None:
    """A node that has gone withdraws nothing."""
    if job.snapshots.pin and job.now > job.snapshots.pin.since + m.LONGEST_PIN:
        release_pin(job)


def release_pin(job: Job) -> None:
    if job.snapshots.pin:
        job.snapshots.pin = None
        job.send(job.present(), m.Pin(None))


def take_retained(job: Job, node: Node) -> None:
    """Keeps the last snapshot that all ranks have, while some take none because of a write in flight.

    `node.agent_status.retains` has the last snapshot of each rank that skips them, or just did.
    """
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
