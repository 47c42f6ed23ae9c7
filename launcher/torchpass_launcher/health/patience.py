"""Deadlines that a suspended job does not use up."""

import itertools
import math
from collections.abc import Iterator

_SLICE = 0.25


def slices(seconds: float) -> Iterator[float]:
    """Wait for each in turn. However long this process stands still, it loses only one."""
    count = max(2, math.ceil(seconds / _SLICE))
    return itertools.repeat(seconds / count, count)
