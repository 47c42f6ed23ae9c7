"""Starts and stops the workers of whole nodes: the steps that launches, moves and recoveries share."""

import signal
from collections.abc import Collection, Mapping

from msgspec.structs import replace

from torchpass_hpc.wire import messages as m
from torchpass_launcher import wording
from torchpass_launcher.coordinator import backup_peers, budget, retention
from torchpass_launcher.coordinator import events as e
from torchpass_launcher.coordinator.job import Fault, Job, Phase
from torchpass_launcher.coordinator.node import Node
from torchpass_launcher.coordinator.procedure import (
    Attempt,
    AttemptFailed,
    Interrupted,
    PhaseTimer,
    Procedure,
    wait_for_claims,
)
from torchpass_launcher.protocol import messages as p

_STORE_TIMEOUT = 120.0
_REAPING_TIME = 60.0
_FOR_A_COLD_INTERPRETER = 20.0
_TIMES_THE_ORIGINAL = 3
_TIMES_WHILE_TRAINING = 3
"""Waiting then costs nothing, and a spare's caches may be cold."""

Pairs = list[tuple[Node, Node]]
"""Each leaver, with the node that takes its slot."""


class SetupOverdue(AttemptFailed):
    """A set-up beside running peers takes far longer than the one that all ranks ran together."""


def setup_timeout(job: Job) -> float:
    """For a replacement, while training stands still. It may be waiting for a rank that is past its own."""
    return _FOR_A_COLD_INTERPRETER + _TIMES_THE_ORIGINAL * job.setup.seconds


def wait_until_prepared(attempt: Attempt, nodes: Collection[Node], is_training: bool) -> Procedure[None]:
    job = attempt.job
    limit, began = setup_timeout(job) * (_TIMES_WHILE_TRAINING if is_training else 1), job.now
    timeout = job.settings.move.prepare_timeout
    try:
        yield from attempt.gather(nodes, m.Prepared, min(limit, timeout), "finish the set-up")
    except AttemptFailed as error:
        if type(error) is not AttemptFailed or limit >= timeout or job.now <= began + limit:
            raise
        late = wording.names(node.name for node in nodes if node.prepared_in != attempt.number)
        raise SetupOverdue(
            f"the set-up on {late} is not done after {limit:.0f} s, and took {job.setup.seconds:.1f} s "
            "with all ranks in it, so it may be waiting for another rank",
            restart_would_help=True,
        ) from None


def open_store(attempt: Attempt, node: Node) -> Procedure[m.Address]:
    """Each generation has a store of its own, beside rank 0, so that no old key is ever read."""
    attempt.job.send([node], p.OpenStore(attempt.number))
    replies = yield from attempt.gather([node], p.StoreOpened, _STORE_TIMEOUT, "open a store")
    return m.Address(replies[node.name].host or node.host, replies[node.name].port)


def start(
    attempt: Attempt,
    ranks: Mapping[str, Collection[int]],
    store: m.Address,
    origin: m.Origin,
    slots: Mapping[str, p.Slot] | None = None,
    boundary: m.Boundary | None = None,
) -> None:
    """`slots` is for nodes that do not have theirs yet."""
    job = attempt.job
    is_replacement = job.setup.is_complete or origin != "fresh"
    is_repeat = job.generation > 0 or job.spec.resume != ""
    for name, own in ranks.items():
        node = job.nodes[name]
        slot = slots[name] if slots else node.slot
        assert slot
        node.has_workers = True
        node.agent_status = replace(node.agent_status, protection=m.ProtectionReport("absent"), exits=())
        order = p.Start(
            attempt.number,
            slot,
            tuple(own),
            boundary,
            store,
            origin,
            job.restarts.count,
            is_replacement,
            is_repeat,
            is_trial=job.restarts.is_on_trial,
            setup_seconds=job.setup.seconds,
        )
        job.send([node], order)


def start_afresh(job: Job, is_trial: bool = False) -> Procedure[Attempt]:
    """All ranks run the script from the top. A trial leaves the stored snapshot as the way to go on."""
    is_news = job.generation or is_trial or (job.spec.resume and not job.restarts.has_started_over)
    job.restarts.has_started_over, job.restarts.is_on_trial = bool(job.spec.resume), is_trial
    job.has_trained |= is_trial  # Or it would have needed none.
    if is_news:
        job.renew_claim(job.next_claim(job.host))
    retention.release_pin(job)
    job.snapshots.stored = job.snapshots.stored if is_trial else None
    attempt = yield from _start_all(job, "fresh", None)
    commit(attempt, None)
    job.snapshots.stale_slots.clear()
    job.started_at = job.now
    return attempt


def restart_warm(
    job: Job, mark: m.SnapshotId, phases: PhaseTimer, overdue: SetupOverdue | None = None
) -> Procedure[Attempt]:
    """The warm restart: all ranks run the set-up, and load the snapshot that their agent holds.

    The earlier workers must be gone. `overdue` is given if that is why no live swap was made.
    """
    began, limit = job.now, setup_timeout(job)
    attempt = yield from _start_all(job, "warm", mark.boundary)
    yield from attempt.gather(job.training(), m.Restored, job.settings.move.prepare_timeout, "load the state")
    if overdue and job.now - began < limit:  # Quick with all ranks in it, so the node was not the cause.
        job.setup.not_alone = f"earlier, {overdue}"
        job.renew_claim(job.next_claim(job.host))
    phases.end("restore")
    commit(attempt, mark.boundary)
    return attempt


def swap_in(
    attempt: Attempt,
    mark: m.SnapshotId,
    phases: PhaseTimer,
    loading: list[Node],
    members: list[Node],
    connect: m.Connect,
) -> Procedure[None]:
    """The live swap, once the replacements are prepared: some nodes load the snapshot, and all connect."""
    job, timeout = attempt.job, attempt.job.settings.move.pause_timeout
    job.send(loading, m.Restore(attempt.number, mark.boundary))
    yield from attempt.gather(loading, m.Restored, timeout, "load the state")
    phases.end("restore")
    job.send(members, connect)
    yield from attempt.gather(members, m.Connected, timeout, "connect")


def _start_all(job: Job, origin: m.Origin, boundary: m.Boundary | None) -> Procedure[Attempt]:
    yield from wait_for_claims(job)
    if job.is_troubled:
        raise Interrupted("something has failed")
    attempt = Attempt(job)
    if origin == "fresh" and job.generation:
        yield from _empty_spares(attempt)
    if origin == "fresh" and (job.generation or job.spec.requeues or job.spec.resume):
        yield from _put_files_back(attempt)
    store = yield from open_store(attempt, job.training()[0])
    start(attempt, job.ranks_by_node(), store, origin, None, boundary)
    return attempt


def _put_files_back(attempt: Attempt) -> Procedure[None]:
    nodes = attempt.job.training()
    for node in nodes:
        attempt.job.send([node], p.PutFilesBack(attempt.number, is_for_all=node is nodes[0]))
    yield from attempt.gather(nodes, p.FilesPutBack, _STORE_TIMEOUT, "put files back")


def _empty_spares(attempt: Attempt) -> Procedure[None]:
    """A spare may be a backup peer. If it missed the commit, it would offer the earlier run's snapshots."""
    job = attempt.job
    pending = {node.name: node for node in job.present() if not node.slot}
    job.send(pending.values(), p.DropSnapshots(attempt.number))
    while any(not node.is_gone for node in pending.values()):
        if (heard := (yield from attempt.next_reply())) and isinstance(heard[1], p.SnapshotsListed):
            pending.pop(heard[0], None)
    yield from wait_for_claims(job)


def commit(attempt: Attempt, boundary: m.Boundary | None, is_move: bool = False) -> None:
    """The slots as they now stand are the new generation. Agents close the stores of all others."""
    job = attempt.job
    job.enter(Phase.RUNNING)
    job.generation, job.first_finish = attempt.number, None
    job.unfinished = {node.name for node in job.training()}
    job.snapshots.paused_at = None
    job.loop_ends.clear()
    keep = budget.begin_generation(job, boundary, is_move)
    backup_peers.assign(job)
    for is_member in (True, False):
        nodes = (node for node in job.present() if is_member == (node.slot is not None))
        job.send(nodes, m.Commit(attempt.number, boundary, is_member, keep, job.budget.small.is_on))


def confirm(attempt: Attempt, phases: PhaseTimer) -> Procedure[None]:
    """What fails after a commit is a new failure."""
    job = attempt.job
    attempt.yields = False
    try:
        yield from attempt.gather(job.training(), m.Resumed, job.settings.move.pause_timeout, "resume")
    except Interrupted:
        pass
    except AttemptFailed as error:
        job.faults.append(Fault(job.training()[0].name, 0, "hang", str(error)))
    phases.end("reconnect")


def reassign(pairs: Pairs) -> None:
    for leaver, spare in pairs:
        spare.slot, leaver.slot, leaver.has_left = leaver.slot, None, True
        spare.failed_attempts = leaver.failed_attempts = 0


def order_stop(job: Job, nodes: Collection[Node], signum: int) -> None:
    for node in nodes:
        job.send([node], p.StopWorkers(job.attempt, signum, not node.slot, node.is_quarantined))


def stop_all(job: Job, signum: int = signal.SIGTERM) -> Procedure[None]:
    """Nothing interrupts this. Agents kill what outlasts the grace period, so only a lost one is late."""
    nodes = [node for node in job.present() if node.has_workers]
    if signum:  # Otherwise they are about to raise their signal, which this could overtake.
        job.send(nodes, m.Cancel(job.begin_attempt()))
    order_stop(job, nodes, signum)
    yield from wait_until_stopped(job, nodes)


def wait_until_stopped(job: Job, nodes: Collection[Node]) -> Procedure[None]:
    """For all of the job's workers. Whatever went wrong with them meanwhile no longer matters."""
    yield from wait_for_exits(job, nodes)
    job.failure = None
    job.faults = [fault for fault in job.faults if fault.kind == "lost"]


def wait_for_exits(job: Job, nodes: Collection[Node]) -> Procedure[None]:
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
