"""The answer of `torchpass plan`. Its fields are those of the JSON output."""

from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct

from torchpass_launcher.errors import UsageError
from torchpass_launcher.planning import forecast
from torchpass_launcher.planning.forecast import RATE_UNIT, Assumptions, Forecast
from torchpass_launcher.planning.probability import count_interval
from torchpass_launcher.report.record import Record
from torchpass_launcher.wording import count

LEVEL = 0.9
PUBLISHED_RATE = 6.5
"""Of the cluster RSC-1, in Kokolis et al., arXiv 2410.21680."""

_SHORT_TABLE = 5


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
    expected_failures: float
    """Of training nodes."""
    assumptions: Assumptions
    measured: Measured | None
    torchrun: Forecast | None
    torchpass: list[Forecast]


def make_plan(job: Assumptions, measured: Measured | None, also: Iterable[int] = ()) -> Plan:
    if measured and measured.failures and forecast.is_hopeless(job):
        raise UsageError(
            f"these jobs lost {count(measured.failures, 'node')} in {measured.node_days:.3g} node-days, "
            "and at that rate too many would fail to hold spares for. "
            "Name more or longer jobs, or give --failure-rate."
        )
    needed = forecast.spares_needed(job)
    fewer = range(needed) if needed <= _SHORT_TABLE else (0, 1, needed // 4, needed // 2, needed - 1)
    return Plan(
        spares=needed,
        expected_failures=job.nodes * job.wear,
        assumptions=job,
        measured=measured,
        torchrun=forecast.under_torchrun(job),
        torchpass=[forecast.with_spares(job, each) for each in sorted({*fewer, needed, needed + 1, *also})],
    )


def rate_to_use(measured: Measured) -> float:
    """Having seen no failure does not make the rate 0. It can only rule out a high one."""
    return measured.failure_rate or min(PUBLISHED_RATE, measured.interval[1])
