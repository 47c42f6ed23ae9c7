"""Sets the interval between snapshots from what they cost, and has all ranks take each at one boundary.

The rounds go on beside whatever else the coordinator does. `torchpass_hpc.worker.rounds` is the ranks' side.
"""

import math
from collections.abc import Iterable
from typing import TypeVar

from torchpass_hpc.wire import messages as m
from torchpass_launcher import wording
from torchpass_launcher.coordinator import replica_votes, small_budget
from torchpass_launcher.coordinator.job import Job, Phase
from torchpass_launcher.coordinator.node import Node

Reply = TypeVar("Reply", m.SnapshotOffer, m.SnapshotDone)

_LEAST_LEAD, _LEAD_A_NODE, _MOST_LEAD = 0.02, 0.0001, 10.0
_LEAD_DECAY = 0.9
_SECONDS_A_NODE = 0.003
"""The least time between two rounds, so that they take a small part of the coordinator's core."""
_WORTH_TELLING = 2.0
_MOST_MISSES = 10
"""By then an order is given the longest time to arrive."""
_WORTH_PLANNING = 1.1


def interval_for(cost: float, step_seconds: float, overhead: float) -> int:
    """In steps, after which a snapshot that has cost so many seconds is paid for."""
    return max(1, math.ceil(cost / (overhead * step_seconds))) if step_seconds else 1


def merge(reports: Iterable[m.SnapshotDone]) -> m.SnapshotDone:
    """What all hold. All ranks wait for the slowest."""
    first, *others = reports = list(reports)
    common = {mark.boundary for mark in first.held}.intersection(
        *({mark.boundary for mark in each.held} for each in others)
    )
    return m.SnapshotDone(
        first.round,
        tuple(mark for mark in first.held if mark.boundary in common),
        max(each.stall for each in reports),
        max(each.delay for each in reports),
        min((each.step_seconds for each in reports if each.step_seconds), default=0.0),
        replica_votes.merge(each.fingerprints for each in reports),
    )


def begin(job: Job) -> None:
    """When nothing else is under way. The first round only asks what the ranks hold."""
    if job.first.has_budget and not job.budget.round and job.phase is Phase.RUNNING:
        job.send(job.training(), m.SnapshotAt(_next_round(job), None))


def interrupt(job: Job) -> m.Boundary | None:
    """Before a stop or a halt, which call the round off. Returns the snapshot that all ranks must keep."""
    job.budget.round, job.budget.is_planned, job.budget.is_ordered = None, False, False
    return job.budget.complete.boundary if job.budget.complete else None


def begin_generation(job: Job, boundary: m.Boundary | None, is_move: bool) -> m.Boundary | None:
    """Returns the earlier snapshot that must serve until the one at `boundary` has been backed up."""
    earlier = interrupt(job)
    if not is_move:  # Some of its copies may be gone, so the next move waits for a new one.
        job.budget.complete = None
    return earlier if earlier and boundary and earlier < boundary else None


def take_offer(job: Job, node: Node, offer: m.SnapshotOffer) -> None:
    if offers := _collect(job, node, offer, job.budget.offers):
        job.budget.is_planned, job.budget.is_ordered = False, True
        job.send(job.training(), m.SnapshotAt(offer.round, max(each.boundary for each in offers)))


def take_report(job: Job, node: Node, report: m.SnapshotDone) -> m.Fingerprints:
    """Returns the fingerprints of all ranks, once the round is over."""
    if not (reports := _collect(job, node, report, job.budget.reports)):
        return {}
    budget, done = job.budget, merge(reports)
    latest = max(done.held, key=lambda mark: mark.boundary, default=None)
    is_new = latest is not None and not (budget.complete and latest.boundary <= budget.complete.boundary)
    lead = budget.lead * (2 if budget.is_ordered and not is_new else _LEAD_DECAY)
    budget.lead = min(max(lead, _LEAST_LEAD + _LEAD_A_NODE * len(job.slots)), _MOST_LEAD)
    budget.complete = latest if is_new else budget.complete
    budget.cost, budget.step_seconds = done.stall + done.delay, done.step_seconds
    budget.interval = _interval(job)
    budget.misses = 0 if is_new else budget.misses + budget.is_ordered
    if budget.is_ordered and is_new:
        budget.delays += done.delay
        _tell(job)
    elif budget.misses == _MOST_MISSES and not job.snapshots.stale_slots:
        back = f"goes back to step {budget.complete.step}" if budget.complete else "has none to go back to"
        missed = f"the ranks have not taken a snapshot at the same step in {_MOST_MISSES} tries"
        job.warn("notice", f"{missed}, so a failure {back}")
    _plan(job)
    return done.fingerprints


def take_small_report(job: Job, node: Node, report: m.SmallReport) -> None:
    """It may come long before the next full snapshot, whose plan is then made anew."""
    budget, was_on = job.budget, job.budget.small.is_on
    budget.small.reports[node.name] = report
    if budget.round and budget.is_planned:
        interval = _interval(job)
        is_close = budget.interval / _WORTH_PLANNING <= interval <= budget.interval * _WORTH_PLANNING
        if budget.small.is_on != was_on or not is_close:
            budget.interval = interval
            _plan(job)


def _interval(job: Job) -> int:
    share = small_budget.review(job)
    least = _SECONDS_A_NODE * len(job.slots) * share
    return interval_for(max(job.budget.cost, least), job.budget.step_seconds, share)


def _plan(job: Job) -> None:
    budget = job.budget
    keep = budget.complete.boundary if budget.complete else None
    terms = (budget.interval, budget.step_seconds, budget.lead, budget.small.is_on)
    job.send(job.training(), m.PlanSnapshot(_next_round(job), keep, *terms, small_budget.most_seconds(job)))
    budget.is_planned = True


def _next_round(job: Job) -> m.Round:
    budget = job.budget
    budget.count += 1
    budget.round, budget.is_planned, budget.is_ordered = (job.leadership.since, budget.count), False, False
    budget.offers.clear()
    budget.reports.clear()
    return budget.round


def _collect(job: Job, node: Node, reply: Reply, replies: dict[str, Reply]) -> list[Reply]:
    """All nodes' replies, if this one is the last."""
    if reply.round != job.budget.round or not node.slot:
        return []
    replies[node.name] = reply
    return list(replies.values()) if len(replies) == len(job.slots) else []


def _tell(job: Job) -> None:
    """Once, and again when a failure would cost much more or much less."""
    budget = job.budget
    seconds, told = budget.interval * budget.step_seconds, budget.told
    if told and told / _WORTH_TELLING < seconds < told * _WORTH_TELLING:
        return
    budget.told = seconds
    steps = wording.count(budget.interval, "step")
    (job.note if told or not job.spares() else job.log)(
        "snapshot_interval",
        f"a snapshot costs {budget.cost:.3g} s, so the interval between them is {steps} ({seconds:.3g} s): "
        "a failure redoes up to about that much",
        steps=budget.interval,
        seconds=round(seconds, 3),
        cost_seconds=round(budget.cost, 6),
    )
