"""A rank's part in `--snapshot-every auto`, where the ranks agree on the boundary of each snapshot.

In one round the coordinator names the interval. When that is nearly over, each rank offers a boundary that
is still some way off, and the coordinator orders the latest of them. Each rank reports once its copy is on a
second node. Nobody waits for any of this: a rank that hears too late leaves the snapshot out, and the job
keeps the one before.
"""

import math
import threading
import time
from collections.abc import Callable, Collection

from torchpass_hpc.wire import messages as m
from torchpass_hpc.wire.packets import Message
from torchpass_hpc.worker.cost_meter import CostMeter

_OVERDUE = 10
"""Times the interval, by the clock. Steps may have become far longer, or be far apart."""
_LONGEST_DEFERRAL = 60.0
_UNDECIDED = 2


class SnapshotRounds:
    """Knows which snapshots the rank holds, which it may let go of, and where the next one is due.

    The connection's thread calls `obey`, and the script's thread the rest.
    """

    def __init__(
        self, send: Callable[[Message], None], is_fresh: bool, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.keep: m.Boundary | None = None
        """The latest that the whole job is known to have."""
        self.pins: Callable[[], Collection[m.Boundary | None]] = tuple
        self.fingerprints: m.Fingerprints = {}
        """Of the latest snapshot's replicated state."""
        self._send = send
        self._lock = threading.RLock()
        self._clock = clock
        self._meter = CostMeter(clock)
        self._held: dict[m.Boundary, m.SnapshotId | None] = {}
        """None for one that the rank's previous process has taken. This one says when it may go."""
        self._replicated: set[m.Boundary] = set()
        self._sending: m.Boundary | None = None
        self._plan: m.PlanSnapshot | None = None
        self._to_report: m.Round | None = None
        self._target: m.Boundary | None = (0, 0) if is_fresh else None
        self._is_starting = is_fresh
        """Until the first step is over. The snapshots before and after it need no agreement."""
        self._at: m.Boundary = (0, -1)
        self._last_safe: m.Boundary = (0, -1)
        self._loop_length = math.inf
        self._is_due = self._is_at_boundary = False
        self._is_quiet = True
        self._steps = math.inf
        """Since its latest snapshot. A new process goes by its peers' count."""
        self._taken_at = self._clock()
        self._ripe_at: float | None = None

    @property
    def oldest(self) -> m.Boundary | None:
        with self._lock:
            return min(self._held, default=None)

    @property
    def latest(self) -> m.Boundary | None:
        with self._lock:
            return max(self._held, default=None)

    @property
    def is_sending(self) -> bool:
        return self._sending is not None

    @property
    def step_seconds(self) -> float:
        with self._lock:
            return self._meter.step_seconds

    def holds(self, boundary: m.Boundary) -> bool:
        return boundary in self._held

    def obey(self, order: m.ToWorker) -> None:
        with self._lock:
            match order:
                case m.PlanSnapshot():
                    self._settle(order.keep)
                    self._plan = order
                case m.SnapshotAt():
                    self._plan, self._to_report = None, order.round
                    if order.boundary and order.boundary > self._last_safe:
                        self._target = order.boundary
                case m.SnapshotReplicated() if order.boundary in self._held:
                    self._replicated.add(order.boundary)
                    self._sending = None if self._sending == order.boundary else self._sending
                case m.ProposeStop():
                    self._cancel()
                    self._settle(order.keep)
                case m.Abort():
                    self._cancel()
                case m.Commit(boundary=tuple() as boundary):
                    self._cancel()
                    self.keep = order.keep or boundary
                    self._held = {at: each for at, each in self._held.items() if at in (boundary, self.keep)}
                    self._replicated &= self._held.keys() - {boundary}
                    self._sending = boundary
                    if order.keep:
                        self._held.setdefault(order.keep, None)
            self._answer()

    def is_due_at(self, boundary: m.Boundary) -> bool:
        return (target := self._target) is not None and boundary >= target

    def arrive(self, mark: m.SnapshotId, ends_step: bool, is_safe: bool) -> bool:
        """Whether a snapshot is due at this boundary."""
        with self._lock:
            if mark.boundary[0] > self._at[0] and self._at[1] >= 0:
                self._loop_length = self._at[1] + 1
            self._at, self._is_at_boundary = mark.boundary, True
            self._meter.arrive(ends_step)
            self._steps += ends_step
            self._is_due = is_safe and self.is_due_at(mark.boundary)
            if is_safe:
                self._last_safe = mark.boundary
            if self._is_due:
                self._is_starting &= not mark.finished and not self._held
                self._target = (mark.boundary[0], mark.boundary[1] + 1) if self._is_starting else None
                self._held[mark.boundary] = mark
            return self._is_due

    def leave(self, is_taken: bool, is_quiet: bool) -> None:
        """`is_quiet` is False while a write is in flight, which would rule a snapshot out."""
        with self._lock:
            if self._is_due and not is_taken:
                self._held.pop(self._at, None)
            self._meter.leave(self._is_due, self._sending is not None)
            if self._is_due:
                self._steps, self._taken_at, self._ripe_at = 0, self._clock(), None
            self._is_due, self._is_at_boundary, self._is_quiet = False, False, is_quiet
            self._answer()

    def note_search(self, seconds: float) -> None:
        with self._lock:
            self._meter.note_search(seconds)

    def make_room(self) -> None:
        """Before a snapshot. Until now the one before `keep` could serve, should a GPU's error taint that."""
        with self._lock:
            self._evict([each for each in self._held if self.keep and each < self.keep])

    def note_taken(self, mark: m.SnapshotId, is_for_stop: bool) -> None:
        with self._lock:
            if is_for_stop:
                self._held[mark.boundary] = mark
            if mark.boundary in self._held:
                self._sending = mark.boundary

    def if_held(self, boundary: m.Boundary, hand_over: Callable[[], None]) -> None:
        """A stop may have called the snapshot off while it was being taken."""
        with self._lock:
            if boundary in self._held:
                hand_over()

    def give_up(self, boundary: m.Boundary) -> None:
        """That snapshot will not be handed over after all."""
        with self._lock:
            self._evict([boundary])
            self._answer()

    def go_to(self, mark: m.SnapshotId) -> None:
        """The rank has paused there, or has been restored to it. The commit is still to come."""
        with self._lock:
            self._at = self._last_safe = mark.boundary
            self._is_due = self._is_at_boundary = False
            self._meter.skip_step()

    def note_restored(self, mark: m.SnapshotId) -> None:
        with self._lock:
            self._held[mark.boundary] = mark
            self.go_to(mark)

    def _cancel(self) -> None:
        self._plan = self._to_report = self._target = None
        self._is_starting = False

    def _settle(self, keep: m.Boundary | None) -> None:
        """Later ones are of no use. The agent hears that before it can be told to expect the next."""
        self.keep = keep or self.keep
        later = sorted(each for each in self._held if not self.keep or each > self.keep)
        # A new coordinator knows of none, but its predecessor may have told other ranks to keep a later one.
        self._evict(later if keep else later[_UNDECIDED - bool(self.keep) :])

    def _evict(self, boundaries: list[m.Boundary]) -> None:
        for boundary in boundaries:
            if boundary in self._held and boundary not in self.pins():
                del self._held[boundary]
                self._replicated.discard(boundary)
                self._sending = None if self._sending == boundary else self._sending
                self._send(m.SnapshotEvicted(boundary))

    def _answer(self) -> None:
        if self._is_at_boundary or self._target or self._sending:
            return
        meter = self._meter
        if self._to_report:
            held = tuple(filter(None, map(self._held.get, sorted(self._replicated))))
            costs = (meter.stall, meter.delay, meter.step_seconds)
            self._send(m.SnapshotDone(self._to_report, held, *costs, self.fingerprints))
            self._to_report = None
        elif self._plan and (boundary := self._offer(self._plan)):
            self._send(m.SnapshotOffer(self._plan.round, boundary))
            self._plan = None

    def _offer(self, plan: m.PlanSnapshot) -> m.Boundary | None:
        meter, now = self._meter, self._clock()
        step = plan.step_seconds or plan.lead
        is_overdue = now > self._taken_at + _OVERDUE * plan.steps * step
        if self._steps + plan.lead // step + 1 < plan.steps and not is_overdue:
            return None
        self._ripe_at = self._ripe_at or now
        if (meter.needs_quiet_steps or not self._is_quiet) and now < self._ripe_at + _LONGEST_DEFERRAL:
            return None
        iteration = (meter.step_seconds or step) / meter.iterations
        index = self._at[1] + int((min(meter.seconds_in_iteration, iteration) + plan.lead) / iteration) + 1
        if self._at[1] >= self._loop_length or index < self._loop_length:
            return self._at[0], index
        loops, index = divmod(index, int(self._loop_length))  # A wrong guess only makes it come late or miss.
        return self._at[0] + loops, index
