"""The agent: one on each node, spares included. It follows the coordinator, and may hold that role itself."""

import asyncio
import os
import signal
import socket
import time
from collections.abc import Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from torchpass_hpc.wire import messages as m
from torchpass_hpc.wire.framing import WireError
from torchpass_launcher import errors
from torchpass_launcher.agent.assignment import Assignment
from torchpass_launcher.agent.coordinator_role import CoordinatorRole
from torchpass_launcher.agent.crew import Crew
from torchpass_launcher.agent.memory import Memory
from torchpass_launcher.agent.stores import Stores
from torchpass_launcher.cli.command_line import CommandLine
from torchpass_launcher.forkserver.client import ForkServer, WorkerExit
from torchpass_launcher.network import addresses
from torchpass_launcher.network.connection import Connection, dial, serve
from torchpass_launcher.network.transfer import Want
from torchpass_launcher.rendezvous import protocol as p
from torchpass_launcher.report.output import Console
from torchpass_launcher.report.run_dir import Claim, RunDir
from torchpass_launcher.scheduler.users_srun import exit_hazard

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
HANDLED_SIGNALS = (*STOP_SIGNALS, signal.SIGUSR1, signal.SIGUSR2)

_FIRST_NODES_HEAD_START = 20.0
_BEATS_PER_TIMEOUT = 5


class Agent:
    def __init__(self, assignment: Assignment, command: CommandLine, listener: socket.socket) -> None:
        self.console = Console(Path(assignment.state_dir) / f"{assignment.node}.log")
        self._assignment = assignment
        self._command = command
        self._listener = listener
        self._port: int = listener.getsockname()[1]
        self._is_local = assignment.scheduler == "local"
        self._run = RunDir(Path(assignment.state_dir), assignment.run_key)
        self._memory = Memory(assignment.secret)
        self._server: ForkServer | None = None
        self._crew: Crew | None = None
        self._role: CoordinatorRole | None = None
        self._has_role = asyncio.Event()
        self._coordinator: Connection | None = None
        self._unsent: list[p.FromAgent] = []
        self._orders: asyncio.Queue[m.Order | p.End] = asyncio.Queue()
        self._silent_beats = 0
        self._leaving_on = 0
        self._tasks: set[asyncio.Task[None]] = set()
        self._status: asyncio.Future[int] = asyncio.get_running_loop().create_future()

    async def run(self) -> int:
        """Returns the job's exit status, once nothing of the job runs on this node."""
        self._handle_signals(HANDLED_SIGNALS)
        self._spawn(serve(self._listener, self._assignment.secret, self._serve))
        self._spawn(self._take_part())
        try:
            return await self._status
        finally:
            if self._server:
                await self._server.close()

    async def _take_part(self) -> None:
        first = (self._assignment.nodes or ("",))[0]
        claim = await asyncio.to_thread(self._run.claim_of, 0)
        if (claim.node if claim else first) == self._assignment.node:
            await self._assume_role(0)
        hello = await self._prepare()
        if connection := await self._find_coordinator():
            self._spawn(self._obey())
            self._spawn(self._beat())
            await self._follow(connection, hello)

    async def _prepare(self) -> p.Hello:
        """Starts the fork server. What is wrong with the command is the coordinator's to say, once."""
        assignment = self._assignment
        hello = p.Hello(assignment.node, p.Contact("", self._port, ""), assignment.node_rank)
        try:
            self._server = await ForkServer.start(
                self._command,
                assignment.run_id,
                os.environ,
                on_exit=self._on_exit,
                on_lost=lambda: self._give_up(f"the fork server on {assignment.node} has died"),
                on_notice=lambda text: self._report(m.Notice(text)),
            )
        except errors.UsageError as error:
            return replace(hello, problem=str(error))
        torchrun = self._server.torchrun
        stores = Stores(self._server, self._command, self._is_local)
        self._crew = Crew(assignment, self._server, stores, self._memory, self.console, self._report)
        self._handle_signals(tuple(torchrun.stop_signals))
        if assignment.watched and not assignment.launcher:
            is_only_task = assignment.scheduler == "hosts"
            hazard = "" if is_only_task else await asyncio.to_thread(exit_hazard, os.environ)
            hello = replace(hello, is_users_task=True, exit_hazard=hazard)
        return replace(
            hello,
            nproc=torchrun.nproc,
            max_restarts=torchrun.max_restarts,
            grace=torchrun.shutdown_timeout,
            stop_signals=tuple({*map(int, STOP_SIGNALS), *torchrun.stop_signals}),
        )

    async def _find_coordinator(self) -> Connection | None:
        started, trouble = time.monotonic(), "no node has taken that role"
        while time.monotonic() - started < self._assignment.settings.launch.join_timeout:
            if outcome := await asyncio.to_thread(self._run.outcome):
                self._explain(outcome)
                self._finish(outcome.status)
                return None
            if claim := await asyncio.to_thread(self._run.latest_claim):
                try:
                    return await dial(self._ways_to(claim), self._assignment.secret)
                except WireError as error:
                    trouble = f"{claim.node} does not answer ({error})"
            elif time.monotonic() - started > _FIRST_NODES_HEAD_START:
                await self._assume_role(0)
            await asyncio.sleep(0.1)
        self.console.say(f"{self._assignment.node} cannot reach the job's coordinator: {trouble}", "error")
        self._finish(errors.OUT_OF_HARDWARE)
        return None

    def _ways_to(self, claim: Claim) -> list[m.Address]:
        named = (
            addresses.resolve(self._assignment.endpoint)
            if self._assignment.endpoint and not claim.term
            else []
        )
        return [*(m.Address(host, claim.addresses[0].port) for host in named), *claim.addresses]

    async def _follow(self, connection: Connection, hello: p.Hello) -> None:
        """Passes orders on, from one coordinator after another."""
        fast = None if self._is_local else self._fast_host()
        try:
            while True:
                contact = p.Contact(connection.local_host, self._port, connection.remote_host, fast)
                standing = self._crew.standing if self._crew else p.Standing()
                connection.send(
                    replace(hello, contact=contact, standing=standing, leaving_on=self._leaving_on)
                )
                self._coordinator, self._silent_beats = connection, 0
                while self._unsent:
                    connection.send(self._unsent.pop(0))
                while not isinstance(message := await connection.receive(p.ToAgent), p.HandOver):
                    self._silent_beats = 0
                    if not isinstance(message, p.Beat):
                        self._orders.put_nowait(message)
                    if isinstance(message, p.End):
                        return
                self._coordinator, hello = None, replace(hello, is_rejoining=True)
                connection.close()
                if message.node == self._assignment.node:
                    await self._assume_role(message.term)
                connection = await dial([message.address], self._assignment.secret)
        except WireError as error:
            self._give_up(f"{self._assignment.node} has lost the job's coordinator ({error})")

    def _fast_host(self) -> str | None:
        configured, available = self._assignment.settings.transfer.interface, addresses.interfaces()
        if configured and not available.get(configured):
            self._report(m.Notice(f"transfer.interface is {configured}, which a node has no address on"))
        return addresses.fast_host(configured, os.environ, available)

    async def _obey(self) -> None:
        while not isinstance(order := await self._orders.get(), p.End):
            assert self._crew
            try:
                await self._crew.obey(order)
            except OSError as error:
                self._report(m.Refused(order.attempt, f"{self._assignment.node}: {error}"))
        if self._crew:
            await self._crew.stop(signal.SIGTERM)
            # scancel signals the workers along with their agent: their deaths are not the script's fault.
            if order.status == errors.SCRIPT_FAILED and self._crew.failure_report and not self._leaving_on:
                self.console.pass_on(self._crew.failure_report)
        self._explain(order)
        self._finish(order.status)

    def _explain(self, ending: p.End | p.Outcome) -> None:
        """A launcher that was started by itself has its own terminal, which the coordinator's lines miss."""
        has_said_so = self._role and not self._role.has_resigned
        if self._assignment.scheduler == "hosts" and ending.status and ending.reason and not has_said_so:
            self.console.say(ending.reason, "error")

    async def _beat(self) -> None:
        """Counts beats, not seconds: time in which this process did not run is nobody's silence."""
        while True:
            await asyncio.sleep(self._assignment.settings.heartbeat.timeout / _BEATS_PER_TIMEOUT)
            if self._coordinator:
                self._silent_beats += 1
                if self._silent_beats > _BEATS_PER_TIMEOUT:
                    self._coordinator.hang_up()
                self._coordinator.send(p.Beat())

    async def _assume_role(self, term: int) -> None:
        hosts = [addresses.LOOPBACK] if self._is_local else addresses.own_hosts(self._command.local_addr)
        claim = Claim(term, self._assignment.node, tuple(m.Address(host, self._port) for host in hosts))
        if term:
            # The role was handed over, so nobody else claims it: the file only tells others where it is.
            self._spawn(self._publish(claim))
        elif not await asyncio.to_thread(self._run.claim, claim):
            first = await asyncio.to_thread(self._run.claim_of, 0)
            if not first or first.node != claim.node:
                return
        self._role = CoordinatorRole(self._assignment, self._run, term, self.console)
        self._has_role.set()
        self._spawn(self._role.run())

    async def _publish(self, claim: Claim) -> None:
        with suppress(OSError):
            await asyncio.to_thread(self._run.claim, claim)

    async def _serve(self, connection: Connection) -> None:
        opening = await connection.receive(p.Hello | p.Migrate | Want)
        if isinstance(opening, Want):
            await self._memory.serve(connection, opening)
        elif isinstance(opening, p.Migrate):
            if self._role and not self._role.is_over:
                await self._role.serve_request(connection, opening)
        else:
            if self._role and self._role.has_resigned:
                self._has_role.clear()
            # Others may hear of a hand-over before its successor does.
            await asyncio.wait_for(self._has_role.wait(), self._assignment.settings.heartbeat.timeout)
            assert self._role
            await self._role.serve_agent(connection, opening)

    def _report(self, message: p.FromAgent) -> None:
        if self._coordinator:
            self._coordinator.send(message)
        elif not isinstance(message, p.Standing):
            self._unsent.append(message)

    def _on_exit(self, ended: WorkerExit) -> None:
        assert self._crew
        self._crew.on_exit(ended)

    def _handle_signals(self, signums: tuple[int, ...]) -> None:
        for signum in signums:
            asyncio.get_running_loop().add_signal_handler(signum, self._on_signal, int(signum))

    def _on_signal(self, signum: int) -> None:
        if self._coordinator or (self._crew and self._crew.standing.attempt):
            if signum in STOP_SIGNALS or (self._server and signum in self._server.torchrun.stop_signals):
                self._leaving_on = signum
            self._report(p.Signalled(signum))
        elif signum in STOP_SIGNALS:
            self._finish(errors.SCRIPT_FAILED)

    def _give_up(self, reason: str) -> None:
        if not self._status.done():
            self.console.say(reason, "error")
            self._orders.put_nowait(p.End(errors.OUT_OF_HARDWARE))

    def _finish(self, status: int) -> None:
        if not self._status.done():
            self._status.set_result(status)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) and not self._status.done():
            self._status.set_exception(error)
