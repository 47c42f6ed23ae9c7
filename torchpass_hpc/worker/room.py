"""Asks the agent, which watches the node's memory, whether this rank's snapshots fit."""

import threading
import time

from torchpass_hpc.wire import messages as m
from torchpass_hpc.worker.connection import AgentConnection

_SHARE_BEFORE_FIRST_STEP = 8
_REVIEW_SECONDS = 30.0


class SnapshotRoom:
    """The connection's thread calls `obey`, and the script's thread the rest."""

    def __init__(self, connection: AgentConnection) -> None:
        self.verdict = m.Room(None)
        self._connection = connection
        self._wanted = m.RoomWanted(0, 0, 0)
        self._free = 0
        self._is_answered = threading.Event()
        self._review_at: float | None = 0.0

    def obey(self, order: m.Room) -> None:
        self.verdict = order
        if order.free is not None:
            self._free = order.free
            self._is_answered.set()

    def ask(self, own: int, sent: int, for_move: int) -> None:
        is_large = max(own + sent, for_move) * self._connection.welcome.nproc > m.NEGLIGIBLE_BYTES
        self._wanted, self._review_at = m.RoomWanted(own, sent, for_move, is_waiting=is_large), 0.0
        self._ask_again()

    @property
    def is_ample(self) -> bool:
        """For before the first step, whose peak nobody knows."""
        wanted = self._wanted
        return not wanted.is_waiting or (wanted.own + wanted.sent) * _SHARE_BEFORE_FIRST_STEP <= self._free

    @property
    def is_due_for_review(self) -> bool:
        return self._review_at is not None and time.monotonic() >= self._review_at

    def obstacle_to_move(self) -> str:
        """Of a rank that keeps no snapshots, at a boundary. Another rank's step may be what is in the way."""
        self._review_at, size = None, self._wanted.for_move
        if not self._wanted.is_waiting:
            return ""
        self._wanted = m.RoomWanted(0, 0, size, is_waiting=True)
        self._ask_again()
        if size <= max(self._free, m.NEGLIGIBLE_BYTES // self._connection.welcome.nproc):
            return ""
        self._review_at = time.monotonic() + _REVIEW_SECONDS
        state = f"a rank's state ({size / 2**20:.0f} MiB)"
        return f"there is no memory for one copy of {state}. Ask for more with --mem"

    def _ask_again(self) -> None:
        self._is_answered.clear()
        self._free = self._wanted.for_move  # Should the agent not answer, a move is still worth a try.
        self._connection.send(self._wanted)
        if self._wanted.is_waiting:
            self._is_answered.wait(self._connection.welcome.heartbeat_timeout)
