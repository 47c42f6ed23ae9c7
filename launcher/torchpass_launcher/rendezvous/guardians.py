"""Chooses the node to which each training node sends copies of its snapshots."""

from torchpass_launcher.rendezvous import protocol as p
from torchpass_launcher.rendezvous.job import Job


def assign(job: Job) -> None:
    """The next in a ring; for a lone training node, a spare."""
    training = job.training()
    ring = [*training[1:], *training[:1]] if len(training) > 1 else [next(iter(job.spares()), None)]
    for node, guardian in zip(training, ring, strict=False):
        addresses = guardian.addresses if guardian else ()
        if addresses != node.guardian:
            node.guardian = addresses
            job.send([node], p.Guard(addresses))
