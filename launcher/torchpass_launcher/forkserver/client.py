"""The agent's handle on its fork server. Never imports torch."""

from __future__ import annotations

import asyncio
import itertools
import os
import socket
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence

from torchpass_hpc.wire.packets import ChannelClosed, Message, PacketChannel
from torchpass_launcher import background
from torchpass_launcher.config.command_line import CommandLine
from torchpass_launcher.errors import UsageError
from torchpass_launcher.forkserver import messages
from torchpass_launcher.forkserver.launch import launch
from torchpass_launcher.forkserver.messages import Placement, Torchrun, WorkerExit

CLOSE_TIMEOUT = 15.0


class ForkServerLost(Exception):
    """The fork server has gone, and its workers and stores with it."""


class ForkServer:
    """Starts, signals and stops one node's workers. It owns the server's process. Called on the event loop.

    A call that the system refuses (no memory to fork, an unwritable log) raises OSError.
    """

    torchrun: Torchrun
    started_cold: str | None
    """Why the latest workers were not forked; before any, why they will not be. None if they are."""

    def __init__(
        self,
        process: subprocess.Popen[bytes],
        sock: socket.socket,
        on_exit: Callable[[WorkerExit], None],
        on_notice: Callable[[str], None],
    ) -> None:
        self.pid = process.pid
        self._process = process
        self._channel: PacketChannel[messages.ToAgent] = PacketChannel(sock, messages.ToAgent)
        self._on_exit = on_exit
        self._on_notice = on_notice
        self._on_lost: Callable[[], None] | None = None
        self._numbers = itertools.count()
        self._pending: dict[int, asyncio.Future[messages.Reply]] = {}
        self._connected = True
        self._loop = asyncio.get_running_loop()
        sock.setblocking(False)
        self._loop.add_reader(sock, self._receive)

    @classmethod
    async def start(
        cls,
        command: CommandLine,
        run_id: str,
        env: Mapping[str, str],
        on_exit: Callable[[WorkerExit], None],
        on_lost: Callable[[], None],
        on_notice: Callable[[str], None],
    ) -> ForkServer:
        """Raises UsageError for a bad option, a missing script or no torch."""
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            server = cls(launch(command, env, theirs), ours, on_exit, on_notice)
        accelerate = command.accelerate_args
        try:
            reply = await server._ask(
                messages.Configure(
                    next(server._numbers),
                    options=[os.fsencode(option) for option in command.options],
                    script=os.fsencode(command.script),
                    argument_count=len(command.script_args),
                    nproc_per_node=command.nproc_per_node,
                    run_id=run_id,
                    accelerate_args=None if accelerate is None else list(map(os.fsencode, accelerate)),
                    slurm_tasks=command.slurm_tasks,
                    transparent="always" if command.transparent else "" if command.no_transparent else "auto",
                )
            )
            if reply.torchrun is None:
                raise UsageError(reply.error)
        except BaseException:
            server._process.kill()
            await server.close()
            raise
        server.torchrun = reply.torchrun
        server.started_cold = reply.started_cold
        server._on_lost = on_lost
        return server

    async def open_store(
        self, loopback: bool, preferred_port: int = 0, port_range: tuple[int, int] | None = None
    ) -> int:
        """Starts a TCPStore server and returns its port, which is a free one if the preferred is taken."""
        request = messages.OpenStore(next(self._numbers), loopback, preferred_port, port_range)
        return (await self._call(request)).port

    async def close_store(self, port: int) -> None:
        await self._call(messages.CloseStore(next(self._numbers), port))

    async def start_workers(
        self, placement: Placement, extra_env: Mapping[int, Mapping[str, str]]
    ) -> dict[int, int]:
        """Starts the local ranks that are keys of `extra_env`, and returns their pids."""
        plain = {local_rank: dict(env) for local_rank, env in extra_env.items()}
        reply = await self._call(messages.StartWorkers(next(self._numbers), placement, plain))
        self.started_cold = reply.started_cold
        return reply.pids

    def signal_workers(self, signum: int, local_ranks: list[int] | None = None, group: bool = True) -> None:
        """Signals running workers, or their process groups. A lost server has none, so this never raises."""
        self._send(messages.SignalWorkers(int(signum), local_ranks, group))

    async def workers_had(self, signum: int) -> bool:
        """Whether it has just reached them from outside. True once for each time that it has."""
        return (await self._call(messages.TakeSignal(next(self._numbers), int(signum)))).had_signal

    async def stop_workers(self, signum: int, grace: float, local_ranks: list[int] | None = None) -> None:
        """Sends `signum` (nothing if 0, or if they have just had it), and SIGKILL after `grace`.

        Returns once the workers and their descendants are gone, their output is teed and `on_exit` has fired.
        """
        await self._call(messages.StopWorkers(next(self._numbers), int(signum), grace, local_ranks))

    async def failure_report(self, exits: Sequence[WorkerExit]) -> str:
        """torchrun's summary of failed workers. Also writes the launcher's own TORCHELASTIC_ERROR_FILE."""
        with tempfile.TemporaryFile("w+", errors="replace") as report:
            await self._call(messages.ReportFailure(next(self._numbers), list(exits)), [report.fileno()])
            report.seek(0)
            text = report.read()
        # The report's process gives up on a name server or a filesystem that does not answer.
        return text or "\n".join(f"local rank {e.local_rank} FAILED with status {e.status}" for e in exits)

    async def close(self) -> None:
        """Kills whatever still runs. No callback fires from here on."""
        self._on_lost = None
        self._disconnect()
        if not await self._ended_within(CLOSE_TIMEOUT):
            self._process.kill()
            await self._ended_within(1.0)

    async def _ended_within(self, timeout: float) -> bool:
        return await background.until(lambda: self._process.poll() is not None, timeout, 0.005)

    async def _call(self, call: messages.Call, descriptors: Sequence[int] = ()) -> messages.Reply:
        reply = await self._ask(call, descriptors)
        if reply.error is not None:
            raise OSError(reply.error)
        return reply

    async def _ask(self, call: messages.Call, descriptors: Sequence[int] = ()) -> messages.Reply:
        self._send(call, descriptors)
        if not self._connected:
            raise ForkServerLost("the fork server has gone")
        self._pending[call.number] = self._loop.create_future()
        return await self._pending[call.number]

    def _send(self, message: Message, descriptors: Sequence[int] = ()) -> None:
        if self._connected:
            try:
                self._channel.send(message, descriptors)
            except ChannelClosed:
                self._disconnect()

    def _receive(self) -> None:
        # One message a turn of the loop, so that a caller has its pids before it hears of their exits.
        try:
            message, _ = self._channel.receive()
        except BlockingIOError:
            return
        except ChannelClosed:
            self._disconnect()
            return
        if isinstance(message, messages.Exited):
            self._on_exit(message.exit)
        elif isinstance(message, messages.Notice):
            self._on_notice(message.text)
        elif not (answer := self._pending.pop(message.number)).cancelled():
            answer.set_result(message)

    def _disconnect(self) -> None:
        if not self._connected:
            return
        self._connected = False
        self._loop.remove_reader(self._channel.socket)
        self._channel.close()
        for answer in self._pending.values():
            if not answer.cancelled():
                answer.set_exception(ForkServerLost("the fork server has gone"))
        self._pending.clear()
        self._loop.call_soon(self._report_loss)

    def _report_loss(self) -> None:
        if self._on_lost:
            self._on_lost()
