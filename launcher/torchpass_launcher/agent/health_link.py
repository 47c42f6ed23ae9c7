"""Runs the node's health watcher, puts spare GPUs in the place of sick ones, and tells the coordinator."""

import asyncio
import math
import os
import time
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace

from torchpass_hpc.wire import messages as m
from torchpass_launcher.agent.resources import Gpus
from torchpass_launcher.agent.workers.processes import Worker
from torchpass_launcher.agent.workers.supervisor import WorkerSupervisor
from torchpass_launcher.assignment import Assignment
from torchpass_launcher.health.watcher import Watcher
from torchpass_launcher.protocol import messages as p
from torchpass_launcher.protocol.findings import Finding, Key

_REMEMBERED = 16
"""More than a node holds for a rank."""
_GPU_CHECK_TIMEOUT = 5.0


class PaceReport:
    """Tells the coordinator the pace of a node's ranks, no more often when their steps are shorter."""

    def __init__(self, interval: float, report: Callable[[m.ComputeTime], None]) -> None:
        self._interval = interval
        self._report = report
        self._paces: dict[int, float] = {}
        self._due_at = 0.0

    def note(self, rank: int, seconds: float) -> None:
        self._paces[rank] = seconds
        if (now := time.monotonic()) >= self._due_at:
            self._due_at = now + self._interval
            self._report(m.ComputeTime(max(self._paces.values())))

    def forget(self) -> None:
        self._paces.clear()


@dataclass(frozen=True)
class _Taken:
    boundary: m.Boundary
    at: float
    gpus: Collection[str] | None
    """None for all of the node's."""


class SnapshotHistory:
    """When each of this node's snapshots was taken, and on which GPUs: an error taints the later ones."""

    def __init__(self) -> None:
        self._ranks: dict[int, deque[_Taken]] = {}

    def note(self, rank: int, boundary: m.Boundary, now: float, gpus: Collection[str] | None) -> None:
        self._ranks.setdefault(rank, deque(maxlen=_REMEMBERED)).append(_Taken(boundary, now, gpus))

    def begin(self, boundary: m.Boundary | None, ranks: Collection[int]) -> None:
        """A generation begins there. A node that has given up its ranks still answers for what it saved."""
        earlier, self._ranks = self._ranks, {}
        if boundary is None:
            return
        for rank in ranks or earlier:
            taken = [each for each in earlier.get(rank, ()) if each.boundary <= boundary]
            if ranks and all(each.boundary != boundary for each in taken):
                taken = [_Taken(boundary, -math.inf, ())]  # It has come from elsewhere.
            self._ranks[rank] = deque(taken, _REMEMBERED)

    def has_used(self, gpu: str, since: float) -> bool:
        return any(_is_in_doubt(each, gpu, since) for taken in self._ranks.values() for each in taken)

    def trusted(self, gpu: str, since: float, ranks: Collection[int]) -> m.Boundary | None:
        """The latest boundary before anything that the GPU has computed since then."""
        latest = []
        for rank in {*ranks, *self._ranks}:
            taken = self._ranks.get(rank, ())
            doubted = [each.boundary for each in taken if _is_in_doubt(each, gpu, since)]
            before = [each.boundary for each in taken if not doubted or each.boundary < min(doubted)]
            if not before:
                return None
            latest.append(max(before))
        return min(latest, default=None)


def _is_in_doubt(taken: _Taken, gpu: str, since: float) -> bool:
    return taken.at > since and (taken.gpus is None or gpu in taken.gpus)


class HealthLink:
    """Passes the health watcher's findings to the coordinator, with what they mean for this node's ranks.

    It owns the watcher, whose threads only wake it. Called on the agent's event loop.
    """

    def __init__(self, assignment: Assignment, report: Callable[[p.FromAgent], None]) -> None:
        self.latest = p.Health()
        self._node = assignment.node
        self._settings = assignment.settings.health
        self._report = report
        self._loop = asyncio.get_running_loop()
        self._watcher = Watcher(self._settings, self._node, os.environ, self._on_look)
        self._looked = asyncio.Event()
        self._supervisor: WorkerSupervisor | None = None
        self._confirmed: dict[Key, Finding] = {}
        self._quarantined: list[str] = []
        self._failed_gpus: set[str] = set()
        """These stay quarantined after their event has expired."""
        self._snapshot_history = SnapshotHistory()
        self._taint: p.Taint | None = None
        self._tainting_gpus: set[str] = set()
        self._paces = PaceReport(self._settings.interval, report)
        self._watcher.start()

    async def attach(self, supervisor: WorkerSupervisor) -> None:
        """Waits for the first look, so that a node that is sick from the start is given no ranks."""
        await self._wait(self._watcher.has_looked, self._watcher.patience + 1.0)
        self._supervisor, supervisor.observer = supervisor, self._observe
        self.update()

    async def check_gpus(self, order: p.CheckGpus) -> None:
        asked = time.monotonic()
        self._watcher.hurry_gpus()
        await self._wait(lambda: self._watcher.has_looked(asked, only_at_gpus=True), _GPU_CHECK_TIMEOUT)
        self.update()
        self._report(p.GpusChecked(order.attempt))

    def take_order(self, order: p.ToSupervisor | p.ConfirmFinding) -> None:
        """Once the supervisor has carried it out."""
        match order:
            case p.ConfirmFinding(finding):
                self._confirmed[finding.key] = finding
            case p.CollectSlices() if self._supervisor and (slot := self._supervisor.agent_status.slot):
                for rank in slot.ranks:  # Small snapshots are not noted, until one becomes a full one.
                    self._snapshot_history.note(rank, order.boundary, time.monotonic(), None)
            case p.Start(origin="fresh"):
                self._snapshot_history.begin(None, ())
                self._taint = None
            case m.Commit(boundary=boundary) if self._supervisor:
                if boundary or not order.is_member:
                    ranks = [worker.rank for worker in self._supervisor.workers] if order.is_member else []
                    self._snapshot_history.begin(boundary, ranks)
                trusted = self._taint.trusted if self._taint else None
                if boundary is None or (trusted and boundary <= trusted):
                    self._taint = None
                self._paces.forget()
        self.update()

    def update(self) -> None:
        if not self._supervisor:
            return
        findings, source = self._findings(), self._watcher.gpu_source
        if not self._settings.log_only:
            self._note_taints(findings, [each for each in self._supervisor.workers if not each.is_tentative])
            self._failed_gpus |= {
                each.subject for each in findings if each.is_of_gpu and each.action == "fail"
            }
            sick = {each.subject for each in findings if each.is_of_gpu and each.acts}
            self._replace_gpus(self._supervisor.gpus, sick | self._failed_gpus)
        gpus = self._watcher.gpus or ()
        health = p.Health(
            findings=tuple(self._in_context(each, self._supervisor) for each in findings),
            suspected=self._watcher.suspected(),
            gaps=self._watcher.gaps(),
            has_gpus=source.has_gpus,
            is_blind=source.is_blind and source.has_gpus,
            lacks_driver=source.lacks_driver,
            ports=self._watcher.ports.summary,
            model=", ".join(sorted({gpu.model for gpu in gpus if gpu.model})),
            nvlink_domain=next((gpu.nvlink_domain for gpu in gpus if gpu.nvlink_domain), ""),
            taint=self._taint,
        )
        if health != self.latest:
            self.latest = health
            self._report(health)

    def _findings(self) -> list[Finding]:
        """Hardware that is no longer used looks well, so only a check that passes again is forgiven."""
        found = {finding.key: finding for finding in self._watcher.findings()}
        self._confirmed = {
            key: each for key, each in self._confirmed.items() if each.signal != "check" or key in found
        }
        return list((found | self._confirmed).values())

    def _note_taints(self, findings: list[Finding], workers: list[Worker]) -> None:
        for finding in findings:
            gpu, since = finding.subject, finding.tainted_since
            if since is None or gpu in self._tainting_gpus:
                continue
            if any(_uses(worker, gpu) for worker in workers) or self._snapshot_history.has_used(gpu, since):
                self._tainting_gpus.add(gpu)
                trusted = self._snapshot_history.trusted(gpu, since, [worker.rank for worker in workers])
                if self._taint and trusted:
                    trusted = self._taint.trusted and min(trusted, self._taint.trusted)
                self._taint = p.Taint(trusted, finding.text)

    def _replace_gpus(self, gpus: Gpus, sick: set[str]) -> None:
        """For workers that start from now on. A GPU whose signal proves to be noise is a spare again."""
        idle = [*gpus.spares, *self._quarantined]
        gpus.spares[:] = [name for name in idle if name not in sick]
        self._quarantined = [name for name in idle if name in sick]
        for index, name in enumerate(gpus.in_use):
            if name in sick and (change := gpus.replace(index)):
                self._quarantined.append(name)
                self._report(m.Notice(f"on {self._node}, for new workers, {change}"))

    def _in_context(self, finding: Finding, supervisor: WorkerSupervisor) -> Finding:
        gpu = finding.subject
        if (
            not (finding.is_of_gpu and finding.acts)
            or not supervisor.gpus.in_use
            or gpu in supervisor.gpus.in_use
        ):
            return replace(finding, is_replaced=False)
        if any(_uses(worker, gpu) for worker in supervisor.workers):
            return replace(finding, is_replaced=True)
        return replace(finding, action="log", is_confirmed=False, is_replaced=False)

    def _observe(self, worker: Worker, message: m.FromWorker) -> None:
        if isinstance(message, m.SnapshotReady) and message.mark:
            self._snapshot_history.note(
                worker.rank, message.mark.boundary, time.monotonic(), worker.gpus or None
            )
        elif isinstance(message, m.ComputeTime):
            self._paces.note(worker.rank, message.seconds)

    def _on_look(self) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._take_look)

    def _take_look(self) -> None:
        self._looked.set()
        self.update()

    async def _wait(self, is_done: Callable[[], bool], timeout: float) -> None:
        deadline = time.monotonic() + timeout
        with suppress(asyncio.TimeoutError):
            while not is_done():
                self._looked.clear()
                await asyncio.wait_for(self._looked.wait(), deadline - time.monotonic())


def _uses(worker: Worker, gpu: str) -> bool:
    return not worker.gpus or gpu in worker.gpus
