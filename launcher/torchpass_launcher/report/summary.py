"""The figures of `torchpass report` and `torchpass status`. These fields are their JSON."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain

from msgspec import Struct

from torchpass_launcher.config.settings import MINUTE
from torchpass_launcher.protocol.status import FailureCost, NodeStatus, Survivability
from torchpass_launcher.report.downtime import Interruption, Outcome
from torchpass_launcher.report.node_timeline import Failure
from torchpass_launcher.report.period import ALL_TIME, Period
from torchpass_launcher.report.record import CHECKPOINT_INTERVAL, History, Launch, Record, State
from torchpass_launcher.report.registry import user_name

VERSION = 1
TARGET = 0.9

_HOUR = 3600.0

_OVERVIEW_VERSION = 1


class Assumptions(Struct, frozen=True):
    checkpoint_interval_seconds: float = CHECKPOINT_INTERVAL
    restart_seconds: float = 15 * MINUTE


def idle_gpu_seconds(history: History, period: Period = ALL_TIME) -> float:
    starts, total = [launch.began for launch in history.launches], 0.0
    for span in chain(*history.timeline.spans.values()):
        launch = history.launches[max(0, bisect_right(starts, span.began) - 1)]
        if span.role in ("spare", "vacated") and launch.nodes:
            total += period.overlap(span.began, span.ended) * (launch.gpus / launch.nodes + launch.spare_gpus)
        elif span.role == "training":
            total += period.overlap(span.began, span.ended) * launch.spare_gpus
    return total


def _saved(interruption: Interruption, assumptions: Assumptions) -> float:
    """Seconds saved against a job that restarts from its checkpoint and holds no spare."""
    if interruption.outcome == "cancelled":
        return -interruption.downtime
    if not interruption.has_snapshot:  # It has fared as the other job would.
        return 0.0
    if interruption.is_announced:  # The other job would write a checkpoint first.
        return assumptions.restart_seconds - interruption.downtime
    lost = min(assumptions.checkpoint_interval_seconds / 2, interruption.trained_before)
    if interruption.rung == "requeue":  # Both wait for the queue, and start again.
        return lost - interruption.repeated
    after_detection = interruption.downtime - (interruption.detection or 0.0)
    return lost + assumptions.restart_seconds - after_detection - interruption.repeated


class InterruptionLine(Struct, frozen=True, kw_only=True, gc=False):
    time: float
    cause: str
    kind: str
    is_announced: bool
    nodes: tuple[str, ...]
    to: tuple[str, ...]
    outcome: Outcome
    rung: str | None
    step: int | None
    steps_redone: int | None
    downtime_seconds: float
    detection_seconds: float | None
    preparation_seconds: float
    transfer_seconds: float
    reconnection_seconds: float
    queue_seconds: float
    background_seconds: float
    repeated_seconds: float
    is_repeated_estimated: bool


class Figures(Struct, frozen=True, kw_only=True):
    wall_seconds: float
    useful_seconds: float
    repeated_seconds: float
    is_repeated_estimated: bool
    downtime_seconds: float
    protection_seconds: float | None
    """None if no launch has it on record. It is then a part of the useful time."""
    is_protection_partial: bool
    """Whether some launches have it on record, and others not."""
    interruptions: int
    lost_no_progress: int
    lost_no_progress_share: float | None
    meets_target: bool | None
    steps_redone: int | None
    """None if that is not known of every interruption."""
    has_gpus: bool | None
    """None if the record does not tell. Each rank is then taken to have had one."""
    gpu_hours_saved: float
    gpu_hours_idle: float
    gpu_hours_protection: float
    gpu_hours_net: float


class JobSummary(Struct, frozen=True, kw_only=True):
    job: str
    user: str
    account: str | None
    partition: str | None
    state_dir: str
    state: State
    exit_status: int | None
    reason: str | None
    started: float | None
    ended: float | None
    launches: int
    gpus: int
    damaged_lines: int
    figures: Figures
    interruptions: list[InterruptionLine]


class FailingNode(Struct, frozen=True):
    node: str
    failures: int
    kinds: dict[str, int]
    jobs: list[str]


class Summary(Struct, frozen=True, kw_only=True):
    version: int = VERSION
    since: float | None
    until: float | None
    target: float
    assumptions: Assumptions
    jobs: list[JobSummary]
    totals: Figures
    failing_nodes: list[FailingNode]
    problems: Sequence[str]
    """Why jobs of the period may be missing."""


def summarise(
    records: Sequence[Record],
    assumptions: Assumptions,
    target: float,
    period: Period = ALL_TIME,
    problems: Sequence[str] = (),
) -> Summary:
    """Of a job that reaches beyond the period, only the part within it counts."""
    jobs = [_job(record, _figures([record], assumptions, target, period), period) for record in records]
    since, until = (each if math.isfinite(each) else None for each in period)
    return Summary(
        since=since,
        until=until,
        problems=problems,
        target=target,
        assumptions=assumptions,
        jobs=jobs,
        totals=jobs[0].figures if len(jobs) == 1 else _figures(records, assumptions, target, period),
        failing_nodes=_failing_nodes(records, period),
    )


def line_of(interruption: Interruption) -> InterruptionLine:
    return InterruptionLine(
        time=round(interruption.began, 4),
        cause=interruption.cause,
        kind=interruption.kind,
        is_announced=interruption.is_announced,
        nodes=interruption.nodes,
        to=interruption.to,
        outcome=interruption.outcome,
        rung=interruption.rung,
        step=interruption.step,
        steps_redone=interruption.steps_redone,
        downtime_seconds=round(interruption.downtime, 4),
        detection_seconds=interruption.detection and round(interruption.detection, 4),
        preparation_seconds=round(interruption.preparation, 4),
        transfer_seconds=round(interruption.transfer, 4),
        reconnection_seconds=round(interruption.reconnection, 4),
        queue_seconds=round(interruption.queue, 4),
        background_seconds=round(interruption.background, 4),
        repeated_seconds=round(interruption.repeated, 4),
        is_repeated_estimated=interruption.is_estimated,
    )


def _job(record: Record, figures: Figures, period: Period) -> JobSummary:
    history, ending, launch = record.history, record.ending, record.history.launch
    return JobSummary(
        job=record.job,
        user=user_name(record.owner),
        account=launch.account or None if launch else None,
        partition=launch.partition or None if launch else None,
        state_dir=str(record.state_dir),
        state=record.state,
        exit_status=ending.status if ending else None,
        reason=ending.reason if ending else None,
        started=history.began if history.launch else None,
        ended=record.ended if history.launch else None,
        launches=len(history.launches),
        gpus=history.launch.gpus if history.launch else 0,
        damaged_lines=history.damaged_lines,
        figures=figures,
        interruptions=[line_of(each) for each in _booked(history, period)],
    )


def _booked(history: History, period: Period) -> list[Interruption]:
    """Each counts whole, in the period in which it began."""
    return [each for each in history.interruptions if period.holds(each.began)]


def _wall(history: History, ended: float, period: Period = ALL_TIME) -> float:
    return max(0.0, period.overlap(history.began, ended) - sum(period.overlap(*gap) for gap in history.gaps))


def _figures(records: Sequence[Record], assumptions: Assumptions, target: float, period: Period) -> Figures:
    histories = [(record.history, record.ended) for record in records if record.history.launch]
    booked = [each for history, _ in histories for each in _booked(history, period)]
    wall = sum(_wall(history, ended, period) for history, ended in histories)
    repeated, downtime = sum(each.repeated for each in booked), sum(each.downtime for each in booked)
    redone = [each.steps_redone for each in booked if each.counts]
    share = redone.count(0) / len(redone) if redone else None
    launches = [launch for history, _ in histories for launch in history.launches]
    is_known = {launch.protection_seconds is not None for launch in launches}
    costs = {history: _protection(history, ended, period) for history, ended in histories}
    protection = sum(seconds for each in costs.values() for seconds in each)
    on_gpus = [history for history in costs if _has_gpus(history.launches) is not False]
    saved = (
        sum(each.gpus * _saved(each, assumptions) for job in on_gpus for each in _booked(job, period)) / _HOUR
    )
    idle = sum(idle_gpu_seconds(job, period) for job in on_gpus) / _HOUR
    spent = (
        sum(each.gpus * cost for job in on_gpus for each, cost in zip(job.launches, costs[job], strict=True))
        / _HOUR
    )
    return Figures(
        wall_seconds=round(wall, 4),
        useful_seconds=round(max(0.0, wall - repeated - downtime - protection), 4),
        repeated_seconds=round(repeated, 4),
        is_repeated_estimated=any(each.is_estimated for each in booked),
        downtime_seconds=round(downtime, 4),
        protection_seconds=round(protection, 4) if True in is_known else None,
        is_protection_partial=len(is_known) > 1,
        interruptions=len(redone),
        lost_no_progress=redone.count(0),
        lost_no_progress_share=share,
        meets_target=None if share is None else round(share, 9) >= round(target, 9),
        steps_redone=None if None in redone else sum(filter(None, redone)),
        has_gpus=_has_gpus(launches),
        gpu_hours_saved=round(saved, 6),
        gpu_hours_idle=round(idle, 6),
        gpu_hours_protection=round(spent, 6),
        gpu_hours_net=round(saved - idle - spent, 6),
    )


def _protection(history: History, ended: float, period: Period) -> list[float]:
    """For each launch. What it cost the steps that were lost is a part of the repeated compute."""
    costs = [launch.protection_seconds or 0.0 for launch in history.launches]
    wall = _wall(history, ended)
    trained = wall - sum(each.downtime for each in history.interruptions)
    lasting = max(0.0, trained - sum(each.repeated for each in history.interruptions))
    lasting *= _wall(history, ended, period) / wall if wall else 0.0
    return [cost * lasting / max(trained, sum(costs)) if cost else 0.0 for cost in costs]


def _has_gpus(launches: Sequence[Launch]) -> bool | None:
    told = {launch.has_gpus for launch in launches}
    return True if True in told else False if told == {False} else None


def _failing_nodes(records: Sequence[Record], period: Period) -> list[FailingNode]:
    """The worst first."""
    kinds: dict[str, Counter[str]] = {}
    jobs: dict[str, dict[str, None]] = {}
    for record in records:
        failures = ((each.node, each.kind) for each in _failures(record) if period.holds(each.time))
        for (name, kind), times in Counter(failures).items():
            node = _host_of(name)
            kinds.setdefault(node, Counter())[kind] += times
            jobs.setdefault(node, {})[record.job] = None
    nodes = (FailingNode(node, own.total(), dict(own), list(jobs[node])) for node, own in kinds.items())
    return sorted(nodes, key=lambda each: (-each.failures, each.node))


def _host_of(name: str) -> str:
    """Without the id of the spare job that has brought it. An address has no such id."""
    host, _, suffix = name.rpartition(".")
    return host if suffix.isdecimal() and host.strip("0123456789.") else name


def _failures(record: Record) -> Iterator[Failure]:
    """A node counts once in an interruption, however many of its ranks have failed."""
    for each in record.history.interruptions:
        if each.blames_nodes:
            yield from (Failure(node, each.kind, each.began) for node in each.nodes)
    for event in record.history.failed_spares:
        yield Failure(event.node, "lost" if event.event == "node_lost" else "health", event.time)
    yield from record.history.timeline.unhealthy()


class Overview(Struct, frozen=True, kw_only=True):
    version: int = _OVERVIEW_VERSION
    job: str
    state_dir: str
    state: State
    is_stale: bool
    exit_status: int | None
    reason: str | None
    started: float | None
    updated: float | None
    coordinator: str | None
    step: int | None
    step_began: float | None
    steps_per_second: float | None
    nodes: tuple[NodeStatus, ...]
    survives: Survivability | None
    failure_cost: FailureCost | None
    protection_share: float | None
    interruptions: int
    downtime_seconds: float
    last_interruption: InterruptionLine | None


def overview_of(record: Record) -> Overview:
    history, status, ending = record.history, record.status, record.ending
    booked = [each for each in history.interruptions if each.outcome != "cancelled"]
    curve = history.curve
    step_began, step = curve[-1] if curve else (None, None)
    if status and status.step is not None:
        step_began, step = status.step_began, status.step
    return Overview(
        job=record.job,
        state_dir=str(record.state_dir),
        state=record.state,
        is_stale=record.state == "stale",
        exit_status=ending.status if ending else None,
        reason=ending.reason if ending else None,
        started=history.began if history.launch else None,
        updated=record.updated or None,
        coordinator=status.coordinator if status else None,
        step=step,
        step_began=step_began,
        steps_per_second=status.steps_per_second if status else None,
        nodes=_nodes(record),
        survives=status.survives if status and record.is_running else None,
        failure_cost=status.failure_cost if status and record.is_running else None,
        protection_share=status.protection_share if status and record.is_running else None,
        interruptions=len(booked),
        downtime_seconds=round(sum(each.downtime for each in history.interruptions), 4),
        last_interruption=line_of(booked[-1]) if booked else None,
    )


def _nodes(record: Record) -> tuple[NodeStatus, ...]:
    """Of a node that has gone, the events know more than a coordinator that came after it."""
    told = {
        name: NodeStatus(name, member.role, member.ranks, "unknown", member.note)
        for name, member in record.history.timeline.members.items()
    }
    if not record.status:
        return tuple(told.values())
    gone = {name: node for name, node in told.items() if node.role in ("lost", "released")}
    if not record.status.survives:  # It has not formed, so those are another launch's.
        gone = {}
    nodes = {node.name: node for node in record.status.nodes}
    return tuple((nodes | gone).values())
