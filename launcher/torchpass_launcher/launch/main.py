"""The `torchpass-run` command. Its process either becomes an agent, or is the launcher above the agents."""

import asyncio
import dataclasses
import importlib.util
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent import futures
from contextlib import suppress
from functools import partial
from typing import NoReturn

import msgspec
from msgspec.structs import replace

from torchpass_hpc.wire.framing import WireError
from torchpass_hpc.wire.messages import Address
from torchpass_launcher import assignment as assignments
from torchpass_launcher import background, errors, reaping, version
from torchpass_launcher.agent import launch_choice
from torchpass_launcher.agent.agent import refuse, run_agent
from torchpass_launcher.agent.leader.hook import Hook
from torchpass_launcher.assignment import Assignment
from torchpass_launcher.config import command_line
from torchpass_launcher.config.command_line import CommandLine, with_join_timeout
from torchpass_launcher.console import complain
from torchpass_launcher.coordinator.events import Rejected, Requeued
from torchpass_launcher.coordinator.persist import REQUEUED
from torchpass_launcher.forkserver.launch import RUNNER
from torchpass_launcher.launch.spare_checks import lay_out_checked
from torchpass_launcher.network import addresses
from torchpass_launcher.network.connection import Connection, serve
from torchpass_launcher.protocol import messages as p
from torchpass_launcher.reaping import JOB_SIGNALS, STOP_SIGNALS
from torchpass_launcher.report import registry
from torchpass_launcher.scheduler import gpus, relay, slurm
from torchpass_launcher.scheduler.allocation import Allocation, remember_request
from torchpass_launcher.scheduler.output_files import OutputCopy
from torchpass_launcher.scheduler.slurm import choose_scheduler
from torchpass_launcher.scheduler.spare_jobs import SpareJobSpec, spare_jobs_of
from torchpass_launcher.scheduler.srun import AGENT_CODE, current_nodes, own_program, srun_command
from torchpass_launcher.statedir.event_log import EventLog
from torchpass_launcher.statedir.run_dir import RunDir
from torchpass_launcher.wording import signal_name

# An agent that has lost its variables must not take itself for a launcher, and train alone.
_AS_AGENT = "--as-agent"
_NOT_FOR_USERS = {"SIGKILL", "SIGSTOP", "SIGCHLD"}
_LINGERING = 15.0
_POLL_INTERVAL = 1.0
_FILESYSTEM_TIMEOUT = 5.0
_TIME_TO_RECORD = 25.0


class Launcher:
    """Starts the agents, makes the coordinator's Slurm calls, and passes signals on.

    The batch script waits for it. It owns the agents, or their `srun`, and runs on its own event loop.
    """

    def __init__(self, assignment: Assignment, command: CommandLine, argv: Sequence[str]) -> None:
        self._assignment = assignment
        self._command = command
        self._argv = list(argv)
        self._run = assignment.run_dir
        named = {name.strip() for name in command.signals_to_handle.split(",")} - _NOT_FOR_USERS
        self._stop_signals = {*STOP_SIGNALS, *(each for each in signal.Signals if each.name in named)}
        self._children: list[subprocess.Popen[bytes]] = []
        self._coordinator: Connection | None = None
        self._was_coordinated = False
        self._unsent: list[p.Signalled | Rejected] = []
        self._outcome: p.Outcome | None = None
        self._fallback: p.Outcome | None = None
        """The outcome if no coordinator gives one."""
        self._given_up: relay.GaveUp | None = None
        self._changed = asyncio.Event()

    async def run(self, allocation: Allocation | None) -> int:
        await self._run.check_answers(self._assignment.settings.launch.join_timeout)
        self._run.create()
        self._assignment = launch_choice.join(self._assignment, self._command)
        registry.remember(self._assignment.job_id, self._run.state_dir)
        if self._assignment.is_finished:
            self._run.conclude(p.Outcome(0, "an earlier run has finished this training"))
            return errors.FINISHED
        secret, is_local = self._run.secret() or b"", self._assignment.scheduler == "local"
        listener = addresses.listen(is_local, self._assignment.settings.network.port_range)
        hosts = [addresses.LOOPBACK] if is_local else addresses.own_hosts()
        ways = tuple(Address(host, listener.getsockname()[1]) for host in hosts)
        self._assignment = replace(self._assignment, launcher=ways, secret=secret)
        serving = asyncio.create_task(serve(listener, secret, self._serve))
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGCHLD, self._changed.set)
        for signum in {*JOB_SIGNALS, *self._stop_signals}:
            loop.add_signal_handler(signum, self._on_signal, int(signum))
        reaping.become_subreaper()
        output_copy = OutputCopy(self._run.state_dir, os.environ)
        try:
            if allocation and not is_local:
                self._start_step(allocation)
            else:
                self._start_here()
            output_copy.start()
            await self._wait_for_children()
        finally:
            serving.cancel()
            reaping.kill_descendants()
        status = self._conclude()
        if self._assignment.has_queue:
            await background.attempt(spare_jobs_of(self._assignment).close, _TIME_TO_RECORD)
        output_copy.close()
        if self._is_disk_hanging and self._assignment.watched:
            slurm.cancel_unless_exited(self._assignment.job_id)
        return status

    @property
    def _is_disk_hanging(self) -> bool:
        return bool(self._given_up and self._given_up.is_disk_hanging)

    def _start_here(self) -> None:
        for node in self._assignment.nodes or ():
            self._start(
                [sys.executable, "-c", AGENT_CODE, *self._argv], dict(os.environ), node, signal.SIGKILL
            )

    def _start_step(self, allocation: Allocation) -> None:
        may_be_contained = bool(self._command.srun_args) or not importlib.util.find_spec("torch")
        agent = [*own_program("torchpass-run", AGENT_CODE, may_be_contained), _AS_AGENT, *self._argv]
        if self._assignment.has_queue:
            SpareJobSpec.store(self._run, self._assignment, [*self._command.srun_args, *agent])
        arguments, env = srun_command(
            allocation, os.environ, self._command.srun_args, agent, self._assignment.held_gpus
        )
        try:
            self._start(arguments, env, "", signal.SIGTERM)
        except FileNotFoundError:
            raise errors.UsageError(
                "this is a Slurm job, but srun is not on PATH. Start torchpass-run outside the container and "
                "name the container in --srun-args, or put srun before it."
            ) from None

    def _start(self, arguments: list[str], env: dict[str, str], node: str, orphan_signal: int) -> None:
        env[assignments.VARIABLE] = replace(self._assignment, node=node).pack()
        parent = os.getpid()
        self._children.append(
            subprocess.Popen(
                arguments,
                env=env,
                # A terminal's Ctrl-C is for this process, which stops the ranks together.
                start_new_session=True,
                preexec_fn=lambda: reaping.die_with_parent(orphan_signal, parent),
            )
        )

    async def _wait_for_children(self) -> None:
        watching = asyncio.create_task(self._watch_outcome())
        while any(child.poll() is None for child in self._children) and not (self._outcome or self._given_up):
            await self._wait_for_change()
        watching.cancel()
        if self._given_up:
            self._fallback = self._fallback or p.Outcome(errors.OUT_OF_HARDWARE, self._given_up.reason)
        elif self._was_coordinated and not self._outcome and self._assignment.scheduler == "slurm":
            # srun may have lost touch with a job that lives on, and the batch script's exit would end it.
            self._learn(await self._run.wait_for_end(self._assignment.settings.heartbeat.timeout))
        deadline = time.monotonic() + (_POLL_INTERVAL if self._is_disk_hanging else _LINGERING)
        while any(child.poll() is None for child in self._children):
            if time.monotonic() > deadline:
                self._terminate_children()  # An srun waits for ever on a node that has died.
                await asyncio.sleep(1)
                return
            await self._wait_for_change()

    async def _watch_outcome(self) -> None:
        while True:
            await asyncio.sleep(_POLL_INTERVAL)
            if not self._coordinator:  # This node may be cut off from it.
                self._learn(await background.attempt(self._run.outcome, None))

    def _learn(self, outcome: p.Outcome | None) -> None:
        """The coordinator may have sent one while the state directory was being read."""
        self._outcome = self._outcome or outcome

    async def _wait_for_change(self) -> None:
        await background.within(_POLL_INTERVAL, self._changed.wait())
        self._changed.clear()

    def _terminate_children(self) -> None:
        for child in self._children:
            child.terminate()

    def _conclude(self) -> int:
        if self._outcome:
            return self._outcome.status
        reading = background.start(self._run.outcome)
        is_hanging = self._is_disk_hanging or not futures.wait([reading], _FILESYSTEM_TIMEOUT).done
        if not is_hanging and (outcome := reading.result()):
            return outcome.status
        statuses = sorted({child.returncode for child in self._children if child.returncode})
        starter = "the agents" if self._assignment.scheduler == "local" else "srun"
        if self._fallback:
            outcome = self._fallback
        elif self._was_coordinated:
            outcome = p.Outcome(
                errors.OUT_OF_HARDWARE,
                "the agents ended before the job did. Their logs are in the state directory.",
            )
        else:
            hint = " Check --srun-args." if self._command.srun_args else ""
            outcome = p.Outcome(
                errors.BAD_USAGE,
                f"{starter} ended with status {statuses[-1] if statuses else 0} at once.{hint}",
            )
        if outcome is not REQUEUED:
            complain(outcome.reason)
        if not is_hanging:
            futures.wait([background.start(lambda: self._record_end(outcome))], _TIME_TO_RECORD)
        return outcome.status

    def _record_end(self, outcome: p.Outcome) -> None:
        """In a coordinator's place."""
        warn = partial(complain, level="warning")
        with suppress(OSError):
            self._run.conclude(outcome)
            # Slurm may have lost track of this process, which must not end the record of the job's next run.
            runs = RunDir.newest_first(self._run.state_dir)
            if outcome.ended_by in ("signal", "requeue") and runs and runs[0].key != self._run.key:
                return
        hook = Hook(self._assignment.settings.monitoring, self._run, self._assignment.job_id, warn)
        hook.skip_earlier_runs()
        record = EventLog(self._run.state_dir)
        details = {"status": outcome.status, "ended_by": outcome.ended_by}
        record.record("job_ended", outcome.reason, "quiet" if outcome is REQUEUED else "error", details)
        record.flush()
        hook.finish()

    def _on_signal(self, signum: int) -> None:
        if signum in self._stop_signals:
            self._fallback = self._fallback or p.Outcome(1, f"stopped by {signal_name(signum)}", "signal")
            # Slurm's SIGKILL may come before this process's end.
            background.start(spare_jobs_of(self._assignment).close)
        if self._was_coordinated:
            self._tell_coordinator(p.Signalled(signum))
        elif signum in self._stop_signals:
            self._terminate_children()

    def _tell_coordinator(self, message: p.Signalled | Rejected) -> None:
        if self._coordinator:
            self._coordinator.send(message)
        else:
            self._unsent.append(message)

    async def _serve(self, connection: Connection) -> None:
        answer = partial(self._answer, connection)
        caller = relay.Caller(choose_scheduler(self._assignment), spare_jobs_of(self._assignment), answer)
        try:
            with suppress(WireError):
                while True:
                    self._take(await connection.receive(relay.ToLauncher), connection, caller)
        finally:
            caller.close()
            if self._coordinator is connection:
                self._coordinator = None

    def _answer(self, connection: Connection, result: relay.Result) -> None:
        if result == Requeued():  # Slurm may kill the coordinator before it hears of that.
            self._fallback = REQUEUED
        connection.send(result)

    def _take(self, message: relay.ToLauncher, connection: Connection, caller: relay.Caller) -> None:
        match message:
            case relay.Coordinating():
                self._coordinator, self._was_coordinated = connection, True
                connection.expire_after(self._assignment.settings.heartbeat.timeout * 2)
                while self._unsent:
                    connection.send(self._unsent.pop(0))
            case Rejected(reason):
                self._fallback = self._fallback or p.Outcome(errors.BAD_USAGE, reason)
                self._tell_coordinator(message)
            case relay.GaveUp():
                self._given_up = message
                self._changed.set()
            case relay.Line(text):
                print(text, file=sys.stderr, flush=True)
            case p.Outcome():
                self._outcome = message
                self._changed.set()
            case _:
                caller.send(message)


def main() -> NoReturn:
    for warning in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(warning, lambda *_: None)  # Until there are ranks to pass them to.
    try:
        sys.exit(_run(sys.argv[1:]))
    except errors.UsageError as error:
        refuse(error)
        sys.exit(errors.BAD_USAGE)


def _run(argv: list[str]) -> int:
    if argv[:1] == [_AS_AGENT]:
        argv = argv[1:]
        if assignments.VARIABLE not in os.environ:
            raise errors.UsageError(
                f"the wrapper in --srun-args has removed {assignments.VARIABLE}, so this node cannot join "
                "the job. Let it pass the environment on: take --cleanenv, --containall or `env -i` off it."
            )
    command = command_line.parse(argv, os.environ)
    if command.help:
        print(command_line.help_text(), end="")
        return errors.FINISHED
    if command.version:
        print(version())
        return errors.FINISHED
    if given := os.environ.pop(assignments.VARIABLE, None):
        run_agent(_read_assignment(given), command)
    # Imported late: agents, which are told their settings, start faster without YAML.
    from torchpass_launcher.config.loader import load

    _check_transparent(command)
    loaded = load(command.site_config, os.environ)
    settings = with_join_timeout(command, loaded.settings, loaded.locks)
    if command.slurm_tasks:
        os.environ.update(remember_request(os.environ))
    allocation = _current_allocation(command)
    assignment = lay_out_checked(command, settings, allocation, argv)
    # Where each node has a launcher, one speaks and asks Slurm for all.
    if not assignment.node or assignment.node in assignment.watched[:1]:
        for text in loaded.warnings():
            complain(text, "warning")
        if assignment.scheduler == "slurm":
            assignment = replace(assignment, held_gpus=gpus.read_held(assignment.job_id, os.environ))
    if assignment.node or assignment.scheduler == "hosts":
        run_agent(assignment, command)
    return asyncio.run(Launcher(assignment, command, argv).run(allocation))


def _read_assignment(given: str) -> Assignment:
    try:
        assignment = msgspec.json.decode(given, type=Assignment)
    except msgspec.DecodeError as error:
        raise errors.UsageError(
            f"cannot read what the launcher sent ({error}). Install the same torchpass-hpc on both sides."
        ) from None
    if node := assignment.node or os.environ.get("SLURMD_NODENAME"):
        return msgspec.structs.replace(assignment, node=node)
    raise errors.UsageError("SLURMD_NODENAME is not set. Let the container see Slurm's variables.")


def _current_allocation(command: CommandLine) -> Allocation | None:
    allocation = Allocation.from_environment(os.environ)
    if allocation and not allocation.step and not command.standalone:
        # An earlier run in this job may have handed nodes back.
        return dataclasses.replace(
            allocation, job_nodes=current_nodes(allocation.job_id) or allocation.job_nodes
        )
    return allocation


def _check_transparent(command: CommandLine) -> None:
    if command.transparent and command.no_python:
        raise errors.UsageError(
            "--transparent cannot see a Python that --no-python's program starts. Leave --transparent out, "
            f"and have that program run `python {' '.join(RUNNER)} SCRIPT`."
        )
