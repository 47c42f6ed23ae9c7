"""What a job can expect with a number of spares, and under plain torchrun."""

import math

from msgspec import Struct

from torchpass_launcher.errors import UsageError
from torchpass_launcher.planning import probability

HOUR = 3600.0
RATE_UNIT = 1000 * 24 * HOUR
"""Rates are failures in 1,000 node-days."""

_MOST_SPARES = 5000
_MOST_WEAR = 3.0
_LARGEST_EXPONENT = 50.0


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


def spares_needed(job: Assumptions) -> int:
    if is_hopeless(job):
        raise UsageError(
            f"{-math.expm1(-job.wear):.0%} of the nodes would fail, which is too many to hold spares for. "
            "Check that --failure-rate counts failures in 1,000 node-days, or plan for fewer hours."
        )
    return probability.fewest_spares(job.nodes, job.wear, job.confidence)


def with_spares(job: Assumptions, spares: int) -> Forecast:
    """A training node's failure is a swap while a spare is left, and else a requeue that loses no work."""
    restarts = probability.expected_requeues(job.nodes, spares, job.wear)
    swaps = max(0.0, job.nodes * job.wear - restarts) if spares else 0.0
    seconds = job.running_seconds + swaps * job.swap_seconds + restarts * job.restart_seconds
    return _forecast(
        job, spares, probability.chance_to_last(job.nodes, spares, job.wear), swaps, restarts, seconds
    )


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
