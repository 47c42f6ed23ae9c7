"""Brings a node's workers to rest after a failure: each ends up parked, or dead."""

import asyncio
import signal
from contextlib import suppress

from torchpass_hpc.wire import messages as m
from torchpass_launcher.agent.snapshots.cache import SnapshotCache
from torchpass_launcher.agent.workers.processes import Worker, Workers
from torchpass_launcher.agent.workers.server import WorkerServer
from torchpass_launcher.protocol import messages as p

_LOOK_INTERVAL = 0.1
_HANG_PATIENCE = 4.0


class Halting:
    def __init__(
        self, workers: Workers, hub: WorkerServer, memory: SnapshotCache, heartbeat_timeout: float
    ) -> None:
        self.changed = asyncio.Event()
        self._workers = workers
        self._hub = hub
        self._memory = memory
        self._timeout = heartbeat_timeout

    async def halt(self, order: m.Abort) -> p.Halted:
        workers = self._workers
        frozen = [worker for worker in workers.running() if worker.stopped_for and order.suspects_hang]
        doomed = [
            worker for worker in workers if worker.is_tentative or worker.is_dismissed or worker in frozen
        ]
        if order.suspects_hang:
            for worker in frozen:
                worker.is_dismissed = True
            await workers.log_stacks(
                [worker for worker in workers if _uses_library(worker) and not worker.exit]
            )
        await workers.stop(doomed, signal.SIGKILL)
        for worker in workers.running():
            worker.halt = None
        told = [worker.rank for worker in workers.running() if _uses_library(worker)]
        for rank in told:
            self._hub.send(rank, order)
        stuck = await self._wait_for_parking(order, told)
        if not order.suspects_hang:
            await workers.log_stacks(stuck)
        hung = [
            worker
            for worker in stuck
            if not (isinstance(worker.halt, m.Stuck) and worker.halt.is_in_collective)
        ]
        await workers.stop(stuck, signal.SIGKILL)
        self._hub.drain()  # A dead worker's last words say which of its snapshots are whole.
        parked = {
            worker.rank: worker.halt
            if isinstance(worker.halt, m.Parked)
            else m.Parked(order.attempt, None, 0, "it does not use the library")
            for worker in workers.running()
        }
        return p.Halted(
            order.attempt,
            parked,
            tuple(worker.rank for worker in (*frozen, *hung)),
            p.take_inventory(self._memory.holdings()),
        )

    async def _wait_for_parking(self, order: m.Abort, told: list[int]) -> list[Worker]:
        """A worker that has heard the order judges its own delay. One that has not can run no Python."""
        patience = _HANG_PATIENCE if order.suspects_hang else max(self._timeout, _HANG_PATIENCE)
        while True:
            attached = [worker for worker in self._workers.running() if worker.rank in told]
            unsettled = [
                worker
                for worker in attached
                if isinstance(worker.halt, m.Aborting) or (worker.halt is None and patience > 0)
            ]
            if not unsettled:
                return [worker for worker in attached if not isinstance(worker.halt, m.Parked)]
            self.changed.clear()
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self.changed.wait(), _LOOK_INTERVAL)
                continue
            patience -= 0 if self._workers.are_frozen else _LOOK_INTERVAL


def _uses_library(worker: Worker) -> bool:
    """A script that does not is connected all the same."""
    return worker.coverage.level != "absent"
