"""The agent: one on each node, spares included. It follows the coordinator, and may hold that role itself."""

import asyncio
import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NoReturn

from msgspec.structs import replace

from torchpass_hpc.wire import messages as m
from torchpass_hpc.wire.framing import WireError
from torchpass_launcher import background, errors, reaping
from torchpass_launcher.agent import launch_choice, rendezvous, resources
from torchpass_launcher.agent.election import Failover, Inquiry, NoSuccessor
from torchpass_launcher.agent.health_link import HealthLink
from torchpass_launcher.agent.heartbeat import CoordinatorClient, HeartbeatProbe
from torchpass_launcher.agent.leader import stacks
from torchpass_launcher.agent.leader.host import CoordinatorHost
from torchpass_launcher.agent.leader.scheduler_link import SchedulerLink, relay_to_launcher
from torchpass_launcher.agent.output_relay import relay_output
from torchpass_launcher.agent.repair import Repair
from torchpass_launcher.agent.resources import Gpus
from torchpass_launcher.agent.snapshots.fabric import FabricRequest
from torchpass_launcher.agent.snapshots.replication import ExtraStream, ReplicaOffer
from torchpass_launcher.agent.snapshots.small import SmallCopy
from torchpass_launcher.agent.workers.supervisor import WorkerSupervisor
from torchpass_launcher.assignment import Assignment
from torchpass_launcher.config.command_line import CommandLine
from torchpass_launcher.console import Console, complain
from torchpass_launcher.coordinator.events import Rejected
from torchpass_launcher.errors import UsageError
from torchpass_launcher.forkserver.client import ForkServer, ForkServerLost
from torchpass_launcher.forkserver.messages import WorkerExit
from torchpass_launcher.network import addresses
from torchpass_launcher.network.connection import Connection, PeerIsGone, dial, serve
from torchpass_launcher.protocol import messages as p
from torchpass_launcher.protocol.stacks import AskStacks
from torchpass_launcher.reaping import JOB_SIGNALS, STOP_SIGNALS
from torchpass_launcher.report import registry
from torchpass_launcher.scheduler import relay, slurm, spare_jobs, srun
from torchpass_launcher.scheduler.output_files import OutputCopy

_FIRST_NODES_HEAD_START = 20.0
_THREADS = 128
_NAMING_THE_STEP = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_SRUN_COMM_PORT")


class Agent:
    """Keeps one node in the job, from joining it to its end.

    It owns the connection to the coordinator, the workers' supervisor, and the coordinator itself while this
    node is the leader. Called on the agent's event loop.
    """

    def __init__(
        self, assignment: Assignment, command: CommandLine, listener: socket.socket, console: Console
    ) -> None:
        self.may_be_unable_to_exit = False
        """It has given the job up, and has threads that wait for a hanging filesystem."""
        self.ends_srun = False
        self._console = console
        self._assignment = assignment
        self._node = assignment.node
        self._command = command
        self._listener = listener
        self._port: int = listener.getsockname()[1]
        self._timeout = assignment.settings.heartbeat.timeout
        self._run = assignment.run_dir
        self._repair = Repair(assignment, self._run, console)
        self._failover = Failover(assignment, self._run, self._repair, console)
        self._client = CoordinatorClient(
            assignment.node, assignment.secret, self._timeout, self._on_lease, self._failover.take_term
        )
        self._health = HealthLink(assignment, self._client.report)
        self._server: ForkServer | None = None
        self._supervisor: WorkerSupervisor | None = None
        self._host: CoordinatorHost | None = None
        self._is_leader = asyncio.Event()
        self._orders: asyncio.Queue[p.ToNode] = asyncio.Queue()
        self._has_joined = False
        self._last_connection: Connection | None = None
        self._leaving_on = 0
        self._tasks: set[asyncio.Task[None]] = set()
        self._status: asyncio.Future[int] = asyncio.get_running_loop().create_future()

    async def run(self) -> int:
        """Returns the job's exit status, once nothing of the job runs on this node."""
        self._handle_signals(JOB_SIGNALS)
        self._spawn(serve(self._listener, self._assignment.secret, self._serve))
        self._spawn(self._take_part())
        try:
            return await self._status
        finally:
            if self._server:
                await self._server.close()

    async def _take_part(self) -> None:
        first = (self._assignment.nodes or ("",))[0]
        await asyncio.to_thread(self._repair.remember)
        claim = await asyncio.to_thread(self._run.claim_of, 0)
        if (claim.node if claim else first) == self._node:
            await self._claim_first_term()
        hello = await self._prepare()
        found = await self._find_coordinator()
        obeying = self._spawn(self._obey())
        self._spawn(self._keep_time())
        try:
            ending = found if isinstance(found, p.End) else await self._follow(*found, hello)
        except NoSuccessor as trouble:
            obeying.cancel()
            ending = await self._give_up(trouble)
        obeying.cancel()
        if isinstance(ending, p.Fence):
            ending = await self._stay_fenced()
        await self._end(ending)

    async def _prepare(self) -> p.Hello:
        """Starts the fork server. What is wrong with the command is the coordinator's to say, once."""
        assignment = self._assignment
        # At the first wait: the fork server has been launched by then, so workers keep the user's limit.
        asyncio.get_running_loop().call_soon(resources.raise_open_files)
        try:
            resources.check_open_files(len(assignment.nodes or range(assignment.slots)))
            gpus = Gpus(self._command.spare_gpus, os.environ)
            self._server = await ForkServer.start(
                self._command,
                assignment.run_id,
                {**os.environ, **gpus.variables(), **assignment.worker_variables()},
                on_exit=self._on_exit,
                on_lost=self._on_server_lost,
                on_notice=lambda text: self._client.report(m.Notice(text)),
            )
            gpus.check_fits(self._server.torchrun.nproc)
        except UsageError as error:
            return replace(await rendezvous.hello(assignment, self._port, None), problem=str(error))
        self._supervisor = WorkerSupervisor(
            assignment, self._command, self._server, gpus, self._console, self._client.report
        )
        self._handle_signals(tuple(self._server.torchrun.stop_signals))
        await self._health.attach(self._supervisor)
        for notice in rendezvous.notices(assignment):
            self._client.report(notice)
        hello = await rendezvous.hello(assignment, self._port, self._server.torchrun)
        return replace(hello, has_budget=self._command.snapshot_every == "auto")

    async def _find_coordinator(self) -> tuple[p.Claim, Connection] | p.End:
        started, trouble = time.monotonic(), "no node has taken that role"
        while time.monotonic() - started < self._assignment.settings.launch.join_timeout:
            if outcome := await asyncio.to_thread(self._run.outcome):
                return p.End(outcome.status, outcome.reason)
            if claim := await asyncio.to_thread(self._run.latest_claim):
                try:
                    return claim, await self._dial(claim)
                except WireError as error:
                    trouble = f"{claim.node} does not answer ({error})"
            elif time.monotonic() - started > _FIRST_NODES_HEAD_START:
                await self._claim_first_term()
            await asyncio.sleep(0.1)
        self._console.say(f"{self._node} cannot reach the job's coordinator: {trouble}", "error")
        return p.End(errors.OUT_OF_HARDWARE)

    async def _follow(self, claim: p.Claim, connection: Connection | None, hello: p.Hello) -> p.End | p.Fence:
        """One coordinator after another."""
        self._has_joined = True
        while True:
            ending = None
            self._failover.learn(claim)
            with suppress(OSError):
                connection = connection or await self._dial_patiently(claim)
                contact = replace(hello.contact, host=connection.local_host, dialled=connection.remote_host)
                agent_status = self._supervisor.agent_status if self._supervisor else p.AgentStatus()
                hello = replace(
                    hello, contact=contact, agent_status=agent_status, leaving_on=self._leaving_on
                )
                hello = replace(hello, health=self._health.latest)
                ending = await self._client.follow(connection, hello, self._take_order)
            if isinstance(ending, p.End):
                self._last_connection = connection  # Closes with the process, which a release waits for.
                return ending
            if connection:
                connection.close()
            successor = ending.claim if isinstance(ending, p.HandOver) else ending or await self._elect(claim)
            if not isinstance(successor, p.Claim):
                return successor
            if successor.since != claim.since:
                # Its predecessor's silence is not its own.
                self._client.heard_at = time.monotonic()
            claim, connection, hello = successor, None, replace(hello, is_rejoining=True)
            if claim.node == self._node and not (self._host and not self._host.is_over):
                self._become_leader(claim)

    async def _elect(self, followed: p.Claim) -> p.Claim | p.End | p.Fence:
        if await spare_jobs.is_left_behind(self._assignment):
            return p.Fence()
        finding = self._failover.find(followed, self._addresses(), self._client.heard_at)
        if (result := await spare_jobs.unless_left_behind(self._assignment, finding)) is None:
            return p.Fence()
        if isinstance(result, p.Outcome):
            return p.End(result.status, result.reason)
        if not result.slots:
            self._console.say(f"{self._node} has lost the coordinator before the job had formed", "error")
            return p.End(errors.OUT_OF_HARDWARE)
        return result if self._node in result.members else p.Fence()

    async def _stay_fenced(self) -> p.End:
        """An exit could end the step, or with the batch script the job, for those that go on."""
        if self._assignment.spare_job:  # Its step and its job are its own.
            if self._supervisor:
                await self._supervisor.stop(signal.SIGKILL, vacate=True)
            self._console.say(f"{self._node} no longer belongs to job {self._assignment.job_id}")
            return p.End(errors.OUT_OF_HARDWARE)
        self._console.say(
            f"the job has given {self._node} up: ending its workers, and waiting for the job's end", "quiet"
        )
        if self._supervisor:
            await self._supervisor.stop(signal.SIGKILL, vacate=True)
        outcome = await self._run.wait_for_end(self._timeout)
        while not outcome and await self._failover.is_job_alive():  # The disk may not take its liveness file.
            outcome = await self._run.wait_for_end(self._timeout)
        await self._cancel_if_abandoned(has_ended=bool(outcome))
        return p.End(outcome.status, outcome.reason) if outcome else p.End(errors.OUT_OF_HARDWARE)

    async def _give_up(self, trouble: NoSuccessor) -> p.End | p.Fence:
        """With neither a coordinator nor a state directory, the reason goes to the launcher or to Slurm."""
        if self._assignment.spare_job or await self._failover.is_job_alive():
            return p.Fence()
        # This node may be the one that is cut off. A full disk still takes the coordinator's liveness file.
        if not trouble.is_hang and await self._run.shows_life(self._timeout):
            return p.Fence()
        reason = (
            f"the coordinator is lost, and no other can be chosen: the state directory {self._run.state_dir} "
            f"{trouble}. Mend that, or give --state-dir another, and submit the job again"
        )
        must_end_job = await self._failover.speaks_for_job() and not await relay_to_launcher(
            self._assignment, relay.GaveUp(reason, trouble.is_hang)
        )
        self._console.say(reason, "error" if must_end_job else "quiet")
        if self._supervisor:
            await self._supervisor.stop(signal.SIGKILL, vacate=True)
        if must_end_job:
            self.may_be_unable_to_exit = trouble.is_hang
            await self._cancel_if_abandoned(has_ended=False, reason=reason)
        return p.End(errors.OUT_OF_HARDWARE)

    async def _cancel_if_abandoned(self, has_ended: bool, reason: str = "") -> None:
        """The side that won a tied election may have been the one that could not reach Slurm."""
        scheduler = SchedulerLink(self._assignment, lambda _: None)
        # Not later: some Slurm versions refuse to change the Comment once the job has lost a node.
        if reason and await scheduler.is_orphaned(()):
            await scheduler.leave_reason(reason)
        if await scheduler.is_abandoned() and (has_ended or not await self._failover.is_job_alive()):
            self._console.log_only()
            self._console.say("the job is over and its batch host is down: ending the allocation")
            await asyncio.to_thread(self._console.flush)
            await scheduler.cancel()
        scheduler.close()

    async def _end(self, end: p.End) -> None:
        is_last, self.ends_srun = self._host and not self._host.has_resigned, end.ends_srun
        if self._supervisor:
            await self._supervisor.stop(signal.SIGTERM)
            # scancel signals the workers along with their agent: their deaths are not the script's fault.
            if (
                end.status == errors.SCRIPT_FAILED
                and self._supervisor.failure_report
                and not self._leaving_on
            ):
                self._console.pass_on(self._supervisor.failure_report)
            if end.status == errors.FINISHED and is_last:
                await self._supervisor.tidy_up()
            elif end.status != errors.FINISHED:
                await self._supervisor.put_files_back(bool(is_last))
        # A launcher that was started by itself has its own terminal, which the coordinator's lines miss.
        if self._assignment.scheduler == "hosts" and end.status and end.reason and not is_last:
            self._console.say(end.reason, "error")
        self._finish(end.status)

    def _take_order(self, order: p.ToNode) -> None:
        if isinstance(order, m.Pin) and self._supervisor:
            # At once: an earlier order may be waiting for the workers to exit.
            self._supervisor.snapshots.obey(order)
        elif not (
            isinstance(order, m.LoopEnded) and self._supervisor and self._supervisor.tell_if_stopping(order)
        ):
            self._orders.put_nowait(order)

    async def _obey(self) -> None:
        while order := await self._orders.get():
            try:
                if isinstance(order, p.CheckGpus):
                    self._spawn(self._health.check_gpus(order))
                elif self._supervisor:
                    if isinstance(order, p.OpenFolder):
                        await background.attempt(self._repair.restore, self._timeout)
                    if not isinstance(order, p.ConfirmFinding):
                        await self._supervisor.obey(order)
                    self._health.take_order(order)
            except OSError as error:
                self._client.report(m.Refused(getattr(order, "attempt", 0), f"{self._node}: {error}"))

    async def _keep_time(self) -> None:
        while True:
            await asyncio.sleep(self._client.interval)
            self._client.heartbeat()
            if self._supervisor:
                self._supervisor.look_for_frozen(self._client.interval)

    async def _dial(self, claim: p.Claim) -> Connection:
        endpoint = self._assignment.endpoint
        named = await asyncio.to_thread(addresses.resolve, endpoint) if endpoint and not claim.since else []
        ways = [*(m.Address(host, claim.addresses[0].port) for host in named), *claim.addresses]
        return await dial(ways, self._assignment.secret)

    async def _dial_patiently(self, claim: p.Claim) -> Connection:
        """A successor waits for its members as long, so a link flap must not start an election against it."""
        while True:
            try:
                return await self._dial(claim)
            except WireError as error:
                if isinstance(error, PeerIsGone) or time.monotonic() > self._client.heard_at + self._timeout:
                    raise
            await asyncio.sleep(self._client.interval)

    def _addresses(self) -> tuple[m.Address, ...]:
        is_local = self._assignment.scheduler == "local"
        hosts = [addresses.LOOPBACK] if is_local else addresses.own_hosts(self._command.local_addr)
        known = [self._client.own_host] if self._client.own_host else []
        return tuple(m.Address(host, self._port) for host in dict.fromkeys([*known, *hosts]))

    async def _claim_first_term(self) -> None:
        await asyncio.to_thread(self._run.claim, p.Claim(0, self._node, self._addresses()))
        first = await asyncio.to_thread(self._run.claim_of, 0)
        if first and first.node == self._node:
            self._become_leader(first)

    def _become_leader(self, claim: p.Claim) -> None:
        self._host = CoordinatorHost(self._assignment, self._run, claim, self._console, self._repair)
        self._is_leader.set()
        self._spawn(self._host.run())

    async def _serve(self, connection: Connection) -> None:
        opening = await connection.receive(
            p.Hello
            | p.Migrate
            | p.StoreSnapshot
            | p.BlobKey
            | FabricRequest
            | ReplicaOffer
            | ExtraStream
            | SmallCopy
            | HeartbeatProbe
            | Inquiry
            | AskStacks
        )
        host = self._host if self._host and not self._host.is_over else None
        match opening:
            case p.BlobKey() | FabricRequest() | ReplicaOffer() | ExtraStream() | SmallCopy() if (
                self._supervisor
            ):
                await self._supervisor.snapshots.serve(connection, opening)
            case HeartbeatProbe() if host:
                host.serve_heartbeat_probe(connection, opening)
            case AskStacks(of_job=True) if host:
                await stacks.collect(connection, host.job, self._assignment.secret)
            case AskStacks(of_job=False) if self._supervisor:
                connection.send(await self._supervisor.stacks())
            case Inquiry():
                connection.send(self._failover.answer(opening, self._client.is_connected))
            case p.Migrate() | p.StoreSnapshot() if host:
                await host.serve_request(connection, opening)
            case p.Hello():
                if self._host and self._host.has_resigned:
                    self._is_leader.clear()
                # Others may hear of a new term before its coordinator does.
                await asyncio.wait_for(self._is_leader.wait(), self._timeout)
                assert self._host
                await self._host.serve_agent(connection, opening)

    def _on_exit(self, ended: WorkerExit) -> None:
        assert self._supervisor
        self._supervisor.on_exit(ended)

    def _on_lease(self, is_valid: bool) -> None:
        if self._supervisor:
            self._supervisor.workers.freeze(not is_valid)

    def _on_server_lost(self) -> None:
        """Its workers have died with it. To the others, this node is then lost."""
        self._console.say(f"the fork server on {self._node} has died", "error")
        self._finish(errors.OUT_OF_HARDWARE)

    def _handle_signals(self, signums: tuple[int, ...]) -> None:
        for signum in signums:
            asyncio.get_running_loop().add_signal_handler(signum, self._on_signal, int(signum))

    def _on_signal(self, signum: int) -> None:
        stops = signum in STOP_SIGNALS or (self._server and signum in self._server.torchrun.stop_signals)
        if stops and self._assignment.spare_job:
            # Slurm is ending this job alone. To the others that is a lost node, and no reason to stop.
            self._console.say(f"{self._node} leaves: its spare job is ending")
            self._finish(errors.OUT_OF_HARDWARE)
        elif self._has_joined:
            self._leaving_on = signum if stops else self._leaving_on
            self._client.report(p.Signalled(signum))
        elif stops:
            self._finish(errors.SCRIPT_FAILED)

    def _finish(self, status: int) -> None:
        if not self._status.done():
            self._status.set_result(status)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        task = background.spawn(self._tasks, work)
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task: "asyncio.Task[None]") -> None:
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, ForkServerLost) and not self._status.done():
            self._status.set_exception(error)


def run_agent(assignment: Assignment, command: CommandLine) -> NoReturn:
    """Runs this process as one node's agent."""
    reaping.become_subreaper()
    status, at_exit = errors.OUT_OF_HARDWARE, ExitStack()
    try:
        # Not asyncio.run, which would wait for threads that a stalled filesystem or peer still holds.
        status = asyncio.new_event_loop().run_until_complete(_run(assignment.unpacked(), command, at_exit))
    except UsageError as error:
        refuse(error)
        status = errors.BAD_USAGE
    except KeyboardInterrupt:
        status = errors.SCRIPT_FAILED
    except Exception:
        traceback.print_exc()
    reaping.kill_descendants()
    at_exit.close()
    sys.stderr.flush()
    os._exit(status)


async def _run(assignment: Assignment, command: CommandLine, at_exit: ExitStack) -> int:
    command = replace(command, port_range=assignment.settings.network.port_range)
    if assignment.spare_job:
        command = replace(command, local_addr=None)  # It names the node whose command line this was.
    try:
        listener = addresses.listen(assignment.scheduler == "local", command.port_range)
        assignment = await rendezvous.meet(assignment, listener.getsockname()[1])
        assignment = await asyncio.to_thread(launch_choice.join, assignment, command)
        spare_jobs.prepare_agent(assignment)
    except UsageError as error:
        if assignment.spare_job:
            raise  # The job goes on without it.
        with suppress(WireError):
            (await dial(assignment.launcher, assignment.secret)).send(Rejected(str(error)))
            return errors.FINISHED
        raise
    if not assignment.launcher:
        registry.remember(assignment.job_id, Path(assignment.state_dir))
    # Each stream of state holds a thread for as long as it runs.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
    log = Path(assignment.state_dir) / f"{assignment.node}.log"
    output = relay_output(log) if assignment.watched else None
    console = Console(log, output.original_stderr, output.log_only) if output else Console(log)
    output_copy = OutputCopy(Path(assignment.state_dir), os.environ)
    is_first = (assignment.node,) == (assignment.nodes or assignment.watched)[:1]
    if is_first and not (assignment.launcher or assignment.spare_job):
        output_copy.start()
    agent = Agent(assignment, command, listener, console)
    try:
        status = await agent.run()
        if agent.ends_srun and not assignment.spare_job:
            at_exit.callback(srun.end_own_srun, os.environ)
        if agent.may_be_unable_to_exit and assignment.watched:
            at_exit.callback(slurm.cancel_unless_exited, assignment.job_id)
    finally:
        if output:
            output.close()
        console.flush()
        output_copy.close()
    # A launcher has the job's status from the coordinator. srun would only repeat it for every node.
    return errors.FINISHED if assignment.launcher else status


def refuse(error: UsageError) -> None:
    """Says what is wrong with the input: once, though srun may have started a launcher on every node."""
    if _is_first_to_speak(os.environ):
        complain(str(error))


def _is_first_to_speak(env: Mapping[str, str]) -> bool:
    """Not simply task 0, since the fault may be one node's. Without a shared home, every node speaks."""
    step, task = [env.get(name, "") for name in _NAMING_THE_STEP], env.get("SLURM_PROCID", "")
    if not all(part.isdecimal() for part in (*step, task)) or env.get("SLURM_STEP_NUM_TASKS") == "1":
        return True
    try:
        speaker = registry.users_directory() / "refusals" / ".".join(step)
        speaker.parent.mkdir(parents=True, exist_ok=True)
        try:
            speaker.symlink_to(task)
        except FileExistsError:
            return os.readlink(speaker) == task  # A task's shell may call the launcher again.
    except (OSError, RuntimeError):
        pass
    return True
