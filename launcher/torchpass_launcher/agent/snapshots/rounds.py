"""Makes one reply of those that a node's ranks give in a round of snapshots."""

import time
from collections.abc import Callable

from msgspec.structs import replace

from torchpass_hpc.wire import messages as m
from torchpass_launcher.coordinator import budget


class RoundReplies:
    """It adds what sending and receiving the copies has cost the agent. Called on the agent's event loop."""

    def __init__(self, cores: int, cpu_time: Callable[[], float] = time.process_time) -> None:
        self._cores, self._cpu_time = cores, cpu_time
        self._round: m.Round | None = None
        self._offers: dict[int, m.SnapshotOffer] = {}
        self._reports: dict[int, m.SnapshotDone] = {}
        self._ordered_at: float | None = None
        self._spent = 0.0

    def begin(self, order: m.PlanSnapshot | m.SnapshotAt) -> None:
        self._round, self._offers, self._reports = order.round, {}, {}
        self._ordered_at = self._cpu_time() if isinstance(order, m.SnapshotAt) and order.boundary else None

    def add(
        self, rank: int, reply: m.SnapshotOffer | m.SnapshotDone, ranks: int
    ) -> m.SnapshotOffer | m.SnapshotDone | None:
        """The node's reply, if this one completes it."""
        if reply.round != self._round:
            return None
        if isinstance(reply, m.SnapshotOffer):
            self._offers[rank] = reply
            latest = max(self._offers.values(), key=lambda each: each.boundary)
            return latest if len(self._offers) == ranks else None
        self._reports[rank] = reply
        if len(self._reports) < ranks:
            return None
        if self._ordered_at is not None:
            self._spent = self._cpu_time() - self._ordered_at
        done, idle_cores = budget.merge(self._reports.values()), self._cores - ranks
        return replace(done, delay=max(done.delay, self._spent / max(1, idle_cores)))
