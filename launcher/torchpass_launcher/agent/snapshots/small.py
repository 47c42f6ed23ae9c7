"""The node's small snapshots: its own ranks' and a peer's. They enter the cache only when the job halts.

One comes at each step, so the way is short: plain bytes, one connection for the node, and no reply.
"""

import asyncio
import os
import statistics
import time
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NamedTuple

import xxhash
from msgspec.structs import replace

from torchpass_hpc.wire import messages as m
from torchpass_hpc.wire import shared_memory
from torchpass_hpc.wire.framing import frame
from torchpass_hpc.wire.packets import Message
from torchpass_launcher.agent.snapshots.cache import SnapshotCache
from torchpass_launcher.network.connection import Connection, dial
from torchpass_launcher.network.transfer import SharedBuffer

_KEPT = 2
"""While a rank's weights are as at one boundary, no peer gets past the next."""
_COSTS = 15
_WORTH_TELLING = 1.2
_RETRY_INTERVAL = 1.0
_MOST_BACKLOG = 16 << 20


class SmallCopy(Message, frozen=True):
    """Its bytes follow."""

    generation: int
    rank: int
    ready: m.SmallReady


class _Small(NamedTuple):
    ready: m.SmallReady
    content: bytes


class SmallSnapshots:
    """Called on the agent's event loop."""

    def __init__(self, secret: bytes, cores: int, report: Callable[[m.SmallReport], None]) -> None:
        self._secret, self._cores, self._report = secret, cores, report
        self._generation: int | None = None
        self._ranks: Collection[int] = ()
        self._held: dict[int, deque[_Small]] = {}
        self._backup_peer: tuple[m.Address, ...] = ()
        self._connection: Connection | None = None
        self._task: asyncio.Task[None] | None = None
        self._costs: deque[float] = deque(maxlen=_COSTS)
        self._cpu_time: float | None = None
        self._reports: dict[int, m.SmallReport] = {}
        self._told: m.SmallReport | None = None

    def begin(self, generation: int | None, ranks: Collection[int]) -> None:
        self._generation, self._ranks, self._held, self._reports = generation, ranks, {}, {}
        self._cpu_time = self._told = None
        if not ranks:
            self._hang_up()

    def set_backup_peer(self, backup_peer: tuple[m.Address, ...]) -> None:
        if backup_peer != self._backup_peer:
            self._backup_peer = backup_peer
            self._hang_up()

    def take_own(self, rank: int, ready: m.SmallReady, descriptor: int) -> None:
        try:
            content = os.pread(descriptor, ready.size, 0)
        finally:
            os.close(descriptor)
        if rank not in self._ranks:
            return
        self._keep(rank, small := _Small(ready, content))
        self._send(rank, small)
        if rank == min(self._ranks):
            # All of the event loop's work in one step, since waking up is the larger part.
            before, self._cpu_time = self._cpu_time, time.thread_time()
            if before is not None:
                self._costs.append(self._cpu_time - before)

    async def take_in(self, connection: Connection, copy: SmallCopy) -> None:
        while copy.ready.size <= m.MAX_SMALL_SNAPSHOT:
            content = await connection.read_signed(copy.ready.size)
            if copy.generation == self._generation:
                self._keep(copy.rank, _Small(copy.ready, content))
            copy = await connection.receive(SmallCopy)

    def take_report(self, rank: int, report: m.SmallReport) -> None:
        """The coordinator hears of the dearest rank, with the agent's own work added."""
        self._reports[rank] = report
        dearest = max(self._reports.values(), key=lambda each: each.share)
        own = statistics.median(self._costs) if self._costs and dearest.seconds else 0.0
        whole = replace(
            dearest,
            seconds=dearest.seconds + own / max(1, self._cores - len(self._ranks)),
            obstacle=next((each.obstacle for each in self._reports.values() if each.obstacle), ""),
        )
        told = self._told
        is_close = told and told.share / _WORTH_TELLING <= whole.share <= told.share * _WORTH_TELLING
        if not (told and is_close and told.obstacle == whole.obstacle):
            self._told = whole
            self._report(whole)

    def note_plan(self, plan: m.PlanSnapshot) -> None:
        """Its coordinator may be a new one."""
        self._told = None
        if plan.takes_small is False:
            self._held, self._reports, self._cpu_time = {}, {}, None
            self._costs.clear()

    def enter(self, cache: SnapshotCache) -> None:
        """The job has halted. One that its rank was overwriting as it was read fails its checksum."""
        held, self._held = self._held, {}
        for rank, (ready, content) in ((rank, small) for rank, each in held.items() for small in each):
            if xxhash.xxh3_64_intdigest(content) == ready.checksum and not cache.held(
                rank, ready.mark.boundary
            ):
                with suppress(OSError):
                    piece = SharedBuffer(shared_memory.create(), ready.size)
                    shared_memory.write(piece.descriptor, memoryview(content), 0)
                    cache.keep(rank, ready.mark, piece, is_copy=rank not in self._ranks)

    def _keep(self, rank: int, small: _Small) -> None:
        if rank not in self._held:
            self._held[rank] = deque(maxlen=_KEPT)
        self._held[rank].append(small)

    def _send(self, rank: int, small: _Small) -> None:
        """A copy that would wait behind a whole step's would come too late, and is left out."""
        if connection := self._connection:
            assert self._generation is not None
            if connection.backlog <= min(len(self._ranks) * small.ready.size, _MOST_BACKLOG):
                connection.write_signed(frame(SmallCopy(self._generation, rank, small.ready)), small.content)
        elif self._backup_peer and not self._task:
            self._task = asyncio.create_task(self._stay_connected())

    async def _stay_connected(self) -> None:
        with suppress(OSError):
            connection = self._connection = await dial(self._backup_peer, self._secret)
            connection.pace()
            try:
                for rank in self._held.keys() & set(self._ranks):
                    self._send(rank, self._held[rank][-1])
                await connection.read(1)  # Only its end comes.
            finally:
                self._connection = None if self._connection is connection else self._connection
                connection.close()
        await asyncio.sleep(_RETRY_INTERVAL)
        self._task = None

    def _hang_up(self) -> None:
        if self._task:
            self._task.cancel()
        self._task = self._connection = None
