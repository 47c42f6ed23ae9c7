"""Takes this rank's snapshots, into a few buffers in turn, and hands them to the agent.

By default the ranks agree on each snapshot, and no step waits for one. Two buffers are enough then: one holds
the snapshot that the whole job has, and the other the next.

With a fixed interval there are three. Before its first backward pass a step waits until its snapshot is on a
second node. So whoever finishes a step knows that all ranks can return to its start, and the two snapshots
before it are no longer needed. That leaves one buffer to be pinned while a signal handler's effect lasts.
"""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import xxhash
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torchpass_hpc.comms.errors import classify
from torchpass_hpc.garbage import gc_paused
from torchpass_hpc.patching import patch_before
from torchpass_hpc.refusal import Refusal, describe
from torchpass_hpc.snapshot.layout import LiveTensors, ReplicaSlice, SlicePlan
from torchpass_hpc.snapshot.writer import SnapshotWriter
from torchpass_hpc.wire import messages as m
from torchpass_hpc.wire.archive_header import replicas_named_in
from torchpass_hpc.worker.connection import AgentConnection, shorten
from torchpass_hpc.worker.mailbox import Mailbox
from torchpass_hpc.worker.protection import Protection
from torchpass_hpc.worker.room import SnapshotRoom
from torchpass_hpc.worker.rounds import SnapshotRounds
from torchpass_hpc.worker.signal_handlers import SignalHandlers
from torchpass_hpc.writes.retention import Retention

_BUFFERS, _BUFFERS_WITH_ROUNDS = 3, 2
_FIRST_COPY_PATIENCE = 1.0
"""Once a step is over, a lost node with no copy ends the job. So the very first is given a moment."""
_MAX_BACKOFF = 64
_REVIEW_SECONDS = 20.0
_TOLERABLE_WAIT = 0.1
_POLL_INTERVAL = 0.001
_PIN_PATIENCE = 3.0
_WORTH_TOUCHING = 1 << 20
_BEFORE_ALL: m.Boundary = (-1, 0)
_BACKWARD_PASSES_OF_TRAINING = 3
"""For a script with no optimizer. A set-up may well try one or two."""


class Snapshotter:
    """Owns the snapshot buffers, and decides when a snapshot is due and which buffer it overwrites.

    The script's thread calls it, apart from `obey`. A copy from a GPU is handed over by a thread of its own.
    """

    def __init__(self, connection: AgentConnection, mailbox: Mailbox, protection: Protection) -> None:
        self.every = connection.welcome.snapshot_every
        self.seconds_waited = 0.0
        """By backward passes, for copies. A wait that a failure ends is downtime."""
        self._connection = connection
        self._mailbox = mailbox
        self._protection = protection
        first = connection.welcome.first_rank
        self._slice_plan = SlicePlan(
            connection.welcome.rank, range(first, first + connection.welcome.nproc), is_alone=not self.every
        )
        self.rounds: SnapshotRounds | None = None
        if self.every == "auto":
            self.rounds = SnapshotRounds(connection.send, connection.welcome.origin == "fresh")
            self.rounds.pins = lambda: (self._pinned, self._own_pin)
        self.retention = Retention(connection.send, lambda: mailbox.abort is not None, bool(self.rounds))
        self._room = SnapshotRoom(connection)
        self._buffers_lock = threading.RLock()
        """Held while the script's thread changes which buffers there are, or fills one."""
        self._is_filled = False
        self._is_due = False
        self._awaits_first_copy = connection.welcome.origin == "fresh"
        self._stopped_at = _BEFORE_ALL
        self._own_pin: m.Boundary | None = None
        self._overlaps = True
        self._touched = 0
        self._latest: SnapshotWriter | None = None
        self._handing_over: threading.Thread | None = None
        self._held: dict[m.Boundary, SnapshotWriter] = {}
        self._inherited: set[m.Boundary] = set()
        """Those that the agent has kept for this generation. Another process may have taken them."""
        self._free: list[SnapshotWriter] = []
        self._failures = 0
        self._to_skip = 0
        self._waited = 0.0
        self._since = time.monotonic()
        self._last_boundary = _BEFORE_ALL
        self._pinned: m.Boundary | None = None
        self._asked_to_pin: m.Boundary | None = None
        self._handlers = SignalHandlers(self._on_signal_handler)
        self._backward_passes = 0
        self._has_trained = False
        patch_before(torch.autograd, "backward", self._before_backward)
        # A hand-over polls an event, which no thread may do during a capture.
        patch_before(torch.cuda.CUDAGraph, "capture_begin", self.wait_until_handed_over)
        register_optimizer_step_pre_hook(self._before_optimizer_step)
        if self.every:
            self._handlers.install()

    def obey(self, order: m.ToWorker) -> None:
        """It is shown every order."""
        match order:
            case m.ReplicaMismatch():
                self._slice_plan.vetoed.update(order.sets)
            case m.Pin():
                self._pinned = order.boundary
            case m.Retained():
                self.retention.obey(order)
            case m.Room():
                self._room.obey(order)
                if order.no_snapshots and self.every:
                    threading.Thread(target=self._give_back, daemon=True).start()
            case m.Commit(is_member=True):
                self._inherited = set(filter(None, (order.boundary, order.keep)))
            case m.Raise():
                self._stopped_at = self._last_boundary
        if rounds := self.rounds:
            rounds.obey(order)

    @property
    def retained(self) -> m.Boundary | None:
        """A snapshot, older than the latest few, that the job may still go back to."""
        return self.rounds.oldest if self.rounds else self.retention.order.among(self._held)

    @property
    def oldest(self) -> m.Boundary | None:
        """Like `retained`, but also counts the snapshot from before a signal handler."""
        return min(filter(None, (self.retained, self._pinned)), default=None)

    def is_retained(self, boundary: m.Boundary) -> bool:
        """Whether the job may go back to that snapshot, however many have followed it."""
        return self.rounds.holds(boundary) if self.rounds else boundary == self.retained

    @property
    def slice_plan(self) -> SlicePlan:
        return self._slice_plan

    @property
    def is_handing_over(self) -> bool:
        return bool(self._handing_over and self._handing_over.is_alive())

    def is_due_at(self, boundary: m.Boundary, finished: int, is_first: bool) -> bool:
        if self.rounds:
            return self.rounds.is_due_at(boundary)
        return isinstance(self.every, int) and self.every > 0 and (is_first or finished % self.every == 0)

    def arrive(self, mark: m.SnapshotId, is_first: bool, ends_step: bool, is_safe: bool) -> bool:
        """At each boundary. Whether a snapshot is due there."""
        self._is_filled = False
        self._heed_room()
        if self.rounds:
            self._is_due = self.rounds.arrive(mark, ends_step, is_safe)
        else:
            self._is_due = self.is_due_at(mark.boundary, mark.finished, is_first)
        return self._is_due

    def wants_one(self) -> bool:
        """At a boundary where one can be taken."""
        self._handlers.note_step()
        if not (self.every and self._is_due):
            return False
        self._to_skip -= 1
        return self._to_skip < 0 or self.rounds is not None

    def note_search(self, seconds: float) -> None:
        """One that no snapshot has come of."""
        if self.rounds:
            self.rounds.note_search(seconds)

    def leave(self, boundary: m.Boundary, is_quiet: bool) -> None:
        if self.rounds:
            self.rounds.leave(self._last_boundary == boundary, is_quiet)

    def begin(self, fill: Callable[[SnapshotWriter], None]) -> SnapshotWriter:
        if not self.every and (obstacle := self._room.obstacle_to_move()):
            raise Refusal(obstacle)
        with self._buffers_lock:
            writer = self._fill(fill)
            self._is_filled = True
        return writer

    def _fill(self, fill: Callable[[SnapshotWriter], None]) -> SnapshotWriter:
        if not self.rounds:
            self.wait()
        self._wait_until_pinned()
        if self.rounds:
            self._make_room(self.rounds)
        elif len(self._held) >= _BUFFERS and not self._free:
            oldest = next(each for each in self._held if each not in (self._pinned, self.retained))
            self._connection.send(m.SnapshotEvicted(oldest))
            self._free.append(self._held.pop(oldest))
        if not self._free:
            self._free.append(SnapshotWriter(self._slice_plan))
        writer = self._free[-1]
        writer.restart()
        writer.overlaps = self._overlaps
        try:
            with gc_paused():
                fill(writer)
        except BaseException:
            writer.restart()  # Or it would keep the tensors that it has found alive.
            raise
        self._latest = writer if writer.is_staged else None
        return writer

    def finish(self, mark: m.SnapshotId, is_for_stop: bool = False) -> None:
        """Hands over what `begin` has filled."""
        with self._buffers_lock:
            self._is_filled = False
            self._finish(mark, is_for_stop)
        if self._room.verdict.no_snapshots and not is_for_stop:
            self._give_back()

    def _finish(self, mark: m.SnapshotId, is_for_stop: bool) -> None:
        writer = self._free.pop()
        self._mailbox.unacknowledged = self._last_boundary = mark.boundary
        self.retention.note_snapshot(mark.boundary)
        self._protection.set_snapshots(bool(self.every))
        if self.rounds:
            self.rounds.note_taken(mark, is_for_stop)
        if writer.is_staged:
            arguments = (writer, mark, self._mailbox.aborts)
            self._handing_over = threading.Thread(target=self._hand_over_later, args=arguments, daemon=True)
            self._handing_over.start()
        else:
            self._hand_over(writer, mark)
        if self.every:
            self._held[mark.boundary], self._failures = writer, 0
            self._touch_like(writer)
        else:
            self.wait_until_handed_over()
            writer.close()

    @contextmanager
    def lending(self, boundary: m.Boundary) -> Iterator[SnapshotWriter]:
        """For the slices of a small snapshot, which a donation makes a full one."""
        assert self.rounds
        with self._buffers_lock:
            self._make_room(self.rounds)
            self._held[boundary] = self._free.pop() if self._free else SnapshotWriter(self._slice_plan)
            self._held[boundary].restart()
            yield self._held[boundary]

    def wait_until_handed_over(self) -> None:
        if self._handing_over:
            self._handing_over.join()
            self._handing_over = None

    def keep_only(self, boundary: m.Boundary) -> None:
        """A generation begins there, and the agent has let go of the snapshots that it does not need."""
        is_kept = self.rounds.holds if self.rounds else lambda each: each == boundary
        with self._buffers_lock:
            self._free += [self._held.pop(other) for other in list(self._held) if not is_kept(other)]
        self._last_boundary = self._stopped_at = boundary
        self.retention.begin_generation(boundary)
        self._waited, self._since = 0.0, time.monotonic()

    def fail(self, reason: str) -> None:
        """It may work later, but each try costs time."""
        self._failures += 1
        self._to_skip = min(2**self._failures, _MAX_BACKOFF) - 2
        self._protection.set_snapshots(False)
        if self._failures > 1:  # Before the first step, a save function may lack the loop's variables.
            self._connection.send(m.Notice(shorten(f"no snapshot to go back to after a failure: {reason}")))

    def stop(self, reason: str) -> None:
        if self.every:
            self.wait_until_handed_over()
            self.every, self.rounds, self._slice_plan.is_alone = 0, None, True
            self._protection.set_snapshots(False)
            self._connection.send(
                m.Notice(f"{reason}. Going on as with --snapshot-every 0", topic="no snapshots")
            )
            self._give_back()

    def check_room(self, tensors: list[Any], live_tensors: LiveTensors, is_early: bool) -> None:
        """Before the first step, and whenever the state may have grown."""
        rank, buffers = self._slice_plan.rank, _BUFFERS_WITH_ROUNDS if self.rounds else _BUFFERS
        copied, sent = self._slice_plan.estimate(tensors, live_tensors) if self.every else (0, 0)
        alone, _ = SlicePlan(rank, range(rank, rank + 1)).estimate(tensors, live_tensors)
        self._room.ask(buffers * copied, buffers * sent, alone)
        self._heed_room()
        if is_early and not self._room.is_ample and self.every in ("auto", 1):
            self._is_due = False  # The next boundary has one in any case.

    def _heed_room(self) -> None:
        verdict = self._room.verdict
        if verdict.no_snapshots:
            self.stop(verdict.no_snapshots)
        if verdict.no_record:
            self._protection.needs_restart(verdict.no_record)
        if not self.every and self._room.is_due_for_review:
            self._protection.refuse("memory", self._room.obstacle_to_move())

    def _give_back(self) -> None:
        """On any thread, since the step that needs the memory is under way."""
        with self._buffers_lock:
            if self._is_filled:
                return
            if handing_over := self._handing_over:
                handing_over.join()
            for boundary in {*self._held, *self._inherited}:
                self._connection.send(m.SnapshotEvicted(boundary))
            for writer in (*self._held.values(), *self._free):
                writer.close()
            self._held, self._inherited, self._free, self._latest = {}, set(), [], None

    def wait(self) -> None:
        """Before a backward pass."""
        if self._mailbox.unacknowledged is None:
            return
        if self.rounds:
            if self._awaits_first_copy:
                self._awaits_first_copy = False
                self._mailbox.wait_for_acknowledgement(_FIRST_COPY_PATIENCE)
            return
        began = time.monotonic()
        self._mailbox.wait_for_acknowledgement()
        now = time.monotonic()
        self._waited += now - began
        if now - self._since > _REVIEW_SECONDS:
            self._review(self._waited / (now - self._since), now - began)
            self._waited, self._since = 0.0, now

    def _make_room(self, rounds: SnapshotRounds) -> None:
        self.wait_until_handed_over()
        rounds.make_room()
        self._free += [self._held.pop(each) for each in list(self._held) if not rounds.holds(each)]
        while self._free[1:] and len(self._held) + len(self._free) > _BUFFERS_WITH_ROUNDS:
            self._free.pop(0).close()

    def _before_backward(self) -> None:
        self._backward_passes += 1
        if self._backward_passes == _BACKWARD_PASSES_OF_TRAINING and not self._has_trained:
            self._connection.send(m.Trained())
        if self.every:
            began = time.monotonic()
            self.wait()
            self.seconds_waited += 0.0 if self._mailbox.abort else time.monotonic() - began

    def _before_optimizer_step(self, *_: object) -> None:
        if not self._has_trained:
            self._has_trained = True
            self._connection.send(m.Trained())
        if self._latest:
            self._latest.hold_back()

    def _on_signal_handler(self, has_effect: bool) -> None:
        """Runs between any two lines of the script's thread, so it takes no lock."""
        # Other ranks may have left out this rank's latest, unless the job has stopped there.
        keep = self.rounds.keep if self.rounds else None
        common = max(keep, self._stopped_at) if keep else self._last_boundary
        self._asked_to_pin = self._own_pin = common if has_effect else None
        self._connection.send(m.Pin(self._asked_to_pin))

    def _wait_until_pinned(self) -> None:
        """Peers that have had no signal must hear of it before they overwrite that snapshot."""
        if (asked := self._asked_to_pin) is None:
            return
        self._asked_to_pin, deadline = None, time.monotonic() + _PIN_PATIENCE
        while (pinned := self._pinned) is None or pinned > asked:
            if self._mailbox.abort or time.monotonic() > deadline:
                self._pinned = asked
                return
            time.sleep(_POLL_INTERVAL)

    def _touch_like(self, writer: SnapshotWriter) -> None:
        """Fresh pages are slow. A move must not be the first to use a buffer, but the next step may be."""
        if self.every != 1 and not self.rounds and writer.size > self._touched + _WORTH_TOUCHING:
            self._touched = writer.size
            self._free += [
                SnapshotWriter(self._slice_plan) for _ in range(_BUFFERS - len(self._held) - len(self._free))
            ]
            for other in (*self._free, *self._held.values()):
                other.touch_like(writer)

    def _hand_over(self, writer: SnapshotWriter, mark: m.SnapshotId) -> None:
        if rounds := self.rounds:

            def hand_over() -> None:
                self._connection.hand_over(writer, mark)
                slices = zip(writer.keys, writer.replica_slices, strict=True)
                rounds.fingerprints = fingerprints_of(slices, mark.boundary, self._slice_plan.rank)

            rounds.if_held(mark.boundary, hand_over)
        else:
            self._connection.hand_over(writer, mark)

    def _hand_over_later(self, writer: SnapshotWriter, mark: m.SnapshotId, aborts: int) -> None:
        """A copy that ends after an abort may hold what an aborted collective has left behind."""
        try:
            while not writer.is_done():
                if self._mailbox.abort or self._mailbox.aborts != aborts:
                    return
                time.sleep(_POLL_INTERVAL)
        except RuntimeError as error:
            self._connection.report(classify(error) or "device", describe(error))
            return
        if writer.is_intact():
            self._mailbox.unless_aborted(aborts, lambda: self._hand_over(writer, mark))
            return
        self._overlaps = False
        text = "the script writes to parameters before the optimizer does, so snapshots no longer overlap"
        self._connection.send(m.Notice(text))
        self._mailbox.post(m.SnapshotReplicated(mark.boundary), [])
        if rounds := self.rounds:
            rounds.give_up(mark.boundary)

    def _review(self, share: float, last_wait: float) -> None:
        # One long wait is a network that was down, not one that is slow.
        if (
            isinstance(self.every, int)
            and self.every
            and share > _TOLERABLE_WAIT
            and last_wait < self._waited / 2
        ):
            fitting = int(self.every * share / (1 - share) / (_TOLERABLE_WAIT / 2)) + 1
            text = (
                f"sending snapshots does not keep up with the steps, and costs {share:.0%} of the time. "
                f"--snapshot-every {fitting} would fit, and redo up to {fitting} steps after a failure"
            )
            self._connection.send(m.Notice(text, topic="slow snapshots"))


def fingerprints_of(
    keyed: Iterable[tuple[str, ReplicaSlice]], boundary: m.Boundary, rank: int
) -> m.Fingerprints:
    """One for each replica set. Ranks that have laid their tensors out differently are not compared."""
    by_ranks: dict[str, list[tuple[str, list[str], str]]] = {}
    for key, each in keyed:
        if not each.name.startswith("gradients"):
            by_ranks.setdefault(replicas_named_in(key), []).append((each.name, each.tensor_names, key))
    return {
        _hash(boundary, [each[:2] for each in slices]): {_hash([each[2] for each in slices]): [rank]}
        for slices in by_ranks.values()
    }


def _hash(*values: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(values).encode())
