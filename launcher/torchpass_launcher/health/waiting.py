"""Waiting for a child, with deadlines that a suspended job does not use up."""

import itertools
import math
import select
from collections.abc import Iterator

_SLICE = 0.25


def slices(seconds: float) -> Iterator[float]:
    """Wait for each in turn. However long this process stands still, it loses only one."""
    count = max(2, math.ceil(seconds / _SLICE))
    return itertools.repeat(seconds / count, count)


def is_readable(pipe: int, seconds: float) -> bool:
    """Not by `select`, which refuses descriptors from 1,024 up. A large job's coordinator has those."""
    poller = select.poll()
    poller.register(pipe, select.POLLIN)
    return bool(poller.poll(1000 * seconds))
