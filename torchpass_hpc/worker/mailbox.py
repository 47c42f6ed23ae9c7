"""Where the script's thread meets the agent's orders. An undisturbed step pays for one local lock."""

import os
import threading
from collections.abc import Callable

from torchpass_hpc.wire import messages as m
from torchpass_hpc.wire.packets import Message

Verdict = m.Commit | m.Cancel | m.Raise | m.Leave


class Aborted(Exception):
    """The job is being recovered. Never reaches the script."""


class Mailbox:
    """The listening thread calls `post`; the script's thread calls the rest. An abort ends every wait."""

    def __init__(self, send: Callable[[Message], None]) -> None:
        self.abort: m.Abort | None = None
        """One that this rank has not yet parked for."""
        self.aborts = 0
        self.has_comm_error: Callable[[], bool] = bool
        """Whether a communicator has failed, so that torch may have aborted it. The aborter sets this."""
        self.unacknowledged: m.Boundary | None = None
        self._send = send
        self._changed = threading.Condition()
        self._earliest: m.Boundary = (0, 0)
        self._promised = False
        self._stop: m.StopAt | None = None
        self._verdict: Verdict | None = None
        self._snapshot: tuple[int, list[int]] | None = None
        self._donation: m.Donate | None = None
        self._closed_loop = self._announced_loop = -1

    def post(self, order: m.ToWorker, descriptors: list[int]) -> None:
        with self._changed:
            match order:
                case m.ProposeStop():
                    self._promised, self._stop = True, None
                    self._send(m.EarliestStop(order.attempt, self._earliest))
                case m.StopAt():
                    self._promised, self._stop = False, order
                case m.Abort():
                    self._promised, self._stop, self.abort = False, None, order
                    self.aborts += 1
                case m.Restore():
                    for descriptor in self._snapshot[1] if self._snapshot else ():
                        os.close(descriptor)
                    self._snapshot = (order.attempt, descriptors)
                case m.Donate():
                    self._donation = order
                case m.SnapshotReplicated() if order.boundary == self.unacknowledged:
                    self.unacknowledged = None
                case m.LoopEnded():
                    self._closed_loop = order.loop
                case m.Commit() | m.Cancel() | m.Raise() | m.Leave() if not self._leave():
                    self._promised, self._stop, self._verdict = False, None, order
                    if isinstance(order, m.Commit) and order.boundary:
                        self._closed_loop = self._announced_loop = -1
                        self.unacknowledged = order.boundary  # Its copy goes to a new peer.
            self._changed.notify_all()

    def reach(self, boundary: m.Boundary, may_stop: Callable[[m.StopAt], bool]) -> m.StopAt | None:
        """The order to stop here, if there is one."""
        with self._changed:
            self._changed.wait_for(lambda: not self._promised)
            self._earliest = (boundary[0], boundary[1] + 1)
            stop = self._stop
            if stop is None or boundary < stop.boundary:
                return None
            safe = may_stop(stop)
            if not safe or boundary > stop.boundary:
                self._send(m.StopMissed(stop.attempt, boundary if safe else self._earliest))
            return stop if safe else None

    def skip_to(self, boundary: m.Boundary) -> None:
        """A peer with more batches must not stop at a boundary that this rank never comes to."""
        with self._changed:
            self._changed.wait_for(lambda: not self._promised)
            self._earliest = boundary
            if self._stop and self._stop.boundary < boundary:
                self._send(m.StopMissed(self._stop.attempt, boundary))

    def hold(self, attempt: int, boundary: m.Boundary | None = None) -> Verdict | None:
        """Waits for the attempt's verdict. None if it is to stop at a later boundary after all."""
        with self._changed:
            while not ((self._verdict and self._verdict.attempt >= attempt) or self._leave()):
                self.check()
                if boundary and self._stop and self._stop.boundary > boundary:
                    return None
                self._changed.wait()
            return self._verdict if self._verdict and self._verdict.attempt == attempt else self._leave()

    def unless_aborted(self, aborts: int, act: Callable[[], None]) -> None:
        """Acts only if no abort has come since there were that many, and before the next is known."""
        if self.has_comm_error():
            return
        with self._changed:
            if aborts == self.aborts and not self.abort:
                act()

    @property
    def is_stop_coming(self) -> bool:
        return self._promised or self._stop is not None

    def is_cancelled(self, stop: m.StopAt) -> bool:
        return self._stop is not stop

    def wait_for_acknowledgement(self, timeout: float | None = None) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.unacknowledged is None or self.abort, timeout)

    def announce_loop_end(self, loop: int) -> None:
        with self._changed:
            if loop > self._announced_loop:
                self._announced_loop = loop
                self._send(m.LoopEnded(loop))

    def wait_for_loop_end(self, loop: int, timeout: float) -> None:
        with self._changed:
            self.announce_loop_end(loop)
            self._changed.wait_for(lambda: self._closed_loop >= loop or self.abort, timeout)
        self.check()

    def take_abort(self) -> m.Abort | m.Leave:
        """Waits for an abort, or for the order to leave."""
        with self._changed:
            self._changed.wait_for(lambda: self.abort or self._leave())
            order, self.abort = self.abort or self._leave(), None
            assert order
            return order

    def wait_for_donation(self, attempt: int) -> m.Donate | None:
        """None once it is clear that this halt asks for none."""
        with self._changed:
            while not (self._donation and self._donation.attempt == attempt):
                if self.abort or self._leave() or (self._snapshot and self._snapshot[0] >= attempt):
                    return None
                self._changed.wait()
            return self._donation

    def wait_for_snapshot(self, attempt: int) -> tuple[int, list[int]]:
        """The attempt that brings it, which is no older than `attempt`, and its descriptors."""
        with self._changed:
            while not (self._snapshot and self._snapshot[0] >= attempt):
                if self.abort or self._leave():
                    raise Aborted
                self._changed.wait()
            delivered, self._snapshot = self._snapshot, None
            return delivered

    def check(self) -> None:
        if self.abort:
            raise Aborted

    def _leave(self) -> m.Leave | None:
        return self._verdict if isinstance(self._verdict, m.Leave) else None
