"""The coordinator's line to the scheduler: the job's one poller, through the launcher if there is one."""

import asyncio
import random
from collections.abc import Callable
from contextlib import suppress

from torchpass_hpc.wire.framing import WireError
from torchpass_launcher.agent.assignment import Assignment
from torchpass_launcher.network.connection import Connection, dial
from torchpass_launcher.rendezvous import events as e
from torchpass_launcher.rendezvous import protocol as p
from torchpass_launcher.scheduler import relay
from torchpass_launcher.scheduler.choice import choose_scheduler

_JITTER = 0.1
_MAX_BACKOFF = 8


class SchedulerLink:
    def __init__(self, assignment: Assignment, on_event: Callable[[e.Event], None]) -> None:
        self._assignment = assignment
        self._on_event = on_event
        self._line: Connection | relay.Caller | None = None
        self._is_polling = False
        self._failures = 0
        self._tasks: list[asyncio.Task[None]] = []

    async def open(self) -> None:
        self._line = self._own_line()
        if self._assignment.launcher:
            with suppress(WireError):
                connection = await dial(self._assignment.launcher, self._assignment.secret)
                connection.send(relay.Coordinating())
                self._line.close()
                self._line = connection
                self._tasks.append(asyncio.create_task(self._listen(connection)))
        if self._assignment.watched:
            self._tasks.append(asyncio.create_task(self._keep_polling()))

    def poll(self) -> None:
        if self._line and not self._is_polling:
            self._is_polling = True
            self._line.send(relay.PollCall(self._assignment.watched))

    def release(self, nodes: tuple[str, ...], only_check: bool) -> None:
        assert self._line
        self._line.send(relay.ReleaseCall(nodes, only_check))

    def close(self, outcome: p.Outcome | None = None) -> None:
        for task in self._tasks:
            task.cancel()
        if outcome and isinstance(self._line, Connection):
            self._line.send(outcome)
        if self._line:
            self._line.close()

    def _own_line(self) -> relay.Caller:
        return relay.Caller(choose_scheduler(self._assignment), self._take)

    async def _keep_polling(self) -> None:
        while True:
            self.poll()
            interval = self._assignment.settings.slurm.poll_interval * min(2**self._failures, _MAX_BACKOFF)
            await asyncio.sleep(interval * random.uniform(1 - _JITTER, 1))

    async def _listen(self, connection: Connection) -> None:
        with suppress(WireError):
            while True:
                self._take(await connection.receive(relay.FromLauncher))
        connection.close()
        self._line, self._is_polling = self._own_line(), False

    def _take(self, message: relay.FromLauncher) -> None:
        match message:
            case relay.PollResult(flags, trouble):
                self._is_polling = False
                self._failures = min(self._failures + 1, _MAX_BACKOFF) if flags is None else 0
                self._on_event(e.Polled(flags, trouble))
            case relay.ReleaseResult(nodes, kept):
                self._on_event(e.Released(nodes, kept))
            case p.Signalled(signum):
                self._on_event(e.LauncherSignalled(signum))
            case relay.Complaint(reason):
                self._on_event(e.Rejected(reason))
