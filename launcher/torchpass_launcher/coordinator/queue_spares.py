"""Spares from Slurm's queue: how many to ask for, waiting for one, and giving their nodes back."""

import math
import signal

from msgspec.structs import replace

from torchpass_launcher.coordinator import describe, flags
from torchpass_launcher.coordinator import events as e
from torchpass_launcher.coordinator.job import Job, Phase
from torchpass_launcher.coordinator.node import Node
from torchpass_launcher.coordinator.procedure import Procedure, wait_for
from torchpass_launcher.protocol import messages as p
from torchpass_launcher.protocol.scheduler import SpareDemand

_LONGEST_PAUSE = 3600.0
_PAUSES_WHEN_BLIND = 4
_POLL_TIMEOUT = 5.0


def review(job: Job) -> None:
    """Tells the scheduler when the need has changed, and looks after the spare jobs at each poll interval."""
    state = job.spare_requests
    if not job.spec.has_queue or not job.phase.knows_holders or job.open_claims or state.unanswered:
        return
    # Until a successor has polled, a drained node looks like a spare.
    if not state.knows_flags:
        if job.is_news("flags for the queue"):
            job.actions.append(e.Poll())
        return
    if job.leadership.holders != state.holders and all(job.leadership.holders):
        state.holders, state.tries = job.leadership.holders, 0
    demand = _demand(job)
    has_changed = not state.demand or replace(state.demand, may_submit=demand.may_submit) != demand
    if has_changed or (job.now >= state.ask_at and (demand.wanted or demand.present or state.coming)):
        _send(job, demand)


def learn_flags(job: Job) -> Procedure[None]:
    """For a successor that has to recover: a vacated node is drained more often than not."""
    if job.spec.has_queue and job.vacant() and any(node.has_left for node in job.spares()):
        job.actions.append(e.Poll())
        yield from wait_for(job, e.Polled, _POLL_TIMEOUT)


def take_report(job: Job, event: e.SparesArranged) -> None:
    state, report, interval = job.spare_requests, event.report, job.settings.slurm.poll_interval
    state.unanswered -= 1
    state.ask_at = job.now + interval * (1 if report else _PAUSES_WHEN_BLIND)
    if report is None or not state.demand:
        if event.trouble and job.is_news(event.trouble):
            job.note("spare_jobs_unknown", f"cannot look after the job's spare jobs: {event.trouble}")
        return
    if report.is_job_over:  # Slurm has not signalled the spare jobs, which may be all that is left.
        job.stop_signal = job.stop_signal or int(signal.SIGTERM)
    joined = {node.hello.spare_job.id for node in job.nodes.values() if node.hello.spare_job}
    failed = [each for each in state.coming if each not in (*report.coming, *joined)]
    for job_id in failed if len(report.coming) - bool(report.submitted) < state.demand.wanted else ():
        reason = f"spare job {job_id} has ended without joining. If it ran, see spare-{job_id}.out"
        job.warn("spare_job_failed", f"{reason} in {job.spec.state_dir}", spare_job=job_id)
    state.coming, partition = report.coming, job.settings.spares.partition
    if report.submitted or report.refusal:
        state.tries, state.tried_at, state.refusal = state.tries + 1, job.now, report.refusal
    if report.submitted:
        state.ask_at = job.now if len(report.coming) < state.demand.wanted else state.ask_at
        reason = f"asked Slurm for a spare in partition {partition}: job {report.submitted}"
        job.log("spare_requested", reason, spare_job=report.submitted)
    elif report.refusal and job.is_news("spare refused"):
        reason = f"Slurm gives no spare in partition {partition} (spares.partition): {report.refusal}"
        job.warn("spare_refused", f"{reason}. The job goes on, and asks again now and then")


def close(job: Job) -> None:
    """Cancels the spare jobs that have not joined. The others end with their agents."""
    if job.spec.has_queue and job.phase is not Phase.FORMING and not job.spare_requests.is_closed:
        job.spare_requests.is_closed = True
        _send(job, _demand(job))


def may_be_submitting(job: Job) -> bool:
    state = job.spare_requests
    return bool(state.unanswered and state.demand and state.demand.wanted and state.demand.may_submit)


def is_expected(job: Job, leaver: Node) -> bool:
    """Whether its move waits for the queue. A request must get its answer in the end."""
    state = job.spare_requests
    if not job.spec.has_queue or state.refusal or leaver.terminated:
        return False
    since = state.requests_since.setdefault(leaver.request.ticket, job.now) if leaver.request else job.now
    return job.now <= since + job.settings.spares.wait


def deadline_of_wait(job: Job, cause: str) -> float:
    """For a failure that has found no spare. The snapshot must be on disk before the time limit."""
    state = job.spare_requests
    deadline = min(job.now + job.settings.spares.wait, job.snapshots.save_at or math.inf)
    state.tries, state.ask_at, state.refusal = 0, job.now, ""
    waiting = f"waiting up to {max(0, deadline - job.now):.0f} s for one from the queue"
    job.log("spare_awaited", f"{cause}, and no spare is left: {waiting}")
    return deadline


def wait_for_spares(job: Job, deadline: float) -> Procedure[bool]:
    """False if none will come in time. True if enough have, or something else has happened."""
    state = job.spare_requests
    while not (job.is_troubled or job.fill_vacancies() is not None):
        is_hopeless = state.refusal and len(state.coming) + len(_usable(job)) < len(job.vacant())
        if job.now > deadline or is_hopeless:
            close(job)
            return False
        yield
    return True


def give_back(job: Job) -> None:
    """Ends the spare jobs whose nodes the job has no use for. Their agents' exit is enough for that."""
    if not job.spec.has_queue or not job.spare_requests.knows_flags:
        return
    usable = _usable(job)
    surplus, unwanted = usable[_needed(job) :], flags.unwanted(job)
    for node in job.present():
        spare_job = node.hello.spare_job
        if not spare_job or node.slot or node.has_workers or node.name == job.host:
            continue
        if node.flag and node not in unwanted:
            continue
        if node.flag or node.worst_finding:
            why = describe.why_leaving(node)
        elif node not in usable:
            why = f"{node.name} " + ("is set aside" if node.is_quarantined else "has another GPU model")
        elif node in surplus:
            why = f"the job has enough spares without {node.name}"
        else:
            continue
        if node.worst_finding or not (node.flag or node in surplus):
            job.spare_requests.quarantined += (spare_job.host,)
        job.send([node], p.End(0))
        node.is_gone = True
        reason = f"{why}: it goes back to Slurm with spare job {spare_job.id}"
        job.log("node_released", reason, node=node.name, spare_job=spare_job.id)


def _usable(job: Job) -> list[Node]:
    """The job's own first, since those cannot be given back."""
    models = {job.model_of(slot) for slot in job.slots}
    fitting = [each for each in job.spares() if "" in models or each.health.model in ("", *models)]
    return sorted(fitting, key=lambda node: node.hello.spare_job is not None)


def _needed(job: Job) -> int:
    """Nodes for empty slots are no spares under the cap."""
    vacant, cap = len(job.vacant()), job.settings.spares.max
    leavers = sum(bool(node.flag or node.worst_finding or node.request) for node in job.training())
    needed = max(0 if job.asks_on_demand else job.reserve, vacant + (leavers if job.is_movable() else 0))
    return needed if cap is None else min(needed, cap + vacant)


def _demand(job: Job) -> SpareDemand:
    state, needed = job.spare_requests, _needed(job)
    is_ending = state.is_closed or job.stop_signal or job.loss
    wanted = 0 if is_ending else max(0, needed - len(_usable(job)))
    present = tuple(node.hello.spare_job.id for node in job.present() if node.hello.spare_job)
    # Each job may cost somebody else's work, so those that come to nothing are tried more and more rarely.
    in_vain = state.tries - len(state.coming) - sum(bool(node.hello.spare_job) for node in _usable(job))
    pause = (
        min(job.settings.slurm.poll_interval * 2 ** min(in_vain, 20), _LONGEST_PAUSE) if in_vain > 0 else 0
    )
    may_submit = job.now >= state.tried_at + pause and not (job.first_finish and not job.vacant())
    return SpareDemand(job.leadership.term, present, wanted, may_submit, state.quarantined)


def _send(job: Job, demand: SpareDemand) -> None:
    job.spare_requests.demand = demand
    job.spare_requests.unanswered += 1
    job.actions.append(e.ArrangeSpares(demand))
