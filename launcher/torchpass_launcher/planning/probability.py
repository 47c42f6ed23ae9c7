"""The probabilities that a plan needs, for nodes that fail independently and at a constant rate.

`wear` is that rate multiplied by the job's length: one node lasts with probability exp(-wear).
"""

import bisect
import math
from collections.abc import Iterator

_NEGLIGIBLE = 1e-13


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
