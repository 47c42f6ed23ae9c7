"""The processes that the fork server runs for this node: its workers and its stores."""

import asyncio
import os
import signal
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

from torchpass_hpc.wire import messages as m
from torchpass_launcher import background
from torchpass_launcher.agent.resources import Gpus
from torchpass_launcher.agent.workers.server import WorkerServer
from torchpass_launcher.assignment import Assignment
from torchpass_launcher.config.command_line import CommandLine, static_master
from torchpass_launcher.console import Console
from torchpass_launcher.forkserver.client import ForkServer
from torchpass_launcher.forkserver.messages import Placement, WorkerExit
from torchpass_launcher.network import addresses
from torchpass_launcher.network.transfer import SharedBuffer
from torchpass_launcher.protocol import messages as p
from torchpass_launcher.reaping import signal_thread
from torchpass_launcher.scheduler import hostlist
from torchpass_launcher.scheduler.gpus import scale_total

_TIME_TO_FLUSH = 5.0
_TIME_FOR_STACKS = 0.3
_MAX_STACKS = 1 << 16
_POLL_INTERVAL = 0.1
_HANG_TIMEOUT = 4.0


class Stores:
    """The torch stores that this node hosts: the current generation's, and that of a move being prepared."""

    def __init__(self, server: ForkServer, command: CommandLine, loopback_only: bool) -> None:
        self._server = server
        self._master = static_master(command)
        self._own_name = self._master[0] if self._master else command.local_addr
        self._loopback_only = loopback_only
        self._port_range = command.port_range
        self._ports: dict[int, int] = {}

    async def open(self, attempt: int) -> p.StoreOpened:
        """At the user's --master-addr and --master-port, where they name this node and a free port."""
        name, wanted_port = self._own_name, self._master[1] if self._master else 0
        host = await asyncio.to_thread(addresses.own_address_named, name) if name else None
        if self._loopback_only:
            host = name if host == addresses.LOOPBACK else "localhost"
        elif host and addresses.is_loopback(host):
            host = None
        self._ports[attempt] = await self._server.open_store(
            self._loopback_only, wanted_port, self._port_range
        )
        return p.StoreOpened(attempt, self._ports[attempt], host)

    async def name_of(self, attempt: int, host: str) -> str:
        """As under torchrun, workers get --master-addr as it was typed, while it leads to the store."""
        if not self._master or self._loopback_only:
            return host
        name = self._master[0]
        if attempt in self._ports:
            return name if await asyncio.to_thread(addresses.own_address_named, name) else host
        return name if host in await asyncio.to_thread(addresses.resolve, name) else host

    async def close(self, attempt: int) -> None:
        if attempt in self._ports:
            await self._server.close_store(self._ports.pop(attempt))

    async def close_all_but(self, attempt: int | None) -> None:
        for other in self._ports.keys() - {attempt}:
            await self.close(other)


@dataclass
class Worker:
    rank: int
    start: p.Start
    is_tentative: bool
    """Until the job has agreed to go on with it."""
    gpus: list[str]
    pid: int = 0
    script_pid: int = 0
    """Of the process that has connected, which may be a wrapper's child."""
    thread_id: int = 0
    """Of the library's thread in that process."""
    stacks: SharedBuffer | None = None
    protection: m.ProtectionReport = field(default_factory=lambda: m.ProtectionReport("absent"))
    protection_in_loop: m.ProtectionReport = field(default_factory=lambda: m.ProtectionReport("absent"))
    exit: WorkerExit | None = None
    is_dismissed: bool = False
    halt: m.HaltReply | None = None
    stopped_for: float = 0.0
    started_at: float = field(default_factory=time.monotonic)
    setup_seconds: float | None = None
    """Up to its first step, and later up to the end of that, which a replacement may rehearse."""
    has_closed: bool = False
    """Whether it has destroyed its process group."""
    is_exiting: bool = False
    exit_hang: p.ExitHang | None = None
    exit_waits: m.ExitWaits = field(default_factory=m.ExitWaits)
    exit_interrupts: int = 0
    is_killed_for_hang: bool = False

    @property
    def local_rank(self) -> int:
        return self.rank - self.start.slot.first_rank


class Workers:
    """The node's worker processes, by rank, which the fork server starts and signals.

    Its supervisor calls it, on the agent's event loop.
    """

    def __init__(
        self,
        assignment: Assignment,
        server: ForkServer,
        stores: Stores,
        worker_server: WorkerServer,
        gpus: Gpus,
        console: Console,
    ) -> None:
        self.by_rank: dict[int, Worker] = {}
        self.are_frozen = False
        self._assignment = assignment
        self._server = server
        self._stores = stores
        self._worker_server = worker_server
        self._gpus = gpus
        self._console = console
        self._counters: int | None = None
        self._changed = asyncio.Event()

    def __iter__(self) -> Iterator[Worker]:
        return iter(list(self.by_rank.values()))

    def running(self) -> list[Worker]:
        return [worker for worker in self if not (worker.exit or worker.is_dismissed)]

    async def start(self, order: p.Start) -> None:
        slot = order.slot
        placement = Placement(
            group_rank=slot.index,
            group_world_size=slot.slots,
            first_rank=slot.first_rank,
            nproc=slot.nproc,
            world_size=slot.world_size,
            master_addr=await self._stores.name_of(order.attempt, order.store.host),
            master_port=order.store.port,
            restart_count=order.restarts,
        )
        started = [
            Worker(rank, order, order.origin != "fresh", list(self._gpus.in_use)) for rank in order.ranks
        ]
        self.by_rank.update((worker.rank, worker) for worker in started)
        common = self._environment(order) | self._counters_for(order)
        environments = {
            worker.local_rank: common | {"TORCHPASS_AGENT": self._worker_server.invite(worker.rank)}
            for worker in started
        }
        pids = await self._server.start_workers(placement, environments)
        for worker in started:
            worker.pid = pids[worker.local_rank]
            self._console.say(f"started rank {worker.rank} ({order.origin}): pid {worker.pid}", "quiet")
        if reason := self._server.started_cold:
            self._console.say(
                f"a fresh interpreter takes a few seconds longer than a fork: {reason}", "quiet"
            )
        if self.are_frozen:
            self._server.signal_workers(signal.SIGSTOP)

    async def stop(self, workers: Collection[Worker], signum: int) -> None:
        """A parked worker is asked to leave instead, so that what it has written reaches its files."""
        if not workers:
            return
        grace, others = self._server.torchrun.shutdown_timeout, []
        for worker in workers:
            worker.is_dismissed = True
            if isinstance(worker.halt, m.Parked) and not (worker.exit or self.are_frozen):
                self._worker_server.send(worker.rank, m.Leave(worker.halt.attempt))
            else:
                others.append(worker.local_rank)
        parked = [worker.local_rank for worker in workers if worker.local_rank not in others]
        stopping = [self._server.stop_workers(signal.SIGKILL if self.are_frozen else signum, grace, others)]
        patience = min(grace, _TIME_TO_FLUSH) if signum == signal.SIGKILL else grace
        stopping += [self._server.stop_workers(0, patience, parked)] if parked else []
        await asyncio.gather(*stopping)
        for worker in workers:
            if self.by_rank.get(worker.rank) is worker:
                self._worker_server.dismiss(worker.rank)
                del self.by_rank[worker.rank]

    def freeze(self, are_frozen: bool) -> None:
        if are_frozen != self.are_frozen:
            self.are_frozen = are_frozen
            self._server.signal_workers(signal.SIGSTOP if are_frozen else signal.SIGCONT)
            if self.running():
                what = "out of contact: froze" if are_frozen else "in contact again: thawed"
                self._console.say(f"{what} this node's workers", "quiet")

    def note_stopped(self, interval: float) -> None:
        """Adds up how long each has been stopped by someone else. Under a debugger it has another status."""
        for worker in self.running():
            with suppress(psutil.Error):
                pid = worker.script_pid or worker.pid
                is_stopped = pid and psutil.Process(pid).status() == psutil.STATUS_STOPPED
                worker.stopped_for = (
                    worker.stopped_for + interval if is_stopped and not self.are_frozen else 0.0
                )

    async def log_stacks(self, workers: Collection[Worker]) -> None:
        """A stopped process has to be woken for this. If it has been given up, it must not train on."""
        asked = [(worker, worker.stacks) for worker in workers if worker.stacks]
        for worker, stacks in asked:
            with suppress(OSError):
                os.ftruncate(stacks.descriptor, 0)
                os.lseek(stacks.descriptor, 0, os.SEEK_SET)
                is_given_up = worker.is_dismissed and worker.stopped_for
                offset = m.FATAL_STACK_SIGNAL_OFFSET if is_given_up else m.STACK_SIGNAL_OFFSET
                signal_thread(worker.script_pid, worker.script_pid, signal.SIGRTMIN + offset)
                if not self.are_frozen:
                    os.kill(worker.script_pid, signal.SIGCONT)
        for _ in range(10):
            if all(os.fstat(stacks.descriptor).st_size for _, stacks in asked):
                break
            await asyncio.sleep(_TIME_FOR_STACKS / 3)
        await asyncio.sleep(_TIME_FOR_STACKS / 3 if asked else 0)
        for worker, stacks in asked:
            text = os.pread(stacks.descriptor, _MAX_STACKS, 0).decode(errors="replace") or "(no answer)"
            title = f"stacks of rank {worker.rank} (pid {worker.script_pid})"
            self._console.pass_on(f"{title}:\n{text.rstrip()}", "quiet")

    def note_change(self) -> None:
        """One has exited, or has answered the order to halt."""
        self._changed.set()

    async def halt(self, order: m.Abort, report: Callable[[m.ReadyToAbort], None]) -> p.Halted:
        """Brings them to rest after a failure: each ends up parked, or dead. The reply lacks the holdings."""
        frozen = [worker for worker in self.running() if worker.stopped_for and order.suspects_hang]
        doomed = [worker for worker in self if worker.is_tentative or worker.is_dismissed or worker in frozen]
        if order.suspects_hang:
            for worker in frozen:
                worker.is_dismissed = True
            await self.log_stacks([worker for worker in self if _uses_library(worker) and not worker.exit])
        await self.stop(doomed, signal.SIGKILL)
        for worker in self.running():
            worker.halt = None
        told = [worker.rank for worker in self.running() if _uses_library(worker)]
        for rank in told:
            self._worker_server.send(rank, order)
        hung = await self._bring_to(order, told, (m.ReadyToAbort, m.Parked))
        if any(isinstance(worker.halt, m.ReadyToAbort) for worker in self.running()):
            report(m.ReadyToAbort(order.attempt))
            hung += await self._bring_to(order, told, (m.Parked,))
        self._worker_server.drain()  # A dead worker's last words say which of its snapshots are whole.
        parked = {
            worker.rank: worker.halt
            if isinstance(worker.halt, m.Parked)
            else m.Parked(order.attempt, None, 0, "it does not use the library")
            for worker in self.running()
        }
        return p.Halted(order.attempt, parked, tuple(worker.rank for worker in (*frozen, *hung)), ())

    async def _bring_to(self, order: m.Abort, told: list[int], goal: tuple[type, ...]) -> list[Worker]:
        """Kills those that do not give one of these answers. Returns those of them in no collective."""
        stuck = await self._wait_for(order, told, goal)
        if not order.suspects_hang:
            await self.log_stacks(stuck)
        hung = [
            worker
            for worker in stuck
            if not (isinstance(worker.halt, m.Stuck) and worker.halt.is_in_collective)
        ]
        await self.stop(stuck, signal.SIGKILL)
        return hung

    async def _wait_for(self, order: m.Abort, told: list[int], goal: tuple[type, ...]) -> list[Worker]:
        """A worker that has heard the order judges its own delay. One that has not can run no Python."""
        heartbeat_timeout = self._assignment.settings.heartbeat.timeout
        patience = _HANG_TIMEOUT if order.seeks_culprit else max(heartbeat_timeout, _HANG_TIMEOUT)
        while True:
            late = [each for each in self.running() if each.rank in told and not isinstance(each.halt, goal)]
            if all(isinstance(each.halt, m.Stuck) or (each.halt is None and patience <= 0) for each in late):
                return late
            self._changed.clear()
            if not await background.within(_POLL_INTERVAL, self._changed.wait()):
                patience -= 0 if self.are_frozen else _POLL_INTERVAL

    def _counters_for(self, order: p.Start) -> dict[str, str]:
        """Replacements that start together keep in step by these."""
        if order.origin != "live" or len(order.ranks) < 2:
            return {}
        if self._counters is not None:
            os.close(self._counters)
        self._counters = os.memfd_create("torchpass-siblings")
        os.ftruncate(self._counters, 8 * len(order.ranks))
        words = (f"/proc/{os.getpid()}/fd/{self._counters}", *map(str, order.ranks))
        return {"TORCHPASS_SIBLINGS": " ".join(words)}

    def _environment(self, order: p.Start) -> dict[str, str]:
        variables = self._gpus.variables() | ({"TORCHPASS_REPLACEMENT": "1"} if order.is_replacement else {})
        variables |= {"TORCHPASS_TRIAL": "1"} if order.is_trial else {}
        variables["TORCHPASS_START"] = f"{order.origin} {self._assignment.run_key}"
        if self._assignment.scheduler == "slurm":
            # As under `srun torchrun` in a job without spares.
            counts = ("NNODES", "NTASKS", "NPROCS", "JOB_NUM_NODES", "STEP_NUM_NODES", "STEP_NUM_TASKS")
            variables |= {f"SLURM_{name}": str(order.slot.slots) for name in counts}
            variables |= {f"SLURM_{name}": str(order.slot.index) for name in ("NODEID", "PROCID")}
            nodes = self._assignment.nodes or ()
            if nodes[order.slot.slots :] or self._assignment.spare_job:
                # The same after a move, since a script may write it into its checkpoints.
                hosts = hostlist.compress(nodes[: order.slot.slots])
                variables |= {f"SLURM_{name}NODELIST": hosts for name in ("", "JOB_", "STEP_")}
            if nodes[order.slot.slots :] and (gpus := os.environ.get("SLURM_GPUS")):
                variables["SLURM_GPUS"] = scale_total(gpus, order.slot.slots, len(nodes))
        return variables


def _uses_library(worker: Worker) -> bool:
    """A script that does not is connected all the same."""
    return worker.protection.level != "absent"
