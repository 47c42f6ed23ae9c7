"""The answer of `torchpass plan`, whose fields are its JSON: what a job can expect with and without spares.

Nodes fail independently and at a constant rate. `wear` is that rate multiplied by the job's length: one node
lasts with probability exp(-wear).
"""

import bisect
import functools
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec import Struct

from torchpass_launcher.errors import UsageError
from torchpass_launcher.planning.snapshots import SnapshotEstimate
from torchpass_launcher.report.record import Record
from torchpass_launcher.wording import count

HOUR = 3600.0
RATE_UNIT = 1000 * 24 * HOUR
"""Rates are failures in 1,000 node-days."""

_MOST_SPARES = 5000
_MOST_WEAR = 3.0
_LARGEST_EXPONENT = 50.0

_NEGLIGIBLE = 1e-13

LEVEL = 0.9
PUBLISHED_RATE = 6.5
"""Of the cluster RSC-1, in Kokolis et al., arXiv 2410.21680."""

_SHORT_TABLE = 5


class Assumptions(Struct, frozen=True, kw_only=True):
    nodes: int
    hours: float
    """Of training, were nothing to interrupt it or slow it down."""
    failure_rate: float
    confidence: float
    snapshot_overhead: float
    swap_seconds: float
    restart_seconds: float
    checkpoint_seconds: float
    """From one of the script's own checkpoints to the next."""
    snapshots: SnapshotEstimate | None = None
    """If the model is known."""

    @property
    def running_seconds(self) -> float:
        return self.hours * HOUR * (1 + self.snapshot_overhead)

    @property
    def wear(self) -> float:
        return self.failure_rate / RATE_UNIT * self.running_seconds


class Forecast(Struct, frozen=True, kw_only=True):
    spares: int
    chance_of_no_restart: float
    swaps: float
    restarts: float
    hours_to_finish: float
    useful_share: float
    """Of the wall clock."""
    useful_share_of_allocation: float
    """Of the node-hours, with those of the spares."""


def is_hopeless(job: Assumptions) -> bool:
    return job.wear > min(_MOST_WEAR, math.log1p(_MOST_SPARES / job.nodes))


def with_spares(job: Assumptions, spares: int) -> Forecast:
    """A training node's failure is a swap while a spare is left, and else a requeue."""
    restarts = expected_requeues(job.nodes, spares, job.wear)
    swaps = max(0.0, job.nodes * job.wear - restarts) if spares else 0.0
    redone = job.snapshots.mean_redone_seconds if job.snapshots else 0.0
    seconds = (
        job.running_seconds + swaps * (job.swap_seconds + redone) + restarts * (job.restart_seconds + redone)
    )
    return _forecast(job, spares, chance_to_last(job.nodes, spares, job.wear), swaps, restarts, seconds)


def under_torchrun(job: Assumptions) -> Forecast | None:
    """Each stretch between two checkpoints is tried until it gets through. None if it hardly ever would."""
    rate, work = job.nodes * job.failure_rate / RATE_UNIT, job.hours * HOUR
    stretch = min(job.checkpoint_seconds, work)
    if rate * stretch > _LARGEST_EXPONENT:
        return None
    stretches, rest = divmod(work, stretch)
    restarts = stretches * math.expm1(rate * stretch) + math.expm1(rate * rest)
    seconds = restarts * (1 / rate + job.restart_seconds) if restarts else work
    return _forecast(job, 0, math.exp(-rate * work), 0.0, restarts, seconds)


def _forecast(
    job: Assumptions, spares: int, chance: float, swaps: float, restarts: float, seconds: float
) -> Forecast:
    useful = job.hours * HOUR / seconds
    return Forecast(
        spares=spares,
        chance_of_no_restart=chance,
        swaps=swaps,
        restarts=restarts,
        hours_to_finish=seconds / HOUR,
        useful_share=useful,
        useful_share_of_allocation=useful * job.nodes / (job.nodes + spares),
    )


def chance_to_last(nodes: int, spares: int, wear: float) -> float:
    """That no more nodes fail than there are spares. Spares fail too."""
    if not wear:
        return 1.0
    total, log_failed = nodes + spares, math.log(-math.expm1(-wear))
    terms = (
        math.exp(_log_choices(total, failed) + failed * log_failed - (total - failed) * wear)
        for failed in range(spares + 1)
    )
    return min(1.0, math.fsum(terms))


def fewest_spares(nodes: int, wear: float, confidence: float) -> int:
    enough = 1
    while chance_to_last(nodes, enough, wear) < confidence:
        enough *= 2
    return bisect.bisect_left(
        range(enough), confidence, key=lambda spares: chance_to_last(nodes, spares, wear)
    )


def spares_that_pay(job: Assumptions, most: int) -> int:
    """Each further spare saves less than the one before, so this finds the first that costs more."""

    @functools.cache
    def useful(spares: int) -> float:
        return with_spares(job, spares).useful_share_of_allocation

    return bisect.bisect_left(range(most), True, key=lambda spares: useful(spares + 1) <= useful(spares))


def expected_requeues(nodes: int, spares: int, wear: float) -> float:
    """Each `spares + 1` failures are one requeue, after which the job has all of its spares again.

    Faults strike the first allocation's places as a Poisson stream, and miss where a node has gone already.
    `odds[i]` is the chance that the faults so far have made `least + i` failures.
    """
    total, cycle = nodes + spares, spares + 1
    least, odds, expected = 0, [1.0], 0.0
    for weight in _poisson(total * wear):
        if weight > _NEGLIGIBLE:
            expected += weight * sum(odd * (failures // cycle) for failures, odd in enumerate(odds, least))
        misses = [odd * (failures % cycle) / total for failures, odd in enumerate(odds, least)]
        hits = [odd - miss for odd, miss in zip(odds, misses, strict=True)]
        odds = [miss + hit for miss, hit in zip([*misses, 0.0], [0.0, *hits], strict=True)]
        likely = [index for index, odd in enumerate(odds) if odd > _NEGLIGIBLE]
        least, odds = least + likely[0], odds[likely[0] : likely[-1] + 1]
    return expected


def count_interval(observed: int, level: float) -> tuple[float, float]:
    """The means of a Poisson count that `observed` is in keeping with: Garwood's exact interval."""
    tail = (1 - level) / 2
    return _mean_at(observed - 1, 1 - tail) if observed else 0.0, _mean_at(observed, tail)


def _mean_at(count: int, chance: float) -> float:
    """The mean at which `count` or fewer have that chance."""
    low, high = 0.0, _far_above(count)
    for _ in range(60):
        mean = (low + high) / 2
        if math.fsum(_poisson_term(mean, each) for each in range(count + 1)) > chance:
            low = mean
        else:
            high = mean
    return high


def _poisson(mean: float) -> Iterator[float]:
    """The chance of 0, 1, 2 and so on, for as long as it matters."""
    return (_poisson_term(mean, count) for count in range(math.ceil(_far_above(mean)) if mean else 0))


def _poisson_term(mean: float, count: int) -> float:
    return math.exp(count * math.log(mean) - mean - math.lgamma(count + 1))


def _far_above(mean: float) -> float:
    return mean + 8 * math.sqrt(mean) + 20


def _log_choices(total: int, chosen: int) -> float:
    return math.lgamma(total + 1) - math.lgamma(chosen + 1) - math.lgamma(total - chosen + 1)


class Measured(Struct, frozen=True):
    """The failure rate that past jobs have met, from their records."""

    jobs: int
    node_days: float
    failures: int
    failure_rate: float
    interval: tuple[float, float]
    """Of the rate, at LEVEL."""


def measure(state_dirs: Iterable[Path]) -> Measured:
    timelines = [Record(state_dir).history.timeline for state_dir in dict.fromkeys(state_dirs)]
    exposure = sum(timeline.seconds("training", "spare") for timeline in timelines) / RATE_UNIT
    if not exposure:
        raise UsageError("none of these jobs has started training. Name others, or give --failure-rate.")
    failures = sum(timeline.used_up for timeline in timelines)
    low, high = count_interval(failures, LEVEL)
    return Measured(
        len(timelines), 1000 * exposure, failures, failures / exposure, (low / exposure, high / exposure)
    )


class Plan(Struct, frozen=True, kw_only=True):
    version: int = 1
    spares: int
    """The number to hold: no more than pay for themselves."""
    spares_for_confidence: int
    expected_failures: float
    """Of training nodes."""
    assumptions: Assumptions
    measured: Measured | None
    torchrun: Forecast | None
    torchpass: list[Forecast]


def make_plan(job: Assumptions, measured: Measured | None, also: Iterable[int] = ()) -> Plan:
    if measured and measured.failures and is_hopeless(job):
        raise UsageError(
            f"these jobs lost {count(measured.failures, 'node')} in {measured.node_days:.3g} node-days, "
            "and at that rate too many would fail to hold spares for. "
            "Name more or longer jobs, or give --failure-rate."
        )
    if is_hopeless(job):
        raise UsageError(
            f"{-math.expm1(-job.wear):.0%} of the nodes would fail, which is too many to hold spares for. "
            "Check that --failure-rate counts failures in 1,000 node-days, or plan for fewer hours."
        )
    needed = fewest_spares(job.nodes, job.wear, job.confidence)
    fewer = range(needed) if needed <= _SHORT_TABLE else (0, 1, needed // 4, needed // 2, needed - 1)
    paying = spares_that_pay(job, needed)
    return Plan(
        spares=paying,
        spares_for_confidence=needed,
        expected_failures=job.nodes * job.wear,
        assumptions=job,
        measured=measured,
        torchrun=under_torchrun(job),
        torchpass=[
            with_spares(job, each) for each in sorted({*fewer, paying, paying + 1, needed, needed + 1, *also})
        ],
    )


def rate_to_use(measured: Measured) -> float:
    """Having seen no failure does not make the rate 0. It can only rule out a high one."""
    return measured.failure_rate or min(PUBLISHED_RATE, measured.interval[1])
