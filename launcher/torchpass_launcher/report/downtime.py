"""Books each interruption's time, so that no second is counted twice."""

import bisect
from collections.abc import Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Literal, NamedTuple

from torchpass_launcher.report.entries import Sample

Outcome = Literal["recovered", "cancelled", "ended", "ongoing"]

_NO_NODES_FAULT = ("drain", "reboot", "maintenance", "expiry", "migrate", "signal", "script", "job")


@dataclass(slots=True)
class Interruption:
    """One stop in training, and what it cost."""

    began: float
    ended: float
    cause: str
    kind: str
    """A move's trigger, a fault's kind, "script", or "job" where the whole job was stopped."""
    nodes: tuple[str, ...]
    is_announced: bool = False
    outcome: Outcome = "ongoing"
    rung: str | None = None
    to: tuple[str, ...] = ()
    step: int | None = None
    """At which training went on."""
    steps_redone: int | None = None
    detection: float | None = 0.0
    """None if the record does not tell."""
    transfer: float = 0.0
    reconnection: float = 0.0
    queue: float = 0.0
    """The part of the preparation that was spent waiting for Slurm."""
    background: float = 0.0
    """Preparation while training went on."""
    repeated: float = 0.0
    is_estimated: bool = False
    """Whether `repeated` rests on an assumption."""
    trained_before: float = 0.0
    """Seconds since the interruption before."""
    has_snapshot: bool = False
    gpus: int = 0

    @property
    def downtime(self) -> float:
        return max(0.0, self.ended - self.began)

    @property
    def preparation(self) -> float:
        return max(0.0, self.downtime - (self.detection or 0.0) - self.transfer - self.reconnection)

    @property
    def counts(self) -> bool:
        """Towards the share that lost no progress."""
        return self.outcome in ("recovered", "ended")

    @property
    def blames_nodes(self) -> bool:
        return self.kind not in _NO_NODES_FAULT and self.outcome != "cancelled"

    def take_phases(self, phases: Mapping[str, float]) -> None:
        """In a warm restart, `restore` is the script's set-up more than anything."""
        moving = ("save", "transfer", "restore") if self.rung == "live_swap" else ("save", "transfer")
        self.transfer = sum(phases.get(name, 0.0) for name in moving)
        self.reconnection, self.queue = phases.get("reconnect", 0.0), phases.get("queue", 0.0)
        if self.is_announced:
            self.background = phases.get("prepare", 0.0) + phases.get("agree", 0.0)


class _Point(NamedTuple):
    step: int
    useful: float
    """The reading when that step began."""


class Goodput:
    """Counts the seconds of training that have lasted, and what going back to a step takes off them."""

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


class DowntimeAccount:
    """Books each interruption's time, from the events and samples that `History` gives it in order."""

    def __init__(self, now: float, checkpoint_interval: float) -> None:
        self.interruptions: list[Interruption] = []
        self._goodput = Goodput(now)
        self.curve = self._goodput.curve
        self.gpus = 0
        self.restarting: list[Interruption] = []
        """Cold restarts and requeues with no step since: the next one shows what they have cost."""
        self._checkpoint_interval = checkpoint_interval
        self._earliest = now
        self._has_samples = False
        self._first_step: tuple[float, float] | None = None
        """Where no sample tells better, step 0 is taken to have begun at this time and reading."""
        self._furthest = 0
        self._reading_at_restart = self._reading_at_start = 0.0

    @property
    def awaits_sample(self) -> bool:
        return bool(self.restarting) and self._has_samples

    def begin_anew(self, ended: float, now: float) -> None:
        """A launch that owes nothing to the one before."""
        self._goodput.stop(ended)
        self._goodput.forget_steps()
        self._goodput.start(now)
        self._earliest, self._has_samples, self._furthest = now, False, 0
        self._reading_at_restart = self._reading_at_start = self._goodput.reading(now)
        self._first_step = (now, self._reading_at_start)

    def note_training(self, now: float) -> None:
        if self._first_step:
            self._first_step = (now, self._goodput.reading(now))

    def note_overrun(self, step: int) -> None:
        """A step that a rank has begun after a fault."""
        self._furthest = max(self._furthest, step)

    def note_sample(self, sample: Sample) -> None:
        self._has_samples, self._first_step = True, None
        if self.restarting and sample.time >= self.restarting[-1].ended:
            stored = self.restarting[-1].step
            if stored is not None and sample.step >= stored:  # It has overtaken the event that says so.
                self.resume(sample.time, stored)
            else:
                self._settle(sample.time, sample.step if sample.is_absolute else None)
        if not self.restarting:
            self._furthest = sample.step
            self._goodput.note(sample.step, sample.time)

    def stalled_since(self) -> float | None:
        return self._goodput.stalled_since() if self._has_samples and not self.restarting else None

    def note_cancelled(self, move: Interruption) -> None:
        """Most are cancelled before anything has paused."""
        reading_at_start = self._reading_at_start
        if move.downtime:
            self.open(move)
            self.go_on(move)
        else:
            self.interruptions.append(move)
        self._reading_at_start = reading_at_start

    def open(self, interruption: Interruption) -> None:
        """Training has stopped."""
        began = max(interruption.began, self._earliest)
        if interruption.detection:
            interruption.detection = max(0.0, interruption.detection - (began - interruption.began))
        interruption.began, interruption.ended = began, max(began, interruption.ended)
        self.give_up_on_steps(began, is_final=False)
        self._goodput.stop(began)
        interruption.gpus = self.gpus
        interruption.trained_before = max(0.0, self._goodput.reading(began) - self._reading_at_start)
        self.interruptions.append(interruption)
        self._earliest = interruption.ended

    def go_on(self, interruption: Interruption) -> None:
        """From a snapshot, or from where it stood."""
        self.give_up_on_steps(interruption.began)
        if interruption.step is not None:
            self._goodput.stop(interruption.began)
            self._reach(interruption.step + (interruption.steps_redone or 0), interruption.began)
            if not interruption.is_announced:
                interruption.repeated = self._goodput.rewind(interruption.step)
                interruption.is_estimated = not self._has_samples and interruption.repeated > 0
            self._furthest = interruption.step
        self._start(interruption.ended)

    def await_steps(self, interruption: Interruption) -> None:
        self.restarting.append(interruption)
        self._earliest = interruption.ended

    def resume(self, now: float, step: int) -> None:
        """From a stored snapshot, which may be another job's."""
        if self.restarting:
            self.restarting[-1].has_snapshot = True
            self._settle(now, step)
        self._first_step = None
        self._goodput.reach(step, now)

    def give_up_on_steps(self, now: float, is_final: bool = True) -> None:
        """A script that shows steps has been down until now. One that does not, until it was started."""
        if self.awaits_sample:
            self.restarting[-1].ended = max(now, self.restarting[-1].ended)
        if self.restarting and (is_final or not self._has_samples):
            self._settle(self.restarting[-1].ended, None)

    def _settle(self, now: float, step: int | None) -> None:
        """Training has begun again. What was lost, the first of several restarts has lost."""
        first, last = self.restarting[0], self.restarting[-1]
        last.ended = max(now, last.ended)
        if step is None:
            since_restart = max(0.0, self._goodput.reading(now) - self._reading_at_restart)
            first.repeated, first.is_estimated = min(self._checkpoint_interval / 2, since_restart), True
            self._goodput.lose(first.repeated)
        else:
            if self._has_samples and self._goodput.step is not None:
                first.steps_redone = max(0, self._furthest - step)
            self._reach(max(step, self._furthest), first.began)
            first.repeated = self._goodput.rewind(step)
        for each in self.restarting:
            each.step = step
        self._furthest = step or 0
        self.restarting, self._first_step = [], None
        self._start(last.ended)
        if not last.has_snapshot:
            self._reading_at_restart = self._reading_at_start

    def _reach(self, step: int, now: float) -> None:
        if self._first_step:
            self._goodput.assume_start(*self._first_step)
            self._first_step = None
        self._goodput.reach(step, now)

    def _start(self, now: float) -> None:
        self._goodput.start(now)
        self._earliest, self._reading_at_start = now, self._goodput.reading(now)
