"""The rung at which all ranks run the script from its first line, and who may allow that.

Unless the user has, it begins as a trial: the workers change no file and print nothing until one of them is
seen to have loaded a checkpoint that this job wrote.
"""

from torchpass_hpc.wire import messages as m
from torchpass_launcher.coordinator import describe, persist, workers
from torchpass_launcher.coordinator.concerns import RetryBudget
from torchpass_launcher.coordinator.inventory import Inventory
from torchpass_launcher.coordinator.job import Job
from torchpass_launcher.coordinator.procedure import (
    Attempt,
    AttemptFailed,
    Interrupted,
    Procedure,
    wait_for_claims,
)
from torchpass_launcher.protocol import messages as p

_NOT_LOADED = "its set-up has loaded no checkpoint that this job wrote"
_HOW_TO_ALLOW = "--max-restarts N, or recovery.cold_restart: always, would start it again"


def run(job: Job, inventory: Inventory, cause: str) -> Procedure[p.Outcome | str]:
    """Returns where the script goes on from, or else how the job ends."""
    if obstacle := job.obstacle_to_cold_restart():
        return (yield from persist.store_and_stop(job, inventory, f"{cause}; {obstacle}"))
    yield from persist.store_best(job, inventory, "the job cannot go on from memory")
    yield from workers.stop_all(job)
    if job.is_troubled:
        raise Interrupted("something has failed")
    if permission := _use_permission(job):
        yield from workers.start_afresh(job)
        return f"the script starts again from its first line, {permission}"
    attempt = yield from workers.start_afresh(job, is_trial=True)
    try:
        tried = yield from _watch_trial(attempt)
    except Interrupted:
        raise
    except AttemptFailed as error:
        job.send(job.training(), m.Leave(attempt.number))
        yield from workers.stop_all(job, signum=0)
        return persist.stopped(
            job, f"{cause}. The script is not started over, since {error} ({_HOW_TO_ALLOW})"
        )
    yield from _admit(attempt, tried)
    return f"the script goes on from its checkpoint {tried.checkpoint}"


def _use_permission(job: Job) -> str:
    """Counts the restart, and says what allows it. Empty if only a trial can."""
    if job.is_before_first_start:
        return "since it has not run yet"
    if job.has_restarts_left and not job.is_untrained:
        job.restarts.count += 1
        return f"as --max-restarts allows ({job.restarts.count} of {job.first.max_restarts})"
    job.restarts.uncounted += 1
    if job.is_untrained:
        return "since it had not begun to train"
    return "as recovery.cold_restart allows" if job.is_cold_restart_allowed else ""


def _watch_trial(attempt: Attempt) -> Procedure[m.Tried]:
    """One rank that has loaded a checkpoint is enough, since it may hand the weights to the others."""
    job, without = attempt.job, set[int]()
    timeout = job.settings.move.prepare_timeout
    deadline = job.now + timeout
    while len(without) < job.slots[0].world_size and job.unfinished and job.now <= deadline:
        try:
            heard = yield from attempt.next_reply()
        except Interrupted:
            _blame_script(job)
            raise
        if heard and isinstance(tried := heard[1], m.Tried):
            if tried.checkpoint:
                return tried
            without.add(tried.rank)
        if without or job.first_finish:  # The others may be waiting for that rank, and never report.
            deadline = min(deadline, job.now + workers.setup_timeout(job))
    is_late = job.unfinished and not (without or job.first_finish)
    raise AttemptFailed(f"it has not begun to train within {timeout:g} s" if is_late else _NOT_LOADED)


def _blame_script(job: Job) -> None:
    """Raises AttemptFailed, unless the trial has been cut short from outside and deserves another."""
    if job.stop_signal or job.loss or any(fault.kind == "lost" for fault in job.faults):
        return
    certain = [fault for fault in job.faults if fault.is_certain]
    if job.failure and job.failure.exit and not certain:
        raise AttemptFailed(f"it has failed in its set-up: {describe.ending(job.failure.exit)}")
    if faults := certain or job.faults:
        raise AttemptFailed(f"it has failed in its set-up: {describe.fault(faults[0])}")


def _admit(attempt: Attempt, tried: m.Tried) -> Procedure[None]:
    job = attempt.job
    if tried.written_at > job.restarts.checkpoint_written_at:  # Progress, in a script that may show no steps.
        job.restarts.checkpoint_written_at, job.restarts.retry_budget = tried.written_at, RetryBudget()
    job.restarts.is_on_trial, job.snapshots.stored = False, None
    job.renew_claim(job.next_claim(job.host))
    yield from wait_for_claims(job)
    job.send(job.training(), m.Admit(attempt.number))
