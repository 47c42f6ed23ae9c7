"""Stores a snapshot of a healthy job, on request or before the time limit. It then trains on or requeues."""

import signal
from typing import Literal

from torchpass_hpc.wire import messages as m
from torchpass_launcher import wording
from torchpass_launcher.coordinator import events as e
from torchpass_launcher.coordinator import persist, workers
from torchpass_launcher.coordinator.concerns import StoreRequest
from torchpass_launcher.coordinator.inventory import list_snapshots
from torchpass_launcher.coordinator.job import Job
from torchpass_launcher.coordinator.procedure import (
    Attempt,
    AttemptFailed,
    Interrupted,
    Procedure,
    stop_at_boundary,
    wait_for_claims,
)
from torchpass_launcher.protocol import messages as p
from torchpass_launcher.protocol.scheduler import JobFacts

_AFTER_A_SIGNAL = 15.0
_TIME_TO_ATTACH = 60.0
_NEAR_THE_LIMIT = "the time limit is near"


def request(job: Job, occasion: str, requeue: bool, ticket: int | None = None) -> None:
    """Has a snapshot stored at the next boundary. `occasion` begins the log's lines.

    With `requeue`, the job then goes back to the queue with no step lost, and that does not count against
    recovery.max_requeues. If Slurm would not requeue it, it trains on. `ticket` is that of a waiting command.
    """
    asked = StoreRequest(occasion, "planned" if requeue else None, job.now, ticket)
    if ticket is not None or all(each.occasion != occasion for each in job.snapshots.requests):
        job.snapshots.requests.append(asked)


def is_due(job: Job) -> bool:
    return bool(job.snapshots.requests or _is_limit_near(job)) and job.is_movable()


def store(job: Job) -> Procedure[p.Outcome | None]:
    """Returns the job's ending, if it has been requeued."""
    if not job.snapshots.requests:
        return (yield from _store_before_limit(job))
    asked, obstacle = job.snapshots.requests[0], ""
    if asked.requeue:
        obstacle = _obstacle_to_requeue((yield from persist.inquire(job)))
    try:
        mark = yield from _pause_and_store(job, asked, stays_paused=bool(asked.requeue and not obstacle))
    except Interrupted:
        return None  # The request stands.
    except AttemptFailed as error:
        _answer(job, asked, 1, f"no snapshot is stored, and the job trains on: {error}")
        return None
    done = f"the snapshot of step {mark.step} is in {job.snapshots.folder}"
    if job.snapshots.pin:
        done += " (it is the last from before the script handled a signal)"
    if obstacle:
        job.warn("requeue_refused", f"{asked.occasion}, but the job trains on: {obstacle}")
        _answer(job, asked, 1, f"{done}, but the job trains on: {obstacle}")
    elif not asked.requeue:
        _answer(job, asked, 0, done)
    else:
        ending = yield from _requeue(job, asked, mark)
        _answer(job, asked, 0 if ending.ended_by == "requeue" else 1, f"{done}; {ending.reason}")
        return ending
    return None


def explain_waiting(job: Job) -> None:
    """For when the script is in no protected step loop. One that is starting gets time to come to it."""
    protection, timeout = job.protection(), job.settings.move.prepare_timeout
    is_unprotected = protection.level == "absent" and job.now >= job.started_at + _TIME_TO_ATTACH
    cause = {
        "refused": protection.reason,
        "over": "the script has left its step loop",
        "absent": "the script is not protected" if is_unprotected else "",
    }.get(protection.level, "")
    for asked in list(job.snapshots.requests):
        if cause or job.now > asked.since + timeout:
            why = cause or f"the script has not come to a step within {timeout:g} s"
            job.warn_once("snapshot_failed", f"{asked.occasion}, but no snapshot can be taken: {why}")
            _answer(job, asked, 1, f"no snapshot can be taken, and the job goes on: {why}")
    if cause and protection.level != "over" and job.spec.chain:
        job.warn_once("chain_impossible", f"--chain cannot carry this job past its time limit: {cause}")


def take_facts(job: Job, facts: JobFacts | None) -> None:
    if facts is None:
        return
    if facts.seconds_left is not None:
        # In a short job the usual lead would come at the very start. A chain does not train during it.
        longest = facts.seconds_left / (4 if job.spec.has_links_left else 2)
        job.snapshots.lead = job.snapshots.lead or min(job.settings.snapshots.time_limit_lead, longest)
        job.snapshots.save_at = job.now + facts.seconds_left - job.snapshots.lead - 1
    if job.spec.has_links_left and not (facts.can_requeue or job.is_successor):
        job.warn_once("chain_impossible", f"--chain has no effect: {_obstacle_to_requeue(facts)}")


def close(job: Job) -> None:
    for asked in list(job.snapshots.requests):
        _answer(job, asked, 1, "the job has ended or changed hands first")


def _is_limit_near(job: Job) -> bool:
    return job.snapshots.save_at is not None and job.now >= job.snapshots.save_at


def _store_before_limit(job: Job) -> Procedure[p.Outcome | None]:
    spec, snapshots = job.spec, job.snapshots
    snapshots.save_at = None
    facts = yield from persist.inquire(job)  # The limit may have been raised, or lifted.
    if facts and (facts.seconds_left is None or not _is_limit_near(job)):
        return None
    snapshots.save_at = job.now
    if job.is_troubled:
        return None
    chains = spec.has_links_left and not _obstacle_to_requeue(facts)
    # The warning of the time limit, most likely. If its effect passes, this is tried again.
    if snapshots.pin and not chains:
        yield from persist.save_pinned(job)
        snapshots.save_at = job.now + _AFTER_A_SIGNAL
        return None
    occasion = _NEAR_THE_LIMIT + (f" (requeue {spec.chained + 1} of --chain {spec.chain})" if chains else "")
    asked = StoreRequest(occasion, "chain" if chains else None, job.now)
    try:
        mark = yield from _pause_and_store(job, asked, stays_paused=chains)
    except Interrupted:
        return None
    except AttemptFailed:
        snapshots.save_at = None
        return None
    if chains:
        return (yield from _requeue(job, asked, mark))
    snapshots.save_at = job.now + _AFTER_A_SIGNAL if snapshots.pin else None
    if spec.chain and not spec.has_links_left:
        used = f"the job has been requeued {wording.count(spec.chained, 'time')}, all that --chain allows"
        job.warn_once("chain_ended", f"{used}, so it trains until its limit. {persist.way_on(job)}")
    return None


def _pause_and_store(job: Job, asked: StoreRequest, stays_paused: bool) -> Procedure[m.SnapshotId]:
    """Raises Interrupted if it is worth another try. After any failure the ranks train on."""
    attempt = Attempt(job, yields=True)
    try:
        try:
            pause = yield from stop_at_boundary(attempt, job.training(), job.settings.move.pause_timeout)
            inventory = yield from list_snapshots(attempt)
            if not (mark := inventory.to_store() if job.snapshots.pin else pause.mark):
                raise AttemptFailed("the snapshot from before the script's signal handler ran is lost")
        except AttemptFailed as error:
            if not isinstance(error, Interrupted):
                job.warn("snapshot_failed", f"{asked.occasion}, and no snapshot is written: {error}")
            raise
        is_wanted = asked.ticket is not None and not asked.requeue
        failure = yield from persist.store(job, inventory, mark, asked.occasion, is_wanted)
        if job.doubt(mark.boundary) or (stays_paused and job.is_troubled):
            raise Interrupted("something has failed, or the job has been cancelled")
        if failure:
            raise AttemptFailed(failure)
    except AttemptFailed:
        job.send(job.training(), m.Cancel(attempt.number))
        raise
    if not stays_paused:
        job.send(job.training(), m.Cancel(attempt.number))
    return mark


def _requeue(job: Job, asked: StoreRequest, mark: m.SnapshotId) -> Procedure[p.Outcome]:
    """The ranks die where they stand, so that neither a step nor a signal handler follows the snapshot."""
    assert asked.requeue
    nodes = [node for node in job.present() if node.has_workers]
    workers.order_stop(job, nodes, signal.SIGKILL)
    yield from workers.wait_until_stopped(job, nodes)
    yield from wait_for_claims(job)
    if job.stop_signal:  # A requeue would revive a job that has been cancelled.
        cause = f"stopped by {wording.signal_name(job.stop_signal)}"
        return p.Outcome(1, f"{cause}. {persist.way_on(job)}", "signal")
    reason = f"{asked.occasion}: the job goes back to the queue, to go on at step {mark.step}"
    job.log("requeue", reason, rung="requeue", step=mark.step, kind=asked.requeue)
    if refusal := (yield from persist.requeue(job, e.Requeue(kind=asked.requeue))):
        return persist.stopped(job, f"{asked.occasion}, and the job cannot be requeued ({refusal})")
    return persist.REQUEUED


def _obstacle_to_requeue(facts: JobFacts | None) -> str:
    if facts is None:
        return "Slurm does not answer"
    if facts.can_requeue:
        return ""
    if not facts.batch_host:
        return "only a batch job of Slurm's can be requeued. Submit it with sbatch"
    return "Slurm may not requeue this job. Give it `#SBATCH --requeue`, or `scontrol update` its Requeue=1"


def _answer(job: Job, asked: StoreRequest, status: Literal[0, 1], reason: str) -> None:
    job.snapshots.requests.remove(asked)
    if asked.ticket is not None:
        job.actions.append(e.Answer(asked.ticket, p.Outcome(status, reason)))
