"""Lets all ranks stop at one boundary, while an undisturbed step pays for one local lock."""

import threading
from collections.abc import Callable

from torchpass_hpc.wire import messages as m

Verdict = m.Commit | m.Cancel | m.Raise | m.Leave


class Gate:
    """The listening thread calls `promise`, `aim` and `decide`; the script's thread calls the rest."""

    def __init__(self, send: Callable[[m.Reply], None]) -> None:
        self._send = send
        self._changed = threading.Condition()
        self._earliest: m.Boundary = (0, 0)
        self._promised = False
        self._stop: m.StopAt | None = None
        self._verdict: Verdict | None = None

    def promise(self, order: m.Promise) -> None:
        with self._changed:
            self._promised, self._stop = True, None
            self._send(m.Promised(order.attempt, self._earliest))

    def aim(self, order: m.StopAt) -> None:
        with self._changed:
            self._promised, self._stop = False, order
            self._changed.notify_all()

    def decide(self, verdict: Verdict) -> None:
        with self._changed:
            self._promised, self._stop, self._verdict = False, None, verdict
            self._changed.notify_all()

    def reach(self, boundary: m.Boundary, safe: bool) -> m.StopAt | None:
        """The order to stop here, if there is one."""
        with self._changed:
            while self._promised:
                self._changed.wait()
            self._earliest = (boundary[0], boundary[1] + 1)
            stop = self._stop
            if stop is None or boundary < stop.boundary:
                return None
            if not safe or boundary > stop.boundary:
                self._send(m.Passed(stop.attempt, boundary if safe else self._earliest))
            return stop if safe else None

    def skip_to(self, boundary: m.Boundary) -> None:
        """A loop has ended. A peer with more batches must not stop at one that this rank never had."""
        with self._changed:
            while self._promised:
                self._changed.wait()
            self._earliest = boundary
            if self._stop and self._stop.boundary < boundary:
                self._send(m.Passed(self._stop.attempt, boundary))

    def hold(self, attempt: int, boundary: m.Boundary | None) -> Verdict | None:
        """Waits for the attempt's verdict. None if it is to stop at a later boundary after all."""
        with self._changed:
            while not (self._verdict and self._verdict.attempt >= attempt):
                if boundary and self._stop and self._stop.boundary > boundary:
                    return None
                self._changed.wait()
            return self._verdict if self._verdict.attempt == attempt else None
