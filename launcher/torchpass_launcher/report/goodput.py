"""Counts the seconds of training that have lasted, and what going back to a step takes off them."""

import bisect
from operator import attrgetter
from typing import NamedTuple


class _Point(NamedTuple):
    step: int
    useful: float
    """The reading when that step began."""


class Goodput:
    def __init__(self, now: float) -> None:
        self.curve: list[tuple[float, int]] = []
        """Times and steps, for the chart."""
        self._points: list[_Point] = []
        self._useful = 0.0
        self._running_since: float | None = now

    @property
    def step(self) -> int | None:
        return self._points[-1].step if self._points else None

    def stalled_since(self) -> float | None:
        """For a job that stands still: the middle of its last step, for want of better."""
        if len(self._points) < 2:
            return self.curve[-1][0] if self._points else None
        before, last = self._points[-2:]
        return self.curve[-1][0] + (last.useful - before.useful) / (last.step - before.step) / 2

    def reading(self, now: float) -> float:
        return self._useful + (0.0 if self._running_since is None else max(0.0, now - self._running_since))

    def note(self, step: int, now: float) -> None:
        if self._points and step < self._points[-1].step:  # The script has begun another loop.
            self.forget_steps()
        self.reach(step, now)

    def reach(self, step: int, now: float) -> None:
        """The job has come at least that far."""
        if not self._points or step > self._points[-1].step:
            self._points.append(_Point(step, self.reading(now)))
            self.curve.append((now, step))

    def assume_start(self, time: float, useful: float) -> None:
        """Step 0 began then, at that reading."""
        self._points.insert(0, _Point(0, min(useful, self._useful)))
        self.curve.append((time, 0))

    def stop(self, now: float) -> None:
        """An event tells of this afterwards, when later steps may have been noted."""
        self._useful, self._running_since = self.reading(now), None
        while self._points and self._points[-1].useful > self._useful:
            self._points.pop()
        while self.curve and self.curve[-1][0] > now:
            self.curve.pop()

    def start(self, now: float) -> None:
        self._running_since = now
        if self._points:
            self.curve.append((now, self._points[-1].step))

    def rewind(self, step: int) -> float:
        """While stopped. Returns the seconds of training since that step began."""
        place = bisect.bisect_left(self._points, step, key=attrgetter("step"))
        if place == len(self._points):
            reading = self._useful
        elif place == 0:
            reading = self._points[0].useful
        else:
            before, after = self._points[place - 1 : place + 1]
            share = (step - before.step) / (after.step - before.step)
            reading = before.useful + share * (after.useful - before.useful)
        self._points[place:] = [_Point(step, reading)]
        lost, self._useful = self._useful - reading, reading
        return lost

    def lose(self, seconds: float) -> None:
        """While stopped: back to a step that is not known."""
        self._useful -= seconds
        self.forget_steps()

    def forget_steps(self) -> None:
        self._points.clear()
