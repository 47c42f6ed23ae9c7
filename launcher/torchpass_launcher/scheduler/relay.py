"""Scheduler calls as messages, so that they can run beside the coordinator or in the batch script's launcher.

An agent in a container sees no Slurm commands; the launcher that started it does.
"""

import asyncio
import queue
import threading
from collections.abc import Callable

from torchpass_hpc.wire.packets import Message
from torchpass_launcher.protocol import scheduler as s
from torchpass_launcher.protocol.messages import Outcome, Signalled
from torchpass_launcher.scheduler.spare_jobs import SpareJobs


class PollCall(Message, frozen=True):
    nodes: tuple[str, ...]


class CommentCall(Message, frozen=True):
    spares: tuple[str, ...]
    vacated: tuple[str, ...]


class CommentResult(Message, frozen=True):
    refusal: str = ""


class InquiryCall(Message, frozen=True):
    about_no_kill: bool


class RequeueCall(Message, frozen=True):
    pass


class Line(Message, frozen=True):
    """For the job's output, from a coordinator whose own goes to a spare job's."""

    text: str


class Coordinating(Message, frozen=True):
    """Opens the coordinator's connection to the launcher."""


class GaveUp(Message, frozen=True):
    """From an agent that has lost the coordinator, and has found that no other can be chosen."""

    reason: str
    is_disk_hanging: bool


Call = PollCall | CommentCall | s.Release | InquiryCall | RequeueCall | s.ArrangeSpares
Result = s.Polled | CommentResult | s.Released | s.JobQueried | s.Requeued | s.SparesArranged
ToLauncher = Call | Coordinating | s.Rejected | GaveUp | Line | Outcome
FromLauncher = Result | Signalled | s.Rejected


class Caller:
    """Makes one call at a time on a thread, since Slurm can take long to answer.

    Comments have a thread of their own: nothing that matters should wait for one.
    """

    def __init__(
        self, scheduler: s.Scheduler, spare_jobs: SpareJobs, on_result: Callable[[Result], None]
    ) -> None:
        self._scheduler = scheduler
        self._spare_jobs = spare_jobs
        self._on_result = on_result
        self._loop = asyncio.get_running_loop()
        self._calls: queue.SimpleQueue[Call | None] = queue.SimpleQueue()
        self._comments: queue.SimpleQueue[Call | None] = queue.SimpleQueue()
        for calls in (self._calls, self._comments):
            threading.Thread(target=self._work, args=[calls], daemon=True).start()

    def send(self, call: Call) -> None:
        (self._comments if isinstance(call, CommentCall) else self._calls).put(call)

    def close(self) -> None:
        self._calls.put(None)
        self._comments.put(None)

    def _work(self, calls: queue.SimpleQueue[Call | None]) -> None:
        while call := calls.get():
            result = self._make(call)
            if not self._loop.is_closed():
                self._loop.call_soon_threadsafe(self._on_result, result)

    def _make(self, call: Call) -> Result:
        try:
            return self._ask(call)
        except Exception as error:  # A broken watcher must stop nothing.
            return _failed(call, str(error) if isinstance(error, s.SchedulerError) else repr(error))

    def _ask(self, call: Call) -> Result:
        scheduler = self._scheduler
        match call:
            case PollCall(nodes):
                return s.Polled(scheduler.poll(nodes), remarks=tuple(scheduler.take_remarks()))
            case CommentCall(spares, vacated):
                scheduler.show_idle_nodes(spares, vacated)
                return CommentResult()
            case s.Release(nodes, only_check):
                return s.Released(nodes, (scheduler.unreleasable if only_check else scheduler.release)(nodes))
            case InquiryCall(about_no_kill):
                return s.JobQueried(scheduler.facts(), about_no_kill and scheduler.lacks_no_kill())
            case RequeueCall():
                scheduler.requeue()
                return s.Requeued()
            case s.ArrangeSpares(demand):
                return s.SparesArranged(self._spare_jobs.arrange(demand))


def _failed(call: Call, trouble: str) -> Result:
    match call:
        case PollCall():
            return s.Polled(None, trouble)
        case CommentCall():
            return CommentResult(trouble)
        case s.Release(nodes):
            return s.Released(nodes, dict.fromkeys(nodes, trouble))
        case InquiryCall():
            return s.JobQueried(None)
        case RequeueCall():
            return s.Requeued(trouble)
        case s.ArrangeSpares():
            return s.SparesArranged(None, trouble)
