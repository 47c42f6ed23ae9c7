"""The line in every job's log that says what it would survive and what would add more, or why nothing."""

from torchpass_hpc.wire.messages import ProtectionReport
from torchpass_launcher import wording
from torchpass_launcher.coordinator.job import Job
from torchpass_launcher.coordinator.node import weakest

_NO_LOOP = "the script has not come to a training loop"
_PATIENCE = 30.0
"""For a script that has shown nothing either way. It may still be importing torch."""
_PATIENCE_FOR_A_SET_UP = 600.0
"""For one whose source looks like training."""
_LOOP_NOT_FOUND = (
    "the script trains, but its source shows no training loop before it runs. Add --transparent to insist"
)
_IN_FIRST_STEPS = "the loop that was found has not finished its first steps so far"
_OVER_IN_FIRST_STEPS = "the training loop has ended within its first steps"
_OUTSIDE_A_LOOP = "the script trains, but so far in no loop that could be found"
_OUTSIDE_THE_LIBRARY = (
    "the script trains, and has not come to tp.steps or tp.step so far. "
    "Use them in the training loop, or add --transparent"
)


def announce_after_loop(job: Job) -> None:
    """A short loop can be over before the coordinator has seen all ranks in it."""
    if job.has_said("protected") or not (job.first_finish or job.protection().level == "over"):
        return
    protection = weakest(node.agent_status.protection_in_loop for node in job.training())
    if protection.level in ("live", "restart") and not job.has_said("refused"):
        announce_protection(job, protection)
    elif protection.level == "starting" and job.has_trained and job.protection().level == "over":
        _warn(job, _OVER_IN_FIRST_STEPS)


def announce_protection(job: Job, protection: ProtectionReport) -> None:
    if not job.is_news("protected"):
        return
    spares = len(job.spares())
    has_snapshots = not job.snapshots.stale_slots
    how = "a live swap" if protection.level == "live" else f"a warm restart ({protection.reason})"
    failure = "costs at most one snapshot interval" if has_snapshots else "has no snapshot to go back to"
    fates = [f"a failed worker {failure}"]
    if job.facts and job.facts.batch_host and has_snapshots:
        fates.append(
            "a preempted or requeued job goes on from a stored snapshot"
            if job.facts.can_requeue
            else "a preempted job stores a snapshot for --resume"
        )
    fates += [_fate_of_a_node(job), f"{wording.count(spares, 'spare')} ready"]
    reason = ". ".join([f"protected by {how}: {'; '.join(fates)}", *_what_would_add_more(job)])
    job.log("protected", reason, level=protection.level, spares=spares)


def explain_while_running(job: Job) -> None:
    """Once it is plain that the script will not be protected, or it has been given time to show it."""
    protection, waited = job.protection(), job.now - job.started_at
    has_trained = any(node.agent_status.has_trained for node in job.training())  # In this allocation.
    if protection.level == "absent" and not job.uses_library and (has_trained or waited > _PATIENCE):
        _warn(job, why_absent(job, protection))
    elif protection.has_loop:  # Its first steps may just be slow.
        if waited > job.setup.seconds + _PATIENCE_FOR_A_SET_UP:
            _warn(job, _IN_FIRST_STEPS)
    # Its set-up may step an optimizer too. The set-up's time is counted up to the first such step.
    elif protection.level == "starting" and has_trained and waited > job.setup.seconds + _PATIENCE:
        _warn(job, _why_still_starting(protection))
    elif protection.is_guess and waited > _PATIENCE_FOR_A_SET_UP:
        _warn(job, f"{_NO_LOOP} so far")


def explain_at_end(job: Job, last: ProtectionReport, status: int) -> None:
    """For a script that has ended sooner. One that fails in its set-up might have been protected."""
    if last.level == "absent" and not job.uses_library:
        _warn(job, why_absent(job, last))
    elif (last.level == "starting" or last.is_guess) and not status:
        _warn(job, _why_still_starting(last) if job.has_trained else _NO_LOOP)


def _why_still_starting(protection: ProtectionReport) -> str:
    if protection.has_loop:
        return _IN_FIRST_STEPS
    return _OUTSIDE_A_LOOP if protection.is_guess else _OUTSIDE_THE_LIBRARY


def why_absent(job: Job, protection: ProtectionReport) -> str:
    """An agent gives the reason where it lies in the command line."""
    return protection.reason or (_LOOP_NOT_FOUND if job.has_trained else _NO_LOOP)


def _warn(job: Job, reason: str) -> None:
    # A job that began with a snapshot is protected, and a successor does not know what has been said.
    is_known = job.is_successor or job.snapshots.stored or job.has_said("protected")
    if job.generation and not (is_known or job.has_said("refused")) and job.is_news("unprotected"):
        job.warn("unprotected", f"not protected: {reason}")


def _fate_of_a_node(job: Job) -> str:
    lacks_copies = not all(each.agent_status.holds_copies for each in job.training())
    may_lose_state = lacks_copies and not job.snapshots.stale_slots
    risk = "; a lost node may lose its state" if may_lose_state else ""
    if hazard := max(node.hello.loss_hazard for node in job.nodes.values()):
        risk = f"; a lost node ends the job, since {hazard}"
    which = "drained" if risk else "drained or lost"
    if job.spares():
        return f"a {which} node's ranks move{risk}"
    if job.spec.has_queue:
        return f"a {which} node's ranks wait for a spare from the queue{risk}"
    return "a lost node ends this allocation" + (", and may lose its state" if may_lose_state else "")


def _what_would_add_more(job: Job) -> list[str]:
    facts, more = job.facts, []
    if job.snapshots.stale_slots:
        more.append("With snapshots (--snapshot-every auto), it would survive a failure")
    if not (job.spares() or job.spec.has_queue):
        how = " (see torchpass doctor BATCH_SCRIPT --fix)" if facts and facts.batch_host else ""
        more.append(f"With one more node and --spares 1{how}, a drained or lost node's ranks would move")
    if facts and facts.batch_host and not facts.can_requeue:
        more.append("With sbatch --requeue, it would go on by itself")
    elif facts and facts.can_requeue and facts.seconds_left is not None and not job.spec.is_long_run:
        more.append("With --chain N, it would outlast its time limit")
    return more
