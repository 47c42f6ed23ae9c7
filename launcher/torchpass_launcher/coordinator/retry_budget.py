"""Tells a stray death from a sick node, and a sick node from a broken program."""

from dataclasses import dataclass
from typing import Literal

_ON_ONE_NODE = 3
_IN_ALL = 10
_FORGIVEN_AFTER_STEPS = 10
_MOVE_IS_RECENT = 600.0

Judgement = Literal["retry", "move", "give up"]


@dataclass
class _Run:
    """Failures with hardly any training between them."""

    count: int = 0
    finished: int = 0
    at: float = 0.0
    has_moved: bool = False

    def extended(self, finished: int, now: float) -> "_Run":
        # Only steps forgive. An attempt may last for hours, and still get nowhere.
        run = _Run() if finished >= self.finished + _FORGIVEN_AFTER_STEPS else self
        return _Run(run.count + 1, finished, now, run.has_moved)


class RetryBudget:
    def __init__(self) -> None:
        self._ranks: dict[int, _Run] = {}
        self._job = _Run()

    def judge(self, rank: int, finished: int, now: float) -> Judgement:
        run = self._ranks[rank] = self._ranks.get(rank, _Run()).extended(finished, now)
        if run.has_moved:
            return "give up"
        run.has_moved = run.count >= _ON_ONE_NODE
        return "move" if run.has_moved else "retry"

    def is_trying_a_move(self, now: float) -> bool:
        """Whether a rank's next failure would show that its node was not the cause."""
        return any(run.has_moved and now <= run.at + _MOVE_IS_RECENT for run in self._ranks.values())

    def is_going_nowhere(self, finished: int, now: float) -> bool:
        """For failures that strike a different rank each time. Any finished step is progress."""
        previous = self._job if finished <= self._job.finished else _Run()
        self._job = previous.extended(finished, now)
        return self._job.count > _IN_ALL
