"""The workers of one node: carries out the coordinator's orders on them, and reports how they stand."""

import asyncio
import os
from collections.abc import Callable

from msgspec.structs import replace

from torchpass_hpc.wire import messages as m
from torchpass_launcher.agent.assignment import Assignment
from torchpass_launcher.agent.memory import Memory
from torchpass_launcher.agent.stores import Stores
from torchpass_launcher.agent.worker_hub import Tally, WorkerHub
from torchpass_launcher.forkserver.client import ForkServer, Placement, WorkerExit
from torchpass_launcher.network.transfer import Piece
from torchpass_launcher.rendezvous import protocol as p
from torchpass_launcher.rendezvous import wording
from torchpass_launcher.rendezvous.job import LEVELS
from torchpass_launcher.report.output import Console

_NOT_STARTED = 127


class Crew:
    def __init__(
        self,
        assignment: Assignment,
        server: ForkServer,
        stores: Stores,
        memory: Memory,
        console: Console,
        report: Callable[[p.FromAgent], None],
    ) -> None:
        self.standing = p.Standing()
        self.failure_report = ""
        self._assignment = assignment
        self._server = server
        self._stores = stores
        self._memory = memory
        self._console = console
        self._report = report
        self._hub = WorkerHub(self._on_message)
        self._start: p.Start | None = None
        self._is_stopping = False
        self._tally = Tally(0)
        self._coverages: dict[int, m.Coverage] = {}
        self._exits: list[WorkerExit] = []
        self._fetching: asyncio.Task[None] | None = None

    async def obey(self, order: m.Order) -> None:
        self.standing = replace(self.standing, attempt=max(self.standing.attempt, order.attempt))
        match order:
            case p.OpenStore():
                if not self._start:  # Frees the user's --master-port for a restart.
                    await self._stores.close_all_but(None)
                self._report(await self._stores.open(order.attempt))
            case p.Fetch():
                self._fetching = asyncio.create_task(self._fetch(order))
            case p.Start():
                await self._start_workers(order)
            case p.Signal():
                if not await self._server.workers_had(order.signum):
                    self._server.signal_workers(order.signum, group=False)
            case m.Raise():
                had = await self._server.workers_had(order.signum)
                self._hub.broadcast(m.Cancel(order.attempt) if had else order)
            case p.StopWorkers():
                await self.stop(order.signum, order.vacate)
                self._report(p.WorkersStopped(order.attempt))
            case m.Restore() if self._start:
                for rank in self._start.seat.ranks:
                    self._hub.send(rank, order, [self._memory.descriptor("snapshot", rank)])
            case m.Commit() if self._start:
                self._hub.broadcast(order)
                self._update(seat=self._start.seat, generation=order.attempt)
                self._memory.drop("snapshot")
                await self._stores.close_all_but(order.attempt)
            case m.Cancel():
                self._hub.broadcast(order)
                if self._fetching:
                    self._fetching.cancel()
                self._memory.drop("snapshot")
                await self._stores.close(order.attempt)
            case _:
                self._hub.broadcast(order)

    async def stop(self, signum: int, vacate: bool = False) -> None:
        has_failed = self.standing.seat and any(ended.status for ended in self._exits)
        self._is_stopping = True
        await self._server.stop_workers(signum, self._server.torchrun.shutdown_timeout)
        self._hub.dismiss_all()
        if has_failed:
            self.failure_report = await self._server.failure_report(
                [each for each in self._exits if each.status]
            )
        self._start, self._exits, self._coverages = None, [], {}
        self._update(seat=None, has_left=vacate or self.standing.has_left)
        if vacate:
            self._memory.drop("snapshot", "record")
            await self._stores.close_all_but(None)

    def on_exit(self, ended: WorkerExit) -> None:
        if not self._start:
            return
        self._exits.append(ended)
        ending = wording.ending(self._exit_of(ended))
        self._console.say(f"{ending} (pid {ended.pid})", "quiet")
        if self._is_stopping:
            return
        if self._start.origin == "fresh" or self.standing.seat:
            self._update()
        else:
            self._report(m.Refused(self._start.attempt, f"{ending} before it could take over"))

    async def _fetch(self, order: p.Fetch) -> None:
        self._report(await self._memory.fetch(order))

    async def _start_workers(self, order: p.Start) -> None:
        seat = order.seat
        self._start, self._is_stopping, self._tally = order, False, Tally(seat.nproc)
        self.failure_report = ""
        self.standing = replace(self.standing, restarts=order.restarts, has_left=False)
        if seat.nproc > (cpus := len(os.sched_getaffinity(0))):
            advice = (
                "; ask Slurm for more with --cpus-per-task" if self._assignment.scheduler == "slurm" else ""
            )
            self._report(
                m.Notice(f"{seat.nproc} workers on a node share {wording.count(cpus, 'CPU')}{advice}")
            )
        placement = Placement(
            group_rank=seat.index,
            group_world_size=seat.seats,
            first_rank=seat.first_rank,
            nproc=seat.nproc,
            world_size=seat.world_size,
            master_addr=await self._stores.name_of(order.attempt, order.store.host),
            master_port=order.store.port,
            restart_count=order.restarts,
        )
        environments = {
            rank - seat.first_rank: self._environment(order) | {"TORCHPASS_AGENT": self._hub.invite(rank)}
            for rank in seat.ranks
        }
        try:
            pids = await self._server.start_workers(placement, environments)
        except OSError as error:
            self._console.say(f"cannot start {wording.ranks(seat)}: {error}", "error")
            self.on_exit(WorkerExit(local_rank=0, pid=0, status=_NOT_STARTED))
            return
        self._console.say(
            f"started {wording.ranks(seat)} ({order.origin}): pids {list(pids.values())}", "quiet"
        )

    def _environment(self, order: p.Start) -> dict[str, str]:
        variables = {"TORCHPASS_REPLACEMENT": "1"} if order.is_replacement else {}
        if self._assignment.scheduler == "slurm":
            # As under `srun torchrun` in a job without spares.
            counts = ("NNODES", "NTASKS", "NPROCS", "JOB_NUM_NODES", "STEP_NUM_NODES", "STEP_NUM_TASKS")
            variables |= {f"SLURM_{name}": str(order.seat.seats) for name in counts}
            variables |= {f"SLURM_{name}": str(order.seat.index) for name in ("NODEID", "PROCID")}
        return variables

    def _on_message(self, rank: int, message: m.FromWorker, descriptors: list[int]) -> None:
        start = self._start
        assert start
        match message:
            case m.Attach():
                limit = self._assignment.settings.move.setup_record_limit
                kind: m.PieceKind = "record" if start.origin == "live" else "snapshot"
                is_taking_over = start.origin != "fresh" and not self.standing.seat
                welcome = m.Welcome(rank, start.origin if is_taking_over else "fresh", start.attempt, limit)
                self._hub.send(rank, welcome, [self._memory.descriptor(kind, rank)] if is_taking_over else [])
            case m.Keep():
                self._memory.keep(message.kind, rank, Piece(descriptors[0], message.size))
            case m.Coverage():
                self._coverages[rank] = message
                self._update()
            case m.Notice():
                self._report(message)
            case _:
                if reply := self._tally.add(rank, message):
                    self._report(reply)

    def _exit_of(self, ended: WorkerExit) -> p.Exit:
        assert self._start
        return p.Exit(self._start.seat.first_rank + ended.local_rank, ended.status)

    def _update(self, **changes: object) -> None:
        ranks = self._start.seat.ranks if self._start else ()
        coverages = [self._coverages.get(rank, m.Coverage("absent")) for rank in ranks]
        coverage = min(coverages, key=lambda each: LEVELS.index(each.level), default=m.Coverage("absent"))
        exits = () if self._is_stopping else tuple(map(self._exit_of, self._exits))
        standing = replace(self.standing, coverage=coverage, exits=exits, **changes)
        if standing != self.standing:
            self.standing = standing
            self._report(standing)
