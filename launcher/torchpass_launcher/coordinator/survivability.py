"""Describes the job for `torchpass status`: its nodes, and what the next trouble would do to it."""

from torchpass_hpc.wire.messages import Progress
from torchpass_launcher import wording
from torchpass_launcher.coordinator import coverage, describe
from torchpass_launcher.coordinator import events as e
from torchpass_launcher.coordinator.job import Job
from torchpass_launcher.coordinator.node import Node, best_first
from torchpass_launcher.protocol.status import (
    ExpectedRecovery,
    FailureCost,
    Health,
    NodeStatus,
    Role,
    Survivability,
)

_WHY_UNPROTECTED = {
    "starting": "the script has not come to its first step",
    "over": "the script has left its step loop",
}
_NO_KILL = " (a requeue for the batch host, unless sbatch was given --no-kill)"


def nodes_of(job: Job) -> tuple[NodeStatus, ...]:
    names = dict.fromkeys([*(job.spec.nodes or ()), *job.nodes])
    return tuple(
        _node(job.nodes[name]) if name in job.nodes else NodeStatus(name, "absent") for name in names
    )


def survivability_of(job: Job, queried: e.JobQueried) -> Survivability | None:
    """None until the job has formed. `queried` is the scheduler's latest word."""
    if not job.slots:
        return None
    spares, replacements = _count(job, job.spares()), _count(job, [*job.spares(), *job.standbys()])
    why = _why_no_snapshot(job) or _why_no_copy(job)
    if replacements:
        loss = _after_failure(job, len(job.slots) > 1, why)
    else:
        loss = _without_spare(job, bool(queried.facts and queried.facts.can_requeue), why)
    if hazard := max(node.hello.loss_hazard for node in job.nodes.values()):
        loss = ExpectedRecovery(None, f"the job ends: {hazard}")
    elif queried.lacks_no_kill and replacements:
        loss = ExpectedRecovery(loss.rung, loss.text + _NO_KILL)
    failure = _after_failure(job, job.slots[0].world_size > 1, _why_no_snapshot(job))
    return Survivability(_after_drain(job, spares), failure, loss, spares)


def failure_cost_of(job: Job, latest: Progress, step_seconds: float | None, now: float) -> FailureCost | None:
    """None if there is no snapshot to go back to, or no step to redo."""
    every, budget = latest.snapshot_every, job.budget
    if not (job.slots and every) or _why_no_snapshot(job) or job.protection().level == "over":
        return None
    if isinstance(every, int):
        steps, interval = latest.finished % every, every
    elif budget.complete:  # The snapshot may be later than the latest report.
        steps, interval = max(0, latest.finished - budget.complete.finished), budget.interval
    else:
        return None
    step_seconds = step_seconds or budget.step_seconds
    seconds = round(steps * step_seconds + max(0.0, now - latest.time), 3) if step_seconds else None
    return FailureCost(steps, seconds, interval or None, bool(budget.small.is_on))


def _count(job: Job, idle: list[Node]) -> int:
    """How many of them could take any slot."""
    models = {job.model_of(slot) for slot in job.slots}
    return max(0, min(len(best_first(idle, model, None)) for model in models) - len(job.vacant()))


def _node(node: Node) -> NodeStatus:
    if node.is_gone:
        return NodeStatus(node.name, "absent")
    role: Role = "training" if node.slot else "spare" if node.is_free or node.is_standby else "vacated"
    ranks = tuple(node.slot.ranks) if node.slot else ()
    return NodeStatus(node.name, role, ranks, *_health(node), tuple(map(node.agent_status.pids.get, ranks)))


def _health(node: Node) -> tuple[Health, str]:
    if node.worst_finding:
        return "unhealthy", node.worst_finding.text
    if node.is_quarantined:
        return "unhealthy", "a rank kept failing on it"
    if node.flag or node.terminated:
        return "flagged", describe.why_leaving(node).removeprefix(f"{node.name} ")
    if node.deferred_flag:
        return "flagged", describe.flag(node.name, node.deferred_flag).removeprefix(f"{node.name} ")
    if findings := [*node.confirmed.values(), *node.health.findings, *filter(None, [node.lag])]:
        return "warning", min(findings, key=lambda each: (not each.acts, each.urgency)).text
    if node.health.has_gpus and node.health.gaps and (node.health.is_blind or not node.health.model):
        return "unknown", node.health.gaps[0]
    return "ok", ""


def _obstacle(job: Job) -> str:
    """Why no rank can be moved, if none can."""
    protection = job.protection()
    if protection.level == "absent":
        return coverage.why_absent(job, protection)
    return protection.reason if protection.level == "refused" else _WHY_UNPROTECTED.get(protection.level, "")


def _after_drain(job: Job, spares: int) -> ExpectedRecovery:
    protection = job.protection()
    if obstacle := _obstacle(job):
        return ExpectedRecovery(None, f"the ranks stay on the node: {obstacle}")
    if not spares:
        wait = " until a spare comes from the queue" if job.spec.has_queue else ": no spare is left"
        return ExpectedRecovery(None, f"the ranks stay on the node{wait}")
    if protection.level == "live":
        return ExpectedRecovery("live_swap", "a live swap, with no step redone")
    return ExpectedRecovery("warm_restart", f"a warm restart, with no step redone: {protection.reason}")


def _after_failure(job: Job, has_survivor: bool, why: str) -> ExpectedRecovery:
    """`why` there would be no snapshot to go back to, if so."""
    protection = job.protection()
    if why:
        if obstacle := job.obstacle_to_cold_restart():
            return ExpectedRecovery(None, f"the job stops, since {obstacle}: {why}")
        if job.is_untrained or job.is_cold_restart_allowed:
            return ExpectedRecovery("cold_restart", f"a cold restart, from the script's first line: {why}")
        return ExpectedRecovery(
            "cold_restart", f"a cold restart if the script loads its own checkpoint, or else a stop: {why}"
        )
    if protection.level == "live" and has_survivor:
        return ExpectedRecovery("live_swap", "a live swap, from the latest snapshot")
    why = protection.reason or _obstacle(job) or "no rank would survive"
    return ExpectedRecovery("warm_restart", f"a warm restart, from the latest snapshot: {why}")


def _why_no_snapshot(job: Job) -> str:
    if job.protection().level in ("absent", "starting", "refused"):
        return _obstacle(job)
    return "the job keeps no snapshots" if job.snapshots.stale_slots else ""


def _why_no_copy(job: Job) -> str:
    full = [node.name for node in job.training() if not node.agent_status.holds_copies]
    if not full or len(job.slots) == 1:
        return ""
    return f"there is no memory on {wording.names(full)} for copies of another node's snapshots"


def _without_spare(job: Job, can_requeue: bool, why: str) -> ExpectedRecovery:
    source = "the script's own checkpoint, if it loads one" if why else "a stored snapshot"
    wait = "unless one comes from the queue in time " if job.spec.has_queue else ""
    can_requeue &= not (why and job.obstacle_to_cold_restart())
    if can_requeue and job.spec.requeues < job.settings.recovery.max_requeues:
        return ExpectedRecovery(
            "requeue", f"no spare is left, so {wait}the job is requeued, and goes on from {source}"
        )
    return ExpectedRecovery(
        None, f"no spare is left, so {wait}the job ends; a new one can go on from {source}"
    )
