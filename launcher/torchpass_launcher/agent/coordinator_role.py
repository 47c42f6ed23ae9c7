"""Runs the coordinator's state machine inside one agent: sockets, clock and files on the machine's behalf."""

import asyncio
import itertools
import time
from collections.abc import Awaitable
from contextlib import suppress

from torchpass_hpc.wire.framing import WireError
from torchpass_launcher.agent.assignment import Assignment
from torchpass_launcher.agent.scheduler_link import SchedulerLink
from torchpass_launcher.network.connection import Connection
from torchpass_launcher.rendezvous import events as e
from torchpass_launcher.rendezvous import protocol as p
from torchpass_launcher.rendezvous.coordinator import Coordinator
from torchpass_launcher.rendezvous.job import Plan
from torchpass_launcher.report.event_log import EventLog
from torchpass_launcher.report.output import Console
from torchpass_launcher.report.run_dir import RunDir

_TICK = 0.25
_FILESYSTEM_PATIENCE = 3.0


class CoordinatorRole:
    def __init__(self, assignment: Assignment, run: RunDir, term: int, console: Console) -> None:
        plan = Plan(
            assignment.job_id, assignment.seats, assignment.nodes, assignment.settings, assignment.is_requeued
        )
        self._machine = Coordinator(plan, assignment.node, term, 0.0)
        self._run = run
        self._console = console
        self._record = EventLog(run.state_dir)
        self._scheduler = SchedulerLink(assignment, self._handle)
        self._agents: dict[str, Connection] = {}
        self._tickets = itertools.count()
        self._answers: dict[int, asyncio.Future[p.Outcome]] = {}
        self._ending: asyncio.Future[e.Resign | e.Finish] = asyncio.get_running_loop().create_future()
        self._farewell: p.HandOver | p.End | None = None
        self._tick = min(_TICK, assignment.settings.heartbeat.timeout / 10)
        self._awake = 0.0
        self._last_event = time.monotonic()

    @property
    def is_over(self) -> bool:
        return self._ending.done()

    @property
    def has_resigned(self) -> bool:
        return self.is_over and isinstance(self._ending.result(), e.Resign)

    async def run(self) -> None:
        """Until the job ends, or the role passes on."""
        await self._scheduler.open()
        while not self._ending.done():
            await asyncio.wait([self._ending], timeout=self._tick)
            self._handle(e.Tick())
        ending = self._ending.result()
        if isinstance(ending, e.Finish):
            await _briefly(asyncio.to_thread(self._run.conclude, ending.outcome))
        # One writer at a time: the successor must find this term's events written.
        await _briefly(asyncio.to_thread(self._record.flush))
        self._scheduler.close(ending.outcome if isinstance(ending, e.Finish) else None)
        if isinstance(ending, e.Finish):
            self._farewell = p.End(ending.outcome.status, ending.outcome.reason)
        else:
            self._farewell = ending.order
        for connection in self._agents.values():
            connection.send(self._farewell)

    async def serve_agent(self, connection: Connection, hello: p.Hello) -> None:
        is_twin = self._agents.setdefault(hello.node, connection) is not connection
        if self._farewell:
            connection.send(self._farewell)
        self._handle(e.Joined(hello))
        if is_twin or not (self.is_over or hello.node in self._machine.job.nodes):
            connection.send(p.End(2))
            if not is_twin:
                del self._agents[hello.node]
            return
        with suppress(WireError):
            while True:
                message = await connection.receive(p.FromAgent)
                if self.is_over and isinstance(message, p.Beat):
                    connection.send(message)
                self._handle(e.Heard(hello.node, message))
        self._handle(e.Disconnected(hello.node))

    async def serve_request(self, connection: Connection, request: p.Migrate) -> None:
        ticket = next(self._tickets)
        answer = self._answers[ticket] = asyncio.get_running_loop().create_future()
        self._handle(e.Requested(ticket, request))
        connection.send(await answer)

    def _handle(self, event: e.Event) -> None:
        # Time in which this process did not run (a suspended job, a starved machine) is nobody's silence.
        now = time.monotonic()
        self._awake += min(now - self._last_event, 4 * self._tick)
        self._last_event = now
        try:
            actions = self._machine.handle(event, self._awake)
        except Exception as error:
            if not self._ending.done():
                self._ending.set_exception(error)
            raise
        for action in actions:
            self._carry_out(action)

    def _carry_out(self, action: e.Action) -> None:
        match action:
            case e.Send(node, message):
                self._agents[node].send(message)
            case e.Log(event, reason, level, details):
                self._record.record(event, reason, details)
                self._console.say(reason, level)
            case e.Poll():
                self._scheduler.poll()
            case e.Release(nodes, only_check):
                self._scheduler.release(nodes, only_check)
            case e.Answer(ticket, outcome):
                self._answers.pop(ticket).set_result(outcome)
            case e.Resign() | e.Finish():
                self._ending.set_result(action)


async def _briefly(writing: Awaitable[object]) -> None:
    with suppress(OSError, asyncio.TimeoutError):
        await asyncio.wait_for(writing, _FILESYSTEM_PATIENCE)
