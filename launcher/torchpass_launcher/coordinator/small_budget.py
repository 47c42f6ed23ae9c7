"""Decides from their measured cost whether the ranks take a small snapshot at each step."""

from torchpass_hpc.wire import messages as m
from torchpass_launcher.coordinator.job import Job

_MOST = 0.75
"""Of the budget. The rest is left for full snapshots, which some failures need all the same."""
_FOR_PROBES = 0.02
_LEAST_SECONDS = 0.0003
"""No small snapshot costs less, so shorter steps need no probe."""


def review(job: Job) -> float:
    """Turns them on or off. Returns the share of the time that is left for full snapshots."""
    small, overhead = job.budget.small, job.settings.snapshots.overhead
    reports = [small.reports[node.name] for node in job.training() if node.name in small.reports]
    dearest = max(reports, key=lambda each: each.share, default=m.SmallReport(0.0, 0.0))
    if obstacle := _obstacle(job):
        small.is_on = False
        _tell(job, obstacle, False, obstacle)
        return overhead
    if dearest.share > _MOST * overhead:
        small.is_on, small.reports = False, {}
        small.retry_at = job.now + m.SMALL_SNAPSHOTS_IN_A_PROBE * dearest.seconds / (_FOR_PROBES * overhead)
        _tell(job, "cost", False, f"one costs {_cost(dearest)}, and snapshots.overhead is {overhead:.2%}")
        return overhead * (1 - _FOR_PROBES)
    small.is_on = job.now >= small.retry_at
    if not small.is_on:
        return overhead * (1 - _FOR_PROBES)
    if obstacle := next((each.obstacle for each in reports if each.obstacle), ""):
        _tell(job, obstacle, False, obstacle)
    elif len(reports) == len(job.slots):
        _tell(job, "on", True, f"each costs {_cost(dearest)}")
    return overhead - dearest.share


def most_seconds(job: Job) -> float:
    """That one may cost. 0 until a step has been timed."""
    return _MOST * job.settings.snapshots.overhead * job.budget.step_seconds


def _obstacle(job: Job) -> str:
    if job.slots[0].world_size == 1:
        return "the job has only one rank"
    is_too_short = 0 < most_seconds(job) < _LEAST_SECONDS
    return "the steps are too short to pay for them" if is_too_short else ""


def _cost(report: m.SmallReport) -> str:
    return f"{report.seconds * 1000:.3g} ms, which is {report.share:.2%} of a step"


def _tell(job: Job, topic: str, are_taken: bool, why: str) -> None:
    small = job.budget.small
    if topic == small.told:
        return
    if are_taken:
        reason = f"a small snapshot is taken at each step, so most failures redo no finished step: {why}"
    else:
        reason = f"no small snapshots are taken, so a failure goes back to the last full one: {why}"
    (job.note if small.told or not job.spares() else job.log)("small_snapshots", reason, are_taken=are_taken)
    small.told = topic
