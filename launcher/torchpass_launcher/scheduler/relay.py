"""Scheduler calls as messages, so that they can run beside the coordinator or in the batch script's launcher.

An agent in a container sees no Slurm commands; the launcher that started it does.
"""

import asyncio
import queue
import threading
from collections.abc import Callable

from torchpass_hpc.wire.packets import Message
from torchpass_launcher.rendezvous.protocol import Outcome, Signalled
from torchpass_launcher.scheduler.interface import JobFacts, NodeFlag, Scheduler, SchedulerError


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


class InquiryCall(Message, frozen=True):
    about_no_kill: bool


class InquiryResult(Message, frozen=True):
    facts: JobFacts | None
    lacks_no_kill: bool = False


class RequeueCall(Message, frozen=True):
    pass


class RequeueResult(Message, frozen=True):
    refusal: str = ""


class Coordinating(Message, frozen=True):
    """Opens the coordinator's connection to the launcher."""


class Complaint(Message, frozen=True):
    """From an agent that cannot even find the coordinator. The launcher passes it on."""

    reason: str


Call = PollCall | ReleaseCall | InquiryCall | RequeueCall
Result = PollResult | ReleaseResult | InquiryResult | RequeueResult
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
            return self._ask(call)
        except Exception as error:  # A broken watcher must stop nothing.
            return _failed(call, str(error) if isinstance(error, SchedulerError) else repr(error))

    def _ask(self, call: Call) -> Result:
        scheduler = self._scheduler
        match call:
            case PollCall(nodes):
                return PollResult(scheduler.poll(nodes))
            case ReleaseCall(nodes, only_check):
                return ReleaseResult(
                    nodes, (scheduler.unreleasable if only_check else scheduler.release)(nodes)
                )
            case InquiryCall(about_no_kill):
                return InquiryResult(scheduler.facts(), about_no_kill and scheduler.lacks_no_kill())
            case RequeueCall():
                scheduler.requeue()
                return RequeueResult()


def _failed(call: Call, trouble: str) -> Result:
    match call:
        case PollCall():
            return PollResult(None, trouble)
        case ReleaseCall(nodes):
            return ReleaseResult(nodes, dict.fromkeys(nodes, trouble))
        case InquiryCall():
            return InquiryResult(None)
        case RequeueCall():
            return RequeueResult(trouble)
