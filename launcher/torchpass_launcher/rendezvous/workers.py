"""Starting and stopping the workers of whole nodes."""

import signal
from collections.abc import Collection, Mapping

from torchpass_hpc.wire import messages as m
from torchpass_launcher.rendezvous import events as e
from torchpass_launcher.rendezvous import protocol as p
from torchpass_launcher.rendezvous.job import Job, Node
from torchpass_launcher.rendezvous.waiting import Attempt, Procedure

_STORE_TIMEOUT = 120.0
_REAPING_TIME = 60.0

Pairs = list[tuple[Node, Node]]
"""Each leaver, with the node that takes its seat."""


def open_store(attempt: Attempt, node: Node) -> Procedure[m.Address]:
    """Each generation has a store of its own, beside rank 0, so that no old key is ever read."""
    attempt.job.send([node], p.OpenStore(attempt.number))
    replies = yield from attempt.gather([node], p.StoreOpened, _STORE_TIMEOUT, "open a store")
    return m.Address(replies[node.name].host or node.host, replies[node.name].port)


def start(attempt: Attempt, seats: Mapping[str, p.Seat], store: m.Address, origin: m.Origin) -> None:
    job = attempt.job
    is_replacement = job.generation > 0 or job.plan.is_requeued
    for name, seat in seats.items():
        node = job.nodes[name]
        node.has_workers, node.standing = True, p.Standing()
        job.send([node], p.Start(attempt.number, seat, store, origin, job.restarts, is_replacement))


def start_afresh(job: Job) -> Procedure[None]:
    """All ranks run the script from the top."""
    attempt = Attempt(job)
    training = job.training()
    store = yield from open_store(attempt, training[0])
    start(attempt, {node.name: node.seat for node in training if node.seat}, store, "fresh")
    commit(attempt)
    job.started_at = job.now


def commit(attempt: Attempt) -> None:
    """The seats as they now stand are the new generation. Agents close the stores of all others."""
    job = attempt.job
    job.generation = attempt.number
    job.unfinished = {node.name for node in job.training()}
    job.first_finish = None
    job.send(job.training(), m.Commit(attempt.number))


def reseat(pairs: Pairs) -> None:
    for leaver, spare in pairs:
        spare.seat, leaver.seat, leaver.has_left = leaver.seat, None, True
        spare.setbacks = leaver.setbacks = 0


def order_stop(job: Job, nodes: Collection[Node], signum: int) -> None:
    for node in nodes:
        job.send([node], p.StopWorkers(job.attempt, signum, vacate=node.has_left and not node.seat))


def stop_all(job: Job, signum: int = signal.SIGTERM) -> Procedure[None]:
    """Nothing interrupts this. Agents kill what outlasts the grace period, so only a lost one is late."""
    nodes = [node for node in job.present() if node.has_workers]
    if signum:  # Otherwise they are about to raise their signal, which this could overtake.
        job.send(nodes, m.Cancel(job.begin_attempt()))
    order_stop(job, nodes, signum)
    yield from wait_until_stopped(job, nodes)


def wait_until_stopped(job: Job, nodes: Collection[Node]) -> Procedure[None]:
    deadline = job.now + job.first.grace + _REAPING_TIME
    pending = {node.name for node in nodes if node.has_workers and not node.is_gone}
    while pending:
        event = yield
        for name in [event.node] if isinstance(event, e.Heard) else list(pending):
            if job.nodes[name].is_gone or not job.nodes[name].has_workers:
                pending.discard(name)
        if job.now > deadline:
            job.loss = job.loss or f"the workers on {min(pending)} do not stop"
            return
    job.failure = None
