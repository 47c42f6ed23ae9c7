"""Completes a small snapshot from parked survivors' live tensors, so that no finished step is redone."""

from collections.abc import Mapping

from torchpass_hpc.wire import messages as m
from torchpass_launcher.coordinator import health, replica_votes
from torchpass_launcher.coordinator.inventory import Inventory
from torchpass_launcher.coordinator.job import Fault, Job
from torchpass_launcher.coordinator.procedure import Attempt, AttemptFailed, Interrupted, Procedure
from torchpass_launcher.protocol import messages as p


def choose(inventory: Inventory, parked: Mapping[int, m.Parked]) -> tuple[m.Boundary, list[int]] | None:
    """The latest boundary of which every piece exists or can be donated, and its donors.

    None if that is a snapshot which is whole as it is, or if there is none.
    """
    whole = inventory.latest()
    for boundary in sorted({each.intact for each in parked.values() if each.intact}, reverse=True):
        donors = [rank for rank, each in parked.items() if each.intact == boundary]
        if (not whole or boundary > whole.boundary) and inventory.is_whole_with(boundary, donors):
            return boundary, donors
    return None


def is_trusted(job: Job, faults: list[Fault]) -> bool:
    """A GPU that has failed may have computed with wrong data, and passed that on in an all-reduce."""
    is_tainted = any(generation == job.generation for generation, _ in job.health.taints)
    return not (is_tainted or any(fault.kind == "device" or fault.is_sick for fault in faults))


def collect(
    job: Job, halt_number: int, boundary: m.Boundary, donors: list[int]
) -> Procedure[dict[str, tuple[p.StepInventory, ...]]]:
    """Returns what the training nodes hold afterwards. They keep the slices only if all replicas agree."""
    attempt, nodes, timeout = (
        Attempt(job, number=halt_number),
        job.training(),
        job.settings.move.pause_timeout,
    )
    chosen = set(donors)
    for name, ranks in job.ranks_by_node().items():
        job.send(
            [job.nodes[name]], p.CollectSlices(halt_number, boundary, tuple(sorted(chosen & set(ranks))))
        )
    try:
        replies = yield from attempt.gather(nodes, p.Donated, timeout, "donate their state")
    except Interrupted:
        raise
    except AttemptFailed as error:
        objection = str(error)
    else:
        fingerprints = replica_votes.merge(reply.fingerprints for reply in replies.values())
        health.compare_replicas(job, fingerprints)
        objection = "the survivors' replicas differ" if replica_votes.do_differ(fingerprints) else ""
    if objection:
        job.warn("donation_refused", f"the job goes back to its last full snapshot, since {objection}")
    job.send(nodes, p.SettleDonation(halt_number, is_accepted=not objection))
    try:
        listed = yield from attempt.gather(nodes, p.SnapshotsListed, timeout, "answer")
    except AttemptFailed as error:
        raise Interrupted(str(error)) from None  # Only another halt can tell what the nodes hold.
    return {name: reply.holdings for name, reply in listed.items()}
