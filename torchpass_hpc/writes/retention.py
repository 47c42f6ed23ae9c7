"""Has the job keep a rank's last snapshot while that rank takes none.

Its peers go on taking theirs, and would overwrite the last one that all ranks have with their third.
"""

import threading
import time
from collections.abc import Callable

from torchpass_hpc.wire import messages as m

_ANSWER_PATIENCE = 3.0
_LOOK_INTERVAL = 0.01
_SNAPSHOTS_BEFORE_RELEASE = 3
"""In a row. By then any other rank that has skipped two of them has been heard."""


class Retention:
    """Asks the coordinator for that, and holds its answer. The connection's thread calls `obey`."""

    def __init__(
        self, send: Callable[[m.Retain], None], is_aborted: Callable[[], bool], is_automatic: bool = False
    ) -> None:
        """Where snapshots are agreed on one by one, the job keeps the last common one without being asked."""
        self._is_automatic = is_automatic
        self.last: m.Boundary | None = None
        """Of this rank's latest snapshot."""
        self.order = m.Retained()
        self._send = send
        self._is_aborted = is_aborted
        self._answered = threading.Condition()
        self._asked: m.Boundary | None = None
        self._since = 0.0
        self._skipped = self._taken = 0

    @property
    def age(self) -> float:
        """For how many seconds the job has been without a new snapshot, at most."""
        return time.monotonic() - self._since if self.order.boundaries else 0.0

    def obey(self, order: m.Retained) -> None:
        """Called on the listening thread."""
        with self._answered:
            if order.boundaries[:1] != self.order.boundaries[:1]:
                self._since = time.monotonic()
            self.order = order
            self._answered.notify_all()

    def skip(self) -> bool:
        """In place of a snapshot. False if the job cannot be counted on to keep the last one."""
        if self.last is None:
            return False
        self._skipped, self._taken = self._skipped + 1, 0
        if self._is_automatic:
            return self._skipped == 1  # Each try costs the peers a snapshot.
        # While an older one is retained, the peers have one buffer less, so the answer is due a step sooner.
        is_urgent = self._skipped == 2 or (self._skipped == 1 and bool(self.order.boundaries))
        if self._asked != self.last:
            self._asked = self.last
            self._send(m.Retain(self.last))
        deadline = time.monotonic() + _ANSWER_PATIENCE
        with self._answered:
            while is_urgent and self.last not in (*self.order.boundaries[:1], *self.order.heard):
                if self._is_aborted() or time.monotonic() > deadline:
                    return False
                self._answered.wait(_LOOK_INTERVAL)
        return True

    def note_snapshot(self, boundary: m.Boundary) -> None:
        self.last, self._skipped, self._taken = boundary, 0, self._taken + 1
        if self._asked and self._taken >= _SNAPSHOTS_BEFORE_RELEASE:
            self._asked = None
            self._send(m.Retain(None))

    def begin_generation(self, boundary: m.Boundary) -> None:
        """The agent has forgotten what was asked, and holds no other snapshot."""
        self.last, self._asked, self._skipped = boundary, None, 0
