"""Runs the coordinator's state machine inside one agent, and stands in for its sockets, clock and files."""

import asyncio
import gc
import itertools
import time
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from typing import TypeVar

from msgspec.structs import replace

from torchpass_hpc.wire.framing import WireError, frame
from torchpass_hpc.wire.messages import Progress
from torchpass_launcher import background
from torchpass_launcher.agent import step_notes
from torchpass_launcher.agent.heartbeat import HeartbeatProbe, Term
from torchpass_launcher.agent.leader.monitor import Monitor
from torchpass_launcher.agent.leader.scheduler_link import (
    SchedulerLink,
    idle_nodes,
    is_batch_job,
    relay_to_launcher,
)
from torchpass_launcher.agent.repair import Repair
from torchpass_launcher.assignment import Assignment
from torchpass_launcher.console import Console, announcement
from torchpass_launcher.coordinator import events as e
from torchpass_launcher.coordinator import release
from torchpass_launcher.coordinator.election import DEPUTIES, addressed
from torchpass_launcher.coordinator.job import Job, JobSpec, Phase
from torchpass_launcher.coordinator.machine import Coordinator
from torchpass_launcher.network.connection import Connection, ConnectionPoller
from torchpass_launcher.protocol import messages as p
from torchpass_launcher.protocol.scheduler import SpareJob
from torchpass_launcher.scheduler import relay
from torchpass_launcher.statedir.run_dir import RunDir

Result = TypeVar("Result")

_TICK = 0.25
_FILESYSTEM_TIMEOUT = 3.0
_TIME_TO_EXIT = 5.0
_YOUNG_OBJECTS_A_NODE = 64
"""A recovery holds objects for each node. With a fixed threshold, Python would scan them again and again."""


class CoordinatorHost:
    """Turns messages and time into the state machine's events, and carries out the actions it returns.

    It owns the connections to all agents, and exists only on the leader. Called on the agent's event loop.
    """

    def __init__(
        self,
        assignment: Assignment,
        run: RunDir,
        claim: p.Claim,
        console: Console,
        repair: Repair | None = None,
    ) -> None:
        gc.set_threshold(max(gc.get_threshold()[0], _YOUNG_OBJECTS_A_NODE * assignment.slots))
        is_set_up = _has_mark(assignment, claim, "set-up")
        stalled = "" if claim.slots else step_notes.why_stalled(assignment)
        has_trained = assignment.requeues > 0 and _has_mark(
            assignment, claim, f"requeued.{assignment.requeues - 1}"
        )
        spec = JobSpec(
            assignment.job_id,
            assignment.slots,
            assignment.nodes,
            assignment.settings,
            assignment.requeues - assignment.planned_requeues,
            "requeued" if assignment.requeues else "asked" if assignment.resume_dir else "",
            assignment.state_dir,
            assignment.has_queue,
            is_set_up,
            stalled,
            has_trained,
            is_finished=assignment.is_finished,
            chain=assignment.chain,
            chained=assignment.chained,
            is_long_run=assignment.is_long_run,
        )
        self._machine = Coordinator(spec, claim, 0.0)
        self._assignment = assignment
        self._claim = self._latest_claim = claim
        self._announced: p.Claim | None = None
        self._repair = repair or Repair(assignment, run, console)
        self._run = run
        self._console = console
        self._monitor = Monitor(assignment, run, self._machine.job, console)
        self._scheduler = SchedulerLink(assignment, self._handle, self._log_aside, self._spare_nodes)
        self._agents: dict[str, Connection] = {}
        self._connection_poller = ConnectionPoller()
        self._newcomer: tuple[str, Connection] | None = None
        self._tickets = itertools.count()
        self._answers: dict[int, asyncio.Future[p.Outcome]] = {}
        self._ending: asyncio.Future[e.Resign | e.Finish | e.StepDown] = (
            asyncio.get_running_loop().create_future()
        )
        self._final_message: p.HandOver | p.End | None = None
        self._is_orphaned = False
        self._claiming = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()
        self._timeout = assignment.settings.heartbeat.timeout
        self._tick = min(_TICK, self._timeout / 20)
        self._awake = 0.0
        self._began = self._last_event = time.monotonic()

    @property
    def job(self) -> Job:
        return self._machine.job

    @property
    def is_over(self) -> bool:
        return self._ending.done()

    @property
    def has_resigned(self) -> bool:
        return self.is_over and not isinstance(self._ending.result(), e.Finish)

    async def run(self) -> None:
        """Until the job ends, or the role passes on."""
        self._scheduler.open(self._idle_nodes)
        background.spawn(self._tasks, self._keep_showing_life())
        publishing = asyncio.create_task(self._monitor.keep_publishing())
        background.spawn(self._tasks, self._mute_if_orphaned(self._claim))
        while not self._ending.done():
            await asyncio.wait([self._ending], timeout=self._tick)
            self._handle(e.Tick())
            self._announce_term()
        publishing.cancel()
        match ending := self._ending.result():
            case e.Finish():
                await self._finish(ending)
            case e.Resign(order):
                # One writer at a time: the successor must find this term's events written.
                await _briefly(self._monitor.flush)
                self._monitor.step_down()
                if await self._publish(order.claim):
                    self._say_final_message(order)
            case e.StepDown():
                self._monitor.step_down()
        self._scheduler.close()
        for connection in self._agents.values() if not self._final_message else ():
            connection.hang_up()

    async def serve_agent(self, connection: Connection, hello: p.Hello) -> None:
        nodes = self._machine.job.nodes
        is_known, self._newcomer = hello.node in nodes, (hello.node, connection)
        self._handle(e.Joined(hello))
        self._newcomer = None
        if self._final_message:
            connection.send(addressed(self._final_message, hello.node))
        if is_known or not (self.is_over or hello.node in nodes):
            return
        self._agents[hello.node] = connection
        if self._is_orphaned:
            connection.send(p.LogOnly())

        def hear(message: p.FromAgent) -> None:
            if type(message) is p.Heartbeat and self.is_over:
                connection.send(message)
            self._monitor.hear(hello.node, message)
            if type(message) is not Progress:
                self._handle(e.Heard(hello.node, message))

        with suppress(WireError):
            await self._connection_poller.listen(connection, p.FromAgent, hear)
        del self._agents[hello.node]
        self._monitor.hear(hello.node)
        self._handle(e.Disconnected(hello.node))

    def serve_heartbeat_probe(self, connection: Connection, probe: HeartbeatProbe) -> None:
        self._newcomer = (probe.node, connection)
        self._handle(e.Heard(probe.node, probe.heartbeat))
        self._newcomer = None

    async def serve_request(self, connection: Connection, request: p.Migrate | p.StoreSnapshot) -> None:
        ticket = next(self._tickets)
        answer = self._answers[ticket] = asyncio.get_running_loop().create_future()
        if isinstance(request, p.Migrate):
            self._handle(e.Requested(ticket, request))
        else:
            self._handle(e.StoreRequested(ticket, request))
        await asyncio.wait([answer, self._ending], return_when=asyncio.FIRST_COMPLETED)
        if answer.done():
            connection.send(answer.result())

    async def _finish(self, finish: e.Finish) -> None:
        await _briefly(self._monitor.flush)
        if await _briefly(self._run.conclude, finish.outcome) is None:
            # A launcher that has been cut off would have read it there.
            await relay_to_launcher(self._assignment, finish.outcome)
        await background.within(_FILESYSTEM_TIMEOUT, self._monitor.conclude(finish.outcome.status))
        await self._scheduler.wait_for_spares_arranged(_FILESYSTEM_TIMEOUT)
        self._scheduler.tell_launcher(finish.outcome)
        end, own = p.End(finish.outcome.status, finish.outcome.reason, finish.ends_srun), self._claim.node
        is_stuck = finish.ends_srun and is_batch_job() and not release.sees_srun(self._machine.job)
        is_left_running = is_stuck or await self._has_lost_batch_script(finish.members)
        if is_left_running and not await self._scheduler.is_ending():
            # This agent is the last, since it has to end the allocation: nothing else would.
            for name, connection in self._agents.items():
                connection.send(end) if name != own else None
            others = set(finish.members) - {own}
            await background.until(lambda: others.isdisjoint(self._agents), _TIME_TO_EXIT, 0.05)
            reason = "no batch script is left to end the job, so it is cancelled, whatever its outcome"
            self._carry_out(e.Log("allocation_ended", reason, details={"status": finish.outcome.status}))
            await _briefly(self._monitor.flush)
            await self._monitor.deliver_last_events()
            await _briefly(self._console.flush)
            if refusal := await self._scheduler.cancel():
                self._console.say(f"cannot end the allocation ({refusal}); cancel the job by hand", "error")
        else:
            await self._monitor.deliver_last_events()
        self._say_final_message(end)

    async def _has_lost_batch_script(self, members: tuple[str, ...]) -> bool:
        """srun logs an error when it is probed, so it is not while its own node is still in the job."""
        named = set(members)
        hellos = [node.hello for node in self._machine.job.present() if node.name in named]
        has_srun = any(hello.is_users_task and hello.exit_hazard is not None for hello in hellos)
        if has_srun and self._assignment.scheduler == "slurm":
            return False
        return await self._scheduler.is_orphaned(members)

    def _idle_nodes(self) -> relay.CommentCall | None:
        if self.is_over or self._scheduler.flags is None:
            return None
        return idle_nodes(self._machine.job, self._assignment.watched, self._scheduler.flags)

    def _spare_nodes(self) -> dict[str, SpareJob]:
        return {
            node.name: node.hello.spare_job for node in self._machine.job.present() if node.hello.spare_job
        }

    def _log_aside(self, line: e.Log) -> None:
        """Only in this node's log while the record may be another coordinator's."""
        if self.is_over or self._machine.job.open_claims:
            self._console.say(line.reason, line.level)
        else:
            self._carry_out(line)

    def _say_final_message(self, final_message: p.HandOver | p.End) -> None:
        self._final_message = final_message
        for name, connection in self._agents.items():
            connection.send(addressed(final_message, name))

    def _handle(self, event: e.Event) -> None:
        # Time in which this process did not run (a suspended job, a starved machine) is nobody's silence.
        now = time.monotonic()
        self._awake += min(now - self._last_event, 4 * self._tick)
        self._last_event = now
        if isinstance(event, e.JobQueried):
            self._monitor.take_facts(event)
        try:
            actions = self._machine.handle(event, self._awake, now - self._began - self._awake)
        except Exception as error:
            if not self._ending.done():
                self._ending.set_exception(error)
            raise
        if actions:
            for action in self._send(actions):
                self._carry_out(action)

    def _send(self, actions: list[e.Action]) -> list[e.Action]:
        """Returns the other actions. Each node gets one packet, and what all are sent is encoded once."""
        others: list[e.Action] = []
        packets: dict[str, list[bytes]] = {}
        message, framed = None, b""
        for action in actions:
            if type(action) is not e.Send:
                others.append(action)
                continue
            if action.message is not message:
                message, framed = action.message, frame(action.message)
            packets.setdefault(action.node, []).append(framed)
        newcomer = self._newcomer
        for node, packet in packets.items():
            if connection := newcomer[1] if newcomer and newcomer[0] == node else self._agents.get(node):
                connection.write_signed(*packet)
        return others

    def _carry_out(self, action: e.Action) -> None:
        match action:
            case e.Log(_, reason, level):
                self._monitor.record(action)
                self._console.say(reason, level)
                if self._assignment.spare_job and level != "quiet":
                    self._scheduler.tell_launcher(relay.Line(announcement(reason, level)))
            case e.Poll() | e.Release() | e.QueryJob() | e.ArrangeSpares():
                self._scheduler.ask(action)
            case e.Requeue():
                background.spawn(self._tasks, self._requeue(action))
            case e.RecordSetUp():
                background.spawn(self._tasks, _briefly(self._assignment.launch_dir.mark, "set-up"))
            case e.Claim(claim):
                background.spawn(self._tasks, self._renew(replace(claim, addresses=self._claim.addresses)))
            case e.Answer(ticket, outcome):
                self._answers.pop(ticket).set_result(outcome)
            case e.Resign() | e.Finish() | e.StepDown():
                self._ending.set_result(action)

    async def _renew(self, claim: p.Claim) -> None:
        if is_ours := await self._publish(claim):
            self._latest_claim = claim
            self._announce_term()
        self._handle(e.Claimed(is_ours))
        await self._mute_if_orphaned(claim)

    def _announce_term(self) -> None:
        claim, job = self._latest_claim, self._machine.job
        if self._announced is claim or not claim.slots or job.phase is Phase.REJOINING or self.is_over:
            return
        self._announced = claim
        present = (job.nodes[name] for name in claim.members if name in job.nodes)
        deputies = {node.name: node.addresses for node in itertools.islice(present, DEPUTIES)}
        whole = frame(Term(claim, deputies))
        brief = frame(Term(claim.brief, deputies))
        for name, connection in self._agents.items():
            connection.write_signed(whole if name in deputies else brief)

    async def _mute_if_orphaned(self, claim: p.Claim) -> None:
        if not claim.slots or self._is_orphaned:
            return
        # Another claim may have found it out during this wait.
        if await self._has_lost_batch_script(claim.members) and not self._is_orphaned:
            self._is_orphaned = True
            reason = (
                f"the batch script's node is lost: the job's output goes on in {self._run.state_dir}/*.log"
            )
            self._carry_out(e.Log("batch_host_lost", reason, "warning"))
            for connection in self._agents.values():
                connection.send(p.LogOnly())

    async def _publish(self, claim: p.Claim) -> bool:
        """Where the filesystem fails, nobody else can claim either, and the job goes on by its majority."""
        async with self._claiming:
            return await _briefly(self._run.claim, claim) is not False

    async def _requeue(self, call: e.Requeue) -> None:
        for kind in filter(None, (call.has_trained and "requeued", call.kind)):
            mark = f"{kind}.{self._assignment.requeues}"
            if await _briefly(self._assignment.launch_dir.mark, mark) is None:
                # The next run would take itself for the first, and start over.
                self._handle(e.Requeued(f"the state directory {self._run.state_dir} cannot be written"))
                return
        await _briefly(self._monitor.flush)
        await _briefly(self._console.flush)
        self._scheduler.send(call)

    async def _keep_showing_life(self) -> None:
        while not self.is_over:
            # When a failed disk is back, the claim must be there before a cut-off node can make its own.
            pause = self._timeout / 10
            with suppress(OSError):
                await asyncio.to_thread(self._repair.restore, self._latest_claim)
                pause = self._timeout / 2
            with suppress(OSError):
                await asyncio.to_thread(self._run.show_life)
            await asyncio.sleep(pause)


def _has_mark(assignment: Assignment, claim: p.Claim, name: str) -> bool:
    """True in doubt. A successor does not wait long for the disk, since its agents wait for it."""
    looking = background.start(lambda: assignment.launch_dir.has(name))
    with suppress(OSError, futures.TimeoutError):
        return looking.result(assignment.settings.heartbeat.timeout / 10 if claim.slots else None)
    return True


async def _briefly(call: Callable[..., Result], *arguments: object) -> Result | None:
    return await background.within(_FILESYSTEM_TIMEOUT, asyncio.to_thread(call, *arguments))
