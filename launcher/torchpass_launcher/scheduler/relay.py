"""Scheduler calls as messages, so that they can run beside the coordinator or in the batch script's launcher.

An agent in a container sees no Slurm commands; the launcher that started it does.
"""

import asyncio
import queue
import threading
from collections.abc import Callable

from torchpass_hpc.wire.packets import Message
from torchpass_launcher.rendezvous.protocol import Outcome, Signalled
from torchpass_launcher.scheduler.interface import NodeFlag, Scheduler, SchedulerError


class PollCall(Message, frozen=True):
    nodes: tuple[str, ...]


class PollResult(Message, frozen=True):
    flags: dict[str, NodeFlag] | None
    trouble: str = ""


class ReleaseCall(Message, frozen=True):
    nodes: tuple[str, ...]
    only_check: bool


class ReleaseResult(Message, frozen=True):
    nodes: tuple[str, ...]
    kept: dict[str, str]


class Coordinating(Message, frozen=True):
    """Opens the coordinator's connection to the launcher."""


class Complaint(Message, frozen=True):
    """From an agent that cannot even find the coordinator. The launcher passes it on."""

    reason: str


Call = PollCall | ReleaseCall
Result = PollResult | ReleaseResult
ToLauncher = Call | Coordinating | Complaint | Outcome
FromLauncher = Result | Signalled | Complaint


class Caller:
    """Makes one call at a time on a thread, since Slurm can take long to answer."""

    def __init__(self, scheduler: Scheduler, on_result: Callable[[Result], None]) -> None:
        self._scheduler = scheduler
        self._on_result = on_result
        self._loop = asyncio.get_running_loop()
        self._calls: queue.SimpleQueue[Call | None] = queue.SimpleQueue()
        threading.Thread(target=self._work, daemon=True).start()

    def send(self, call: Call) -> None:
        self._calls.put(call)

    def close(self) -> None:
        self._calls.put(None)

    def _work(self) -> None:
        while call := self._calls.get():
            result = self._make(call)
            if not self._loop.is_closed():
                self._loop.call_soon_threadsafe(self._on_result, result)

    def _make(self, call: Call) -> Result:
        try:
            if isinstance(call, PollCall):
                return PollResult(self._scheduler.poll(call.nodes))
            ask = self._scheduler.unreleasable if call.only_check else self._scheduler.release
            return ReleaseResult(call.nodes, ask(call.nodes))
        except Exception as error:  # A broken watcher must stop nothing.
            trouble = str(error) if isinstance(error, SchedulerError) else repr(error)
            if isinstance(call, PollCall):
                return PollResult(None, trouble)
            return ReleaseResult(call.nodes, dict.fromkeys(call.nodes, trouble))
