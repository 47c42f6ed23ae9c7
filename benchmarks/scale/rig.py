"""The real coordinator role, with its sockets, files and Slurm poller, alone in this process."""

import asyncio
import gc
import multiprocessing
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from benchmarks.scale import fleet
from benchmarks.scale.slurm import Slurm
from torchpass_hpc.wire.messages import Address
from torchpass_launcher.agent import resources
from torchpass_launcher.agent.heartbeat import HeartbeatProbe
from torchpass_launcher.agent.leader.host import CoordinatorHost
from torchpass_launcher.assignment import Assignment
from torchpass_launcher.config.settings import Settings
from torchpass_launcher.console import Console, Level
from torchpass_launcher.coordinator.events import StepDown
from torchpass_launcher.coordinator.job import Job
from torchpass_launcher.network import addresses
from torchpass_launcher.network.connection import Connection, serve
from torchpass_launcher.protocol import messages as p
from torchpass_launcher.statedir.event_log import read_events
from torchpass_launcher.statedir.run_dir import RunDir

_SPARES = 4
_POLL_INTERVAL = 0.02
_PATIENCE = 120.0


@dataclass(frozen=True)
class Cost:
    cpu: float
    seconds: float
    traffic: fleet.Traffic


class _Console(Console):
    def __init__(self, log: Path) -> None:
        super().__init__(log)
        self.lines: list[str] = []

    def say(self, text: str, level: Level = "info") -> None:
        self.lines.append(text)
        super().say(text, "quiet")


class Rig:
    def __init__(self, slots: int, directory: Path, settings: Settings) -> None:
        self.names = tuple(f"gpu-node{number:04}" for number in range(slots + _SPARES))
        self._run = RunDir(directory, "run")
        self._run.create()
        self._assignment = Assignment(
            job_id="7",
            run_id="none",
            state_dir=str(directory),
            run_key="run",
            settings=settings,
            scheduler="slurm",
            slots=slots,
            nodes=self.names,
            watched=self.names,
            secret=self._run.secret() or b"",
        )
        self.slurm = Slurm("7", self.names)
        self._console = _Console(directory / "coordinator.log")
        self._role: CoordinatorHost
        self._listener: socket.socket
        self._tasks: list[asyncio.Task[None]] = []
        self._pipe, self._fleets_end = multiprocessing.Pipe()

    @asynccontextmanager
    async def running(self) -> AsyncIterator["Rig"]:
        resources.raise_open_files()
        with (
            addresses.listen(loopback_only=True) as self._listener,
            addresses.listen(loopback_only=True) as second,
            self.slurm.standing_in(),
        ):
            first, elected = (Address(*each.getsockname()) for each in (self._listener, second))
            process = multiprocessing.get_context("spawn").Process(
                target=fleet.run, args=(self._assignment, first, elected, self._fleets_end)
            )
            process.start()
            self._fleets_end.close()
            self._run.claim(p.Claim(0, self.names[0], (first,)))
            self._assume_role()
            secret = self._assignment.secret
            self._spawn(self._coordinate(), serve(self._listener, secret, self._serve))
            serving = asyncio.create_task(serve(second, secret, self._serve))
            try:
                yield self
            finally:
                self._role._scheduler.close()
                process.kill()
                process.join()
                for task in (*self._tasks, serving):
                    task.cancel()

    async def start(self) -> Cost:
        async def join() -> None:
            await self._command("join")
            await self._wait_until(lambda: self._job.generation > 0)
            await self._wait_until(lambda: all(node.agent_status.is_settled for node in self._job.training()))

        return await self._measure(join(), "protected by")

    async def train(self, steps_a_second: float, seconds: float) -> Cost:
        return await self._measure(self._command("train", steps_a_second, seconds))

    async def kill_worker(self) -> Cost:
        return await self._measure(self._command("kill_worker", self._victim), "recovered by a live swap")

    async def lose_node(self) -> Cost:
        return await self._measure(self._command("kill_agent", self._victim), "recovered by a live swap")

    async def drain(self) -> Cost:
        return await self._measure(self._drain(self._victim), "handed back to Slurm")

    async def drain_coordinator(self) -> Cost:
        """The cost is that of two coordinators: the move, the successor's meeting, and the node's release."""
        leaver = self._job.host

        async def hand_over() -> None:
            await self._drain(leaver)
            await self._wait_until(lambda: any("now coordinates" in line for line in self._console.lines))
            await self._drain()
            await self._wait_until(lambda: self._job.nodes[leaver].is_gone)

        return await self._measure(hand_over())

    async def lose_coordinator(self) -> Cost:
        """The cost is the successor's: its meeting with all nodes, and the recovery."""
        role = self._role
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        self._listener.close()
        role._ending.set_result(StepDown())
        role._machine.has_ended = True
        role._scheduler.close()
        role._monitor.flush()
        await self._command("kill_agent", self._job.host)
        for connection in role._agents.values():
            connection.hang_up()
        await self._wait_until(lambda: not role._agents)
        await self._command("hold_election")
        gc.collect()  # A real successor has no earlier coordinators' garbage.
        return await self._measure(self._succeed(), "recovered by a live swap")

    async def drain_all(self) -> Cost:
        return await self._measure(self._drain(*(node.name for node in self._job.present())), "but it keeps")

    async def lose_node_without_spare(self) -> Cost:
        return await self._measure(self._command("kill_agent", self._victim), "run torchpass-run again with")

    def events(self, name: str) -> list[dict[str, Any]]:
        self._role._monitor.flush()
        return [each for each in read_events(self._run.state_dir) if each["event"] == name]

    @property
    def _job(self) -> Job:
        return self._role._machine.job

    @property
    def _victim(self) -> str:
        return self._job.training()[len(self._job.slots) // 2].name

    async def _drain(self, *names: str) -> None:
        await self._role._scheduler._polled.wait()
        self.slurm.draining.update(names)
        self._role._scheduler.poll()

    async def _succeed(self) -> None:
        self._assume_role()
        self._spawn(self._coordinate())
        await self._command("follow_winner")

    async def _measure(self, cause: Awaitable[object], last_words: str = "") -> Cost:
        """Until the log has those words, and the coordinator has no more files to write."""

        def is_over() -> bool:
            is_said = not last_words or any(last_words in line for line in self._console.lines)
            # A change of holders is claimed at the next tick, and that belongs to this event's cost.
            is_claimed = self._job.slot_holders() == self._job.leadership.holders or self._role.is_over
            return is_said and is_claimed and not self._job.open_claims

        await self._command("take_traffic")
        self._console.lines.clear()
        began, cpu = time.monotonic(), time.process_time()
        await cause
        await self._wait_until(is_over)
        cpu, seconds = time.process_time() - cpu, time.monotonic() - began
        return Cost(cpu, seconds, await self._command("take_traffic"))

    async def _wait_until(self, is_over: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _PATIENCE
        while not is_over():
            if time.monotonic() > deadline:
                raise TimeoutError(f"the coordinator has not come that far: {self._console.lines[-3:]}")
            await asyncio.sleep(_POLL_INTERVAL)

    async def _command(self, *command: object) -> Any:
        self._pipe.send(command)
        return await asyncio.to_thread(self._pipe.recv)

    def _spawn(self, *tasks: Coroutine[Any, Any, None]) -> None:
        self._tasks += map(asyncio.create_task, tasks)

    def _assume_role(self) -> None:
        claim = self._run.latest_claim()
        assert claim
        self._role = CoordinatorHost(
            replace(self._assignment, node=claim.node), self._run, claim, self._console
        )

    async def _coordinate(self) -> None:
        """This process plays each successor too."""
        await self._role.run()
        while self._role.has_resigned:
            self._assume_role()
            await self._role.run()

    async def _serve(self, connection: Connection) -> None:
        match opening := await connection.receive(p.Hello | HeartbeatProbe):
            case p.Hello():
                await self._role.serve_agent(connection, opening)
            case HeartbeatProbe():
                self._role.serve_heartbeat_probe(connection, opening)
