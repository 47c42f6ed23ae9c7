"""The stretch of time that a report covers."""

import math
from typing import NamedTuple


class Period(NamedTuple):
    since: float = -math.inf
    until: float = math.inf

    def holds(self, moment: float) -> bool:
        return self.since <= moment < self.until

    def overlap(self, began: float, ended: float) -> float:
        return max(0.0, min(ended, self.until) - max(began, self.since))


ALL_TIME = Period()
