"""The last rung: the snapshot goes to disk, for a later job to resume from."""

import shlex
import signal
from contextlib import suppress

from msgspec.structs import replace

from torchpass_hpc.wire import messages as m
from torchpass_launcher import wording
from torchpass_launcher.coordinator import events as e
from torchpass_launcher.coordinator import workers
from torchpass_launcher.coordinator.inventory import Inventory, list_snapshots
from torchpass_launcher.coordinator.job import Job
from torchpass_launcher.coordinator.procedure import (
    Attempt,
    AttemptFailed,
    Interrupted,
    PhaseTimer,
    Procedure,
    wait_for,
    wait_for_claims,
)
from torchpass_launcher.protocol import messages as p
from torchpass_launcher.protocol.scheduler import JobFacts

_SCHEDULER_TIMEOUT = 45.0
_LISTING_TIMEOUT = 30.0
_SIGNAL_TIMEOUT = 2.0
_LIMIT_IS_NEAR = 90.0
_TIME_TO_HANDLE = 2.0

REQUEUED = p.Outcome(75, "the job has been requeued", "requeue")


def give_up_allocation(job: Job, inventory: Inventory, cause: str) -> Procedure[p.Outcome]:
    mark = yield from store_best(job, inventory, "no spare is left")
    yield from workers.stop_all(job)
    obstacle = "" if mark else job.obstacle_to_cold_restart()
    obstacle = obstacle or (yield from _obstacle_to_requeue(job))
    yield from wait_for_claims(job)
    may_start_over = job.is_untrained or job.is_cold_restart_allowed
    if not obstacle:
        if mark:
            how = f"to go on at step {mark.step}"
        elif may_start_over:
            how = "to start the script again from its first line"
        else:
            how = "to go on if the script loads a checkpoint of its own"
        reason = f"{cause}, and no spare is left: the job goes back to the queue, {how}"
        job.warn("requeue", reason, rung="requeue", step=mark.step if mark else None)
        if not (obstacle := (yield from requeue(job, e.Requeue(has_trained=not job.is_untrained)))):
            return REQUEUED
    outcome = stopped(job, f"{cause}, and no spare is left ({obstacle})")
    return p.Outcome(75, outcome.reason) if may_start_over else outcome


def requeue(job: Job, call: e.Requeue) -> Procedure[str]:
    """Returns why Slurm would not, if so."""
    job.is_requeuing = True
    while True:
        present = {node.name for node in job.present()}
        job.actions.append(replace(call, lost=tuple(n for n in job.spec.nodes or () if n not in present)))
        result = yield from wait_for(job, e.Requeued, _SCHEDULER_TIMEOUT)
        if not (result and result.is_too_early):  # The scheduler bounds this wait.
            return result.refusal if result else "Slurm does not answer"
        if job.is_news("the requeue waits"):
            job.log("notice", f"the requeue waits: {result.refusal}")
        ask_at = job.now + job.settings.slurm.poll_interval
        while job.now < ask_at:
            yield


def store_and_stop(job: Job, inventory: Inventory, cause: str) -> Procedure[p.Outcome]:
    yield from store_best(job, inventory, "training must stop")
    yield from workers.stop_all(job)
    yield from wait_for_claims(job)
    return stopped(job, cause)


def stop_for_loss(job: Job, cause: str) -> Procedure[p.Outcome]:
    """The status is 75 even with no snapshot, since the hardware is to blame."""
    with suppress(AttemptFailed):
        inventory = yield from list_snapshots(Attempt(job, is_last=True), _LISTING_TIMEOUT)
        yield from store_best(job, inventory, "training must stop")
    yield from workers.stop_all(job)
    return p.Outcome(75, stopped(job, cause).reason)


def store_best(job: Job, inventory: Inventory, occasion: str) -> Procedure[m.SnapshotId | None]:
    """Returns the snapshot that is then on disk, which may be an earlier one."""
    if mark := inventory.to_store():
        yield from store(job, inventory, mark, occasion)
    return job.snapshots.stored


def stopped(job: Job, cause: str) -> p.Outcome:
    """The ending of a job that could have trained on, with the way to do that."""
    return p.Outcome(75 if job.snapshots.stored else 1, f"{cause}. {way_on(job)}")


def way_on(job: Job) -> str:
    if mark := job.snapshots.stored:
        return f"To go on at step {mark.step}, run torchpass-run again{_resume_flag(job)}"
    return "No snapshot is stored. To go on, run the script again from a checkpoint of its own"


def save_pinned(job: Job) -> Procedure[None]:
    """Training may go on meanwhile. In memory, that snapshot would outlast neither a recovery nor a move."""
    if not job.snapshots.pin or job.snapshots.pin.is_tried:
        return
    job.snapshots.pin.is_tried = True
    try:
        inventory = yield from list_snapshots(Attempt(job, is_last=True))
    except AttemptFailed:
        return
    if job.snapshots.pin and (mark := inventory.to_store()):
        is_only_one = job.snapshots.is_stored_for_signal or not (
            job.snapshots.stored or job.spec.resume or job.is_successor
        )
        if not (yield from store(job, inventory, mark, "the script has handled a signal")):
            job.snapshots.is_stored_for_signal = is_only_one


def discard_unpinned(job: Job) -> None:
    """The script has trained on. After a sudden requeue, its own checkpoints will be the later ones."""
    if job.snapshots.is_stored_for_signal and not job.snapshots.pin:
        job.snapshots.is_stored_for_signal, job.snapshots.stored = False, None
        job.send([job.nodes[job.host]], p.Discard())


def stop_for_signal(job: Job, signum: int, is_delivered: bool) -> Procedure[p.Outcome]:
    """If Slurm is ending the job, its SIGKILL may come at any moment. A snapshot counts only once whole."""
    cause, occasion = f"stopped by {wording.signal_name(signum)}", "the job is being ended"
    facts = (yield from inquire(job, _SIGNAL_TIMEOUT)) if signum == signal.SIGTERM else None
    if signum != signal.SIGTERM or not (job.spec.is_long_run or _is_ended_by_slurm(facts)):
        yield from workers.stop_all(job, 0 if is_delivered else signum)
        return p.Outcome(1, cause, "signal")
    deadline = job.now + (_TIME_TO_HANDLE if is_delivered else 0.0)
    while job.now < deadline and job.unfinished and not job.failure:
        yield
    yield from save_pinned(job)  # A script that handles the signal may use up all of the grace time.
    yield from workers.stop_all(job, 0 if is_delivered else signum)
    with suppress(AttemptFailed):
        yield from store_best(job, (yield from list_snapshots(Attempt(job, is_last=True))), occasion)
    if not (mark := job.snapshots.stored):
        return p.Outcome(1, cause, "signal")
    if facts and facts.has_timed_out and facts.can_requeue and job.spec.has_links_left:
        yield from wait_for_claims(job)
        reason = f"the time limit has come: the job goes back to the queue, to go on at step {mark.step}"
        job.log("requeue", reason, rung="requeue", step=mark.step, kind="chain")
        if not (yield from requeue(job, e.Requeue(kind="chain"))):
            return REQUEUED
    unless = "" if facts and facts.stage == "cancelled" else "unless Slurm requeues the job, "
    again = f"{unless}run torchpass-run again{_resume_flag(job)}"
    return p.Outcome(1, f"{cause}. To go on at step {mark.step}, {again}", "signal")


def resume(job: Job) -> Procedure[p.Outcome | None]:
    """From an earlier job's snapshot, if there is one. Otherwise the job still needs its start."""
    try:
        if not (mark := (yield from load(job))):
            job.no_warm_restart = "the job has been requeued with no snapshot" if job.has_trained else ""
            return None
        yield from workers.restart_warm(job, mark, PhaseTimer(job))
    except Interrupted:
        return None
    except AttemptFailed as error:
        yield from workers.stop_all(job, signal.SIGKILL)
        if job.spec.resume == "asked":
            return p.Outcome(2, f"cannot resume: {error}")
        job.no_warm_restart = f"the job cannot go on from its stored snapshot: {str(error).rstrip('.')}"
        job.warn("resume_refused", job.no_warm_restart)
        return None
    job.log(
        "resumed", f"resumed from the stored snapshot at step {mark.step}", step=mark.step, rung="requeue"
    )
    return None


def load(job: Job) -> Procedure[m.SnapshotId | None]:
    """Each training node reads its ranks' part of the stored snapshot, if there is one."""
    attempt, training, timeout = Attempt(job), job.training(), job.settings.move.prepare_timeout
    for node, slot in zip(training, job.slots, strict=True):
        job.send([node], p.Load(attempt.number, slot))
    try:
        loaded = yield from attempt.gather(training, p.Loaded, timeout, "read the snapshot")
    except AttemptFailed as error:
        job.has_trained |= not isinstance(error, Interrupted)
        job.snapshots.stored = error.passed_over or job.snapshots.stored
        raise
    marks = {reply.mark for reply in loaded.values()}
    job.has_trained |= any(marks)
    if len(marks) > 1:
        raise AttemptFailed("the nodes do not all see the same snapshot")
    return marks.pop()


def _is_ended_by_slurm(facts: JobFacts | None) -> bool:
    """True if Slurm does not say."""
    if facts is None or facts.is_ending:
        return True
    return facts.seconds_left is not None and facts.seconds_left < _LIMIT_IS_NEAR


def _resume_flag(job: Job) -> str:
    return f" with --resume {shlex.quote(job.spec.state_dir)} before the script's name"


def inquire(job: Job, timeout: float = _SCHEDULER_TIMEOUT) -> Procedure[JobFacts | None]:
    job.actions.append(e.QueryJob())
    queried = yield from wait_for(job, e.JobQueried, timeout)
    return queried.facts if queried else None


def _obstacle_to_requeue(job: Job) -> Procedure[str]:
    if job.spec.requeues >= job.settings.recovery.max_requeues:
        return f"it has been requeued {wording.count(job.spec.requeues, 'time')}: recovery.max_requeues"
    facts = yield from inquire(job)
    return "Slurm does not answer" if facts is None else "" if facts.can_requeue else "it cannot be requeued"


def store(
    job: Job, inventory: Inventory, mark: m.SnapshotId, occasion: str, is_wanted: bool = False
) -> Procedure[str]:
    """Returns why it could not be written, if so. `is_wanted` means that the user has asked to have it."""
    job.snapshots.is_stored_for_signal = False
    if job.snapshots.pin and mark == job.snapshots.stored and not is_wanted:
        return ""
    attempt, timeout = Attempt(job, is_last=True), job.settings.move.prepare_timeout
    host, world_size = job.nodes[job.host], job.slots[0].world_size
    try:
        if lacking := inventory.lacking(mark.boundary):
            raise AttemptFailed(f"rank {lacking[0]} has no snapshot")
        pieces = inventory.pieces(p.BlobKey(rank, mark.boundary) for rank in range(world_size))
        size = inventory.size(pieces)
        job.send([host], p.OpenFolder(attempt.number, size))
        folder = (yield from attempt.gather([host], p.FolderOpened, timeout, "make a folder"))[host.name].path
        writers: dict[str, list[p.BlobKey]] = {}
        for turn, piece in enumerate(pieces):
            writers.setdefault(inventory.holder(piece, turn).name, []).append(piece)
        for name, own in writers.items():
            ranks = tuple(each.rank for each in own if not each.slice_key)
            slices = tuple(each.slice_key for each in own if each.slice_key)
            job.send([job.nodes[name]], p.Write(attempt.number, folder, mark.boundary, ranks, slices))
        written = yield from attempt.gather(
            [job.nodes[name] for name in writers], p.Written, timeout, "write"
        )
        if doubt := job.doubt(mark.boundary):  # A later job would know nothing of it.
            raise AttemptFailed(doubt)
        parts = tuple(part for reply in written.values() for part in reply.parts)
        job.send([host], p.Publish(attempt.number, folder, mark, parts, is_wanted))
        yield from attempt.gather([host], p.Published, timeout, "publish the snapshot")
    except AttemptFailed as error:
        job.warn("snapshot_failed", f"{occasion}, and the snapshot cannot be written: {error}")
        return str(error)
    job.snapshots.stored, job.snapshots.folder = mark, folder
    reason = f"{occasion}: wrote the snapshot of step {mark.step} ({wording.size(size)}) to {folder}"
    job.log("snapshot_stored", reason, step=mark.step, bytes=size, folder=folder)
    return ""
