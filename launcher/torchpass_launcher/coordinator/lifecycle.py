"""The job from start to end: always the most urgent thing next, and one thing at a time."""

import signal

from torchpass_hpc.wire import messages as m
from torchpass_launcher import wording
from torchpass_launcher.coordinator import (
    backup_peers,
    budget,
    coverage,
    describe,
    flags,
    health,
    membership,
    migration,
    persist,
    queue_spares,
    release,
    rendezvous,
    speculation,
    storing,
    workers,
)
from torchpass_launcher.coordinator import events as e
from torchpass_launcher.coordinator.job import Failure, Job, Phase
from torchpass_launcher.coordinator.migration import SIGNAL_SPREAD
from torchpass_launcher.coordinator.procedure import (
    Attempt,
    AttemptFailed,
    Interrupted,
    Procedure,
    stop_at_boundary,
    wait_for_claims,
)
from torchpass_launcher.coordinator.recovery import Recovery
from torchpass_launcher.protocol import messages as p

_POLL_TIMEOUT = 10.0
_EXIT_TIME = 1.0

Ending = p.Outcome | p.HandOver

_SIGNAL_TIMEOUT = 5.0


def run(job: Job) -> Procedure[Ending]:
    if job.phase is Phase.REJOINING:
        yield from rendezvous.rejoin(job)
        for node in job.present():
            membership.take_agent_status(job, node, node.agent_status)
        yield from queue_spares.learn_flags(job)
    elif outcome := (yield from rendezvous.form(job)):
        return outcome
    elif job.spec.is_finished:
        return p.Outcome(0, "an earlier run has finished this training")
    elif job.spec.stalled:
        return p.Outcome(75, job.spec.stalled)
    job.actions.append(e.QueryJob())
    if job.phase is Phase.STARTING and job.spec.resume and (outcome := (yield from persist.resume(job))):
        return outcome
    while True:
        protection = job.protection()  # The workers are gone by the end.
        coverage.announce_after_loop(job)
        if ending := (yield from _attend(job)):
            if isinstance(ending, p.Outcome):
                coverage.explain_at_end(job, protection, ending.status)
            yield from wait_for_claims(job)
            return ending


def _attend(job: Job) -> Procedure[Ending | None]:
    if job.mismatch and not job.loss:
        return (yield from Recovery(job).stop_for_mismatch())
    if job.stop_signal:
        return (yield from _stop(job, job.stop_signal))
    if job.loss:
        return (yield from persist.stop_for_loss(job, job.loss))
    if job.faults or job.no_warm_restart or (job.phase.needs_start and job.vacant()):
        return (yield from Recovery(job).run())
    if job.failure:
        return (yield from _restart_or_fail(job, job.failure))
    if job.phase.needs_start:
        yield from _start(job)
    elif not job.unfinished:
        yield from workers.stop_all(job)
        yield from persist.save_pinned(job)
        return p.Outcome(0, "all ranks finished")
    elif job.signals:
        yield from _forward_signal(job, job.signals.pop(0))
    elif (pin := job.snapshots.pin) and not pin.is_tried and job.now >= pin.since + migration.SIGNAL_SPREAD:
        yield from persist.save_pinned(job)
    elif storing.is_due(job):
        return (yield from storing.store(job))
    elif roles := speculation.pick_suspect(job):
        if prepared := (yield from speculation.prepare(job, *roles)):
            return (yield from Recovery(job, prepared).run())
    elif migration.leavers(job) and job.is_movable() and (yield from _move(job)):
        pass
    elif (swaps := migration.gpu_swaps_due(job)) and job.is_movable():
        yield from migration.swap_gpus(job, swaps)
    elif hand_over := _hand_over(job):
        return hand_over
    else:
        _tidy(job)
        yield from _idle(job)
    return None


def _start(job: Job) -> Procedure[None]:
    try:
        yield from workers.start_afresh(job)
    except Interrupted:
        pass
    except AttemptFailed as error:
        job.loss = str(error)


def _move(job: Job) -> Procedure[bool]:
    if any(not node.flag and job.spares(node) for node in migration.leavers(job)):
        # No poll set this off, so the last one may be too old to show a spare's drain.
        job.actions.append(e.Poll())
        deadline = job.now + _POLL_TIMEOUT
        while not isinstance((yield), e.Polled) and job.now < deadline and not job.is_troubled:
            pass
        if job.is_troubled or not job.is_movable():
            return True
    if pairs := migration.pair_up(job):
        yield from migration.Move(job, pairs).run()
    return bool(pairs)


def _hand_over(job: Job) -> p.HandOver | None:
    """The role leaves a vacated node, which Slurm may take away next."""
    host = job.nodes.get(job.host)
    if not host or host.slot or job.open_claims or job.vacant():
        return None
    # A successor knows no earlier failures, and would give a broken program one new node after another.
    if (
        job.spec.has_queue
        and job.restarts.retry_budget.is_trying_a_move(job.now)
        and not (host.flag or host.terminated)
    ):
        return None
    # Only this coordinator hears the new spare job's id, and can put it on record.
    if queue_spares.may_be_submitting(job) and not host.terminated:
        return None
    # A sick spare waits until the ranks are under way, which no reply to their start would show.
    is_unfit = (host.worst_finding or host in flags.unwanted(job)) and job.is_movable()
    if not (host.has_left or host.terminated or host.hello.spare_job or is_unfit):
        return None
    for node in job.nodes.values():
        if node.request or node.is_being_released or (node.has_workers and not (node.slot or node.is_gone)):
            return None
    successor = min(
        job.training(),
        key=lambda node: (
            bool(node.flag or node.terminated or node.worst_finding),
            bool(node.hello.spare_job),
        ),
    )
    return p.HandOver(
        job.next_claim(successor.name, (m.Address(successor.host, successor.hello.contact.port),))
    )


def _tidy(job: Job) -> None:
    if job.is_movable():
        budget.begin(job)
        flags.leave_before_reservation(job)
        awaits_copy = job.first.has_budget and not (job.budget.complete or job.snapshots.stale_slots)
        if not awaits_copy:
            coverage.announce_protection(job, job.protection())
    else:
        coverage.explain_while_running(job)
        migration.explain_staying(job)
        storing.explain_waiting(job)
    persist.discard_unpinned(job)
    queue_spares.give_back(job)
    release.release_idle(job)
    backup_peers.assign(job)
    for node in job.present():
        if not node.terminated or job.now < node.terminated[1] + migration.SIGNAL_SPREAD:
            continue
        if node.slot and (node.failed_attempts or not (job.is_movable() and job.spares(node))):
            job.stop_signal = node.terminated[0]
        elif not (node.slot or node.has_workers or node.name == job.host):
            job.log("node_left", f"{describe.why_leaving(node)} and leaves the job", node=node.name)
            job.send([node], p.End(0))
            node.is_gone = True


def _idle(job: Job) -> Procedure[None]:
    """Agents' reports come in bursts, one from each node, so only the urgent ones end the wait."""
    has_snapshot = job.budget.complete is not None
    while not job.is_troubled and has_snapshot == (job.budget.complete is not None):
        event = yield
        if not isinstance(event, (e.Heard, e.Joined)) or job.signals or not job.unfinished:
            return
        if job.snapshots.have_groups_changed:
            return


def _stop(job: Job, signum: int) -> Procedure[p.Outcome]:
    delivered = not (job.phase.needs_start or job.faults) and (yield from _raise_at_boundary(job, signum))
    return (yield from persist.stop_for_signal(job, signum, delivered))


def _exiting_rank(job: Job) -> Procedure[int | None]:
    """A rank's connections close before its process ends, so one that quits may fail its peers first."""
    deadline = job.now + _EXIT_TIME
    while job.unfinished and job.now < deadline and not (job.loss or job.stop_signal):
        yield
    return next(
        (each.rank for node in job.training() for each in node.agent_status.exits if not each.status), None
    )


def _restart_or_fail(job: Job, failure: Failure) -> Procedure[p.Outcome | None]:
    cause = (
        f"{describe.ending(failure.exit)} on {failure.node}"
        if failure.exit
        else f"{failure.node} waits in vain"
    )
    if job.first_finish:
        cause += f", after rank {job.first_finish[0]} had exited with status 0"
    elif (rank := (yield from _exiting_rank(job))) is not None:
        cause += f", and moments later rank {rank} had exited with status 0"
    yield from health.check_gpus(job)
    if any(fault.is_sick for fault in job.faults):
        return None
    job.note("worker_failed", cause, node=failure.node)
    yield from workers.stop_all(job, signal.SIGTERM)
    if job.is_troubled:
        return None
    if not job.has_restarts_left:
        yield from persist.save_pinned(job)
        if job.restarts.count < job.first.max_restarts:
            cause += "; recovery.cold_restart is never, so --max-restarts does not apply"
        return p.Outcome(1, f"the script failed: {cause}")
    job.restarts.count += 1
    reason = f"{cause}; restarting all ranks ({job.restarts.count} of {job.first.max_restarts})"
    job.warn("restart", reason, rung="cold_restart", restarts=job.restarts.count)
    job.enter(Phase.STARTING)
    return None


def _raise_at_boundary(job: Job, signum: int) -> Procedure[bool]:
    """False if the ranks did not come to a boundary soon enough, and have not had the signal."""
    if not job.is_movable():
        return False
    attempt = _Hurried(job)
    try:
        pause = yield from stop_at_boundary(attempt, (), _SIGNAL_TIMEOUT)
    except AttemptFailed:
        job.send(job.training(), m.Cancel(attempt.number))
        return False
    job.send(job.training(), m.Raise(attempt.number, signum))
    job.note(
        "signal", f"all ranks got {wording.signal_name(signum)} at step {pause.mark.step}", signal=signum
    )
    return True


def _forward_signal(job: Job, signum: int) -> Procedure[None]:
    """Waits first, since the same signal may be on its way to the workers. Their agents then hold it back."""
    deadline = job.now + SIGNAL_SPREAD
    while job.now < deadline and not job.is_troubled:
        yield
    if not (yield from _raise_at_boundary(job, signum)):
        job.send(job.training(), p.Signal(job.attempt, signum))
        job.note("signal", f"all ranks got {wording.signal_name(signum)}", signal=signum)


class _Hurried(Attempt):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._deadline = job.now + _SIGNAL_TIMEOUT

    def check(self, event: e.Event) -> None:
        job = self.job
        if job.failure or job.faults or job.loss or job.first_finish or job.now > self._deadline:
            raise AttemptFailed("there is no time to wait for a boundary")
