"""Starts a silent node's replacement before the timeout confirms that the node is lost.

As in an announced move, it only runs the set-up: nothing is touched that the job trains with.
"""

import signal
from dataclasses import dataclass

from torchpass_hpc.wire import messages as m
from torchpass_launcher.coordinator import describe, membership, workers
from torchpass_launcher.coordinator.job import Job
from torchpass_launcher.coordinator.node import Node
from torchpass_launcher.coordinator.procedure import Attempt, AttemptFailed, Interrupted, Procedure
from torchpass_launcher.protocol import messages as p


@dataclass(frozen=True)
class Speculation:
    spare: Node
    slot: p.Slot
    store: m.Address
    """On the spare, since a halt closes those of all other nodes."""
    attempt: Attempt
    halt_number: int
    """Kept free for the halt, which has to come before that attempt."""

    def is_of_use(self, job: Job) -> bool:
        has_failed = self.spare.refused_in == self.attempt.number
        is_only_loss = all(fault.kind == "lost" or not fault.is_certain for fault in job.faults)
        return is_only_loss and not has_failed and job.fill_vacancies() == {self.slot: self.spare}


def pick_suspect(job: Job) -> tuple[Node, Node] | None:
    """The suspect and its spare. Once for each silence, and not if several nodes are silent."""
    silent = membership.out_of_contact(job)
    if len(silent) != 1 or job.snapshots.stale_slots or job.first_finish or job.protection().level != "live":
        return None
    node = silent[0]
    if job.setup.not_alone or not (node.slot and node.backup_peer) or node.suspected_since == node.heard_at:
        return None
    spare = next(iter(job.spares(node)), None)
    # A backup peer has to be halted with the others, so that its copies stand still.
    if not spare or spare.has_workers or spare.addresses in (each.backup_peer for each in job.training()):
        return None
    return node, spare


def prepare(job: Job, node: Node, spare: Node) -> Procedure[Speculation | None]:
    """Returns when the node is lost, or with None when the spare is to stop again."""
    slot, backup_peer, timeout = node.slot, node.backup_peer, job.settings.heartbeat.timeout
    assert slot and backup_peer
    node.suspected_since, speculation = node.heard_at, None
    halt_number, attempt = job.begin_attempt(), Attempt(job, [spare], yields=True)
    reason = (
        f"{node.name} is silent: preparing {spare.name} to take {describe.ranks(slot)}, should it be lost"
    )
    job.note("node_suspected", reason, node=node.name, to=spare.name)
    try:
        store = yield from workers.open_store(attempt, spare)
        records = tuple(p.Source(p.BlobKey(rank, None), None, backup_peer) for rank in slot.ranks)
        job.send([spare], p.Fetch(attempt.number, records))
        yield from attempt.gather([spare], p.Fetched, timeout, "fetch the set-up records")
        workers.start(attempt, {spare.name: slot.ranks}, store, "live", {spare.name: slot})
        speculation = Speculation(spare, slot, store, attempt, halt_number)
        while node.heard_at == node.suspected_since:
            yield from attempt.next_reply()
        why = f"{node.name} is heard again"
    except AttemptFailed as error:
        if speculation and node.is_gone and isinstance(error, Interrupted):
            attempt.yields = False
            return speculation
        why = str(error)
    job.send([spare], m.Cancel(attempt.number))
    workers.order_stop(job, [spare] if spare.has_workers else [], signal.SIGKILL)
    job.note("suspicion_dropped", f"{spare.name} stays a spare: {why}", node=node.name, to=spare.name)
    return None
