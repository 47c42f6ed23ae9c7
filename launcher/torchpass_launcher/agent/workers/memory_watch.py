"""Gives up protection, a level at a time, where the job needs the memory itself."""

import asyncio
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum

from torchpass_hpc.wire import messages as m
from torchpass_launcher import background
from torchpass_launcher.agent import memory_use
from torchpass_launcher.agent.snapshots.node import NodeSnapshots
from torchpass_launcher.agent.workers.processes import Worker, Workers

_MIB = 2**20
_UNLIMITED = 2**62
_FASTEST_GROWTH = 4 << 30
"""Bytes of fresh pages that one rank can touch in a second."""
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.01, 1.0
_PAUSE_PER_LOOK = 20
_TIME_TO_FREE = _TIME_TO_DIE = 2.0
_RECORDS_SHARE = 32


class Level(IntEnum):
    """What the node has given up. Each level includes those before it."""

    NOTHING = 0
    COPIES = 1
    SNAPSHOTS = 2
    RECORDS = 3


@dataclass(frozen=True)
class Reading:
    """Of the limit that is nearest."""

    limit: int
    margin: int
    free: int
    ours: int
    """In use for snapshots, copies and set-up records."""
    to_come: int
    """What the workers will add at the peak of a step."""

    @property
    def room(self) -> int:
        """For protection, at that peak."""
        return self.free + self.ours - self.to_come - self.margin

    @property
    def is_enforced(self) -> bool:
        """Not if the job is over it by itself, and lives."""
        return self.free + self.ours >= 0


def level_for(needs: dict[Level, int], reading: Reading) -> Level:
    """`needs` is the memory that protection takes at each level. No level is given up for a trifle."""
    last = Level.RECORDS if reading.is_enforced else Level.SNAPSHOTS
    return next(each for each in Level if needs[each] <= max(reading.room, needs[last] + m.NEGLIGIBLE_BYTES))


class MemoryWatch:
    """Measures the node's memory when a rank asks for room, and more often the nearer the job is to a limit.

    What it gives up stays so until the node is vacated. Called on the agent's event loop.
    """

    def __init__(
        self,
        node: str,
        workers: Workers,
        snapshots: NodeSnapshots,
        tell_rank: Callable[[int, m.ToWorker], None],
        report: Callable[[m.Notice], None],
    ) -> None:
        self.level = Level.NOTHING
        self._node, self._workers, self._snapshots = node, workers, snapshots
        self._tell_rank, self._report = tell_rank, report
        self._limits = memory_use.limits(os.environ)
        self._wanted: dict[int, m.RoomWanted] = {}
        self._peaks: dict[int, memory_use.StepPeak] = {}
        self._asking: set[int] = set()
        self._is_asked = asyncio.Event()
        self._figures = ""
        self._kills = self._kills_at_commit = memory_use.kills()
        self._killed_at = -math.inf
        self._freeing_until, self._free_then = 0.0, 0
        self._task: asyncio.Task[None] | None = None

    def record_limit(self, nproc: int) -> int:
        """A rank's record is made before anything is known of the job's needs."""
        return memory_use.least_of(self._limits) // nproc // _RECORDS_SHARE

    def verdict(self, free: int | None = None) -> m.Room:
        snapshots = f"snapshots do not fit in memory: {self._figures}"
        records = f"{self._node} has no memory for the set-up's record. Ask for more with --mem"
        return m.Room(
            free,
            snapshots if self.level >= Level.SNAPSHOTS else "",
            records if self.level >= Level.RECORDS else "",
        )

    def ask(self, worker: Worker, wanted: m.RoomWanted) -> None:
        self._wanted[worker.rank] = wanted
        if worker.script_pid not in self._peaks:
            self._peaks[worker.script_pid] = memory_use.StepPeak(worker.script_pid)
        if wanted.is_waiting:
            self._asking.add(worker.rank)
            self._is_asked.set()
        self._task = self._task or asyncio.create_task(self._watch())

    def vacate(self) -> None:
        self.level, self._wanted = Level.NOTHING, {}

    def begin_generation(self, has_new_worker: bool) -> None:
        """Once the workers have been told to go on. A step may have grown faster than memory could be freed.

        The recovery has needed the snapshots, and that step will now need their memory.
        """
        before, self._kills_at_commit = self._kills_at_commit, memory_use.kills()
        self._kills, self._killed_at = self._kills_at_commit, -math.inf
        needs = self._needs(0)
        level = next(each for each in Level if needs[each] <= m.NEGLIGIBLE_BYTES)
        if self._kills > before and has_new_worker and self._wanted and level > self.level:
            self._give_up(level, f"a process on {self._node} was killed for want of memory")

    async def _watch(self) -> None:
        while True:
            self._is_asked.clear()
            asking, self._asking = self._asking, set()
            pause = await self._look(asking)
            await background.within(pause, self._is_asked.wait())

    async def _look(self, asking: set[int]) -> float:
        """Returns how long the next look can wait."""
        workers = self._workers.running()
        pids = [each.script_pid for each in workers if each.script_pid]
        self._peaks = {pid: peak for pid, peak in self._peaks.items() if pid in pids}
        if not self._is_training():
            for peak in self._peaks.values():
                peak.pass_over()
        needs = self._needs(0)
        if not (asking or (self._is_training() and needs[self.level] > m.NEGLIGIBLE_BYTES)):
            return _LONGEST_PAUSE
        growth = _FASTEST_GROWTH * max(1, len(workers))
        enough = needs[self.level] + growth + sum(each.for_move for each in self._wanted.values())
        reading, cost = await asyncio.to_thread(self._read, pids, list(self._peaks.values()), enough)
        if self._is_training() and not self._is_killing():
            self._weigh(reading)
        # All of the snapshots' memory, since the node's other ranks may have filled their share already.
        free = reading.free + reading.ours - self._needs(0)[Level.SNAPSHOTS] - reading.margin // 2
        for rank in asking:
            self._tell_rank(
                rank, self.verdict(free // max(1, len(workers)) if reading.is_enforced else _UNLIMITED)
            )
        pause = min((reading.free - reading.margin) / growth, _LONGEST_PAUSE)
        return max(pause, _SHORTEST_PAUSE, cost * _PAUSE_PER_LOOK)

    def _is_training(self) -> bool:
        """Otherwise a recovery may be counting on what the node holds."""
        workers = list(self._workers)
        return bool(workers) and not any(each.is_tentative or each.halt or each.exit for each in workers)

    def _is_killing(self) -> bool:
        """The kernel's victim may be a worker, whose recovery will need the snapshots."""
        if (kills := memory_use.kills()) != self._kills:
            self._kills, self._killed_at = kills, time.monotonic()
        return time.monotonic() < self._killed_at + _TIME_TO_DIE

    def _read(self, pids: list[int], peaks: list[memory_use.StepPeak], enough: int) -> tuple[Reading, float]:
        began = time.thread_time()

        def measure(ours: int) -> Reading:
            to_come = sum(each.still_to_come() for each in peaks)
            frees = [(each, each.free(ours, enough + to_come + each.margin)) for each in self._limits]
            # Memory that a step takes or frees in the meantime must not count twice.
            to_come = min(to_come, sum(each.still_to_come() for each in peaks))
            limit, free = min(frees, key=lambda each: each[1] - each[0].margin)
            return Reading(limit.size, limit.margin, free, ours, to_come)

        if (reading := measure(0)).room < enough:
            holders = [os.getpid(), *pids]
            reading = measure(memory_use.shared_by(holders))
            if (ours := memory_use.shared_by(holders)) > reading.ours:  # A buffer is being filled.
                reading = replace(reading, ours=ours)
        return reading, time.thread_time() - began

    def _needs(self, ours: int) -> dict[Level, int]:
        workers = list(self._workers)
        records, snapshots, others = self._snapshots.cache.sizes([each.rank for each in workers])
        wanted = [self._wanted[each.rank] for each in workers if each.rank in self._wanted]
        own = records + max(snapshots, sum(each.own for each in wanted))
        # The node that this one backs up is taken to be like it.
        has_source = bool(workers) and workers[0].start.slot.slots > 1 and self.level < Level.COPIES
        copies = max(others, sum(each.sent for each in wanted) if has_source else 0)
        own = max(own, ours - copies)
        return {Level.NOTHING: own + copies, Level.COPIES: own, Level.SNAPSHOTS: records, Level.RECORDS: 0}

    def _weigh(self, reading: Reading) -> None:
        # Pages that are being freed are neither ours nor free.
        if time.monotonic() < self._freeing_until and reading.free >= min(
            self._free_then, reading.margin // 2
        ):
            return
        needs = self._needs(reading.ours)
        if (level := level_for(needs, reading)) <= self.level:
            return
        needed = reading.limit - reading.room + needs[Level.NOTHING]
        self._freeing_until, self._free_then = time.monotonic() + _TIME_TO_FREE, reading.free
        figures = f"{needed / _MIB:.0f} MiB with them, and has {reading.limit / _MIB:.0f} MiB"
        self._give_up(level, f"{self._node} needs {figures}")

    def _give_up(self, level: Level, figures: str) -> None:
        if self.level < Level.SNAPSHOTS:
            self._figures = f"{figures}. Ask for more with --mem"
        self.level = level
        ranks = [each.rank for each in self._workers]
        self._snapshots.give_up(ranks, own=level >= Level.SNAPSHOTS, records=level >= Level.RECORDS)
        if level is Level.COPIES:
            text = (
                "copies of another node's snapshots do not fit in memory, so a lost node would lose its state"
            )
            self._report(m.Notice(f"{text}: {self._figures}", topic="no room for copies"))
        if level is Level.RECORDS:
            text = f"a move will be a warm restart: {self.verdict().no_record}"
            self._report(m.Notice(text, topic="no room for records"))
        for rank in ranks:
            self._tell_rank(rank, self.verdict())
