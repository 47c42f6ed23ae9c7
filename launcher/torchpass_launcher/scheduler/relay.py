"""Scheduler calls as messages, so that they can run beside the coordinator or in the batch script's launcher.

An agent in a container sees no Slurm commands; the launcher that started it does.
"""

import asyncio
import queue
import threading
from collections.abc import Callable

from torchpass_hpc.wire.packets import Message
from torchpass_launcher.coordinator import events as e
from torchpass_launcher.protocol.messages import Outcome, Signalled
from torchpass_launcher.protocol.scheduler import Scheduler, SchedulerError
from torchpass_launcher.scheduler.spare_jobs import SpareJobs


class CommentCall(Message, frozen=True):
    spares: tuple[str, ...]
    vacated: tuple[str, ...]
    queued: tuple[str, ...] = ()
    """Those of the spares that spare jobs hold."""


class CommentResult(Message, frozen=True):
    refusal: str = ""


class Line(Message, frozen=True):
    """For the job's output, from a coordinator whose own goes to a spare job's."""

    text: str


class Coordinating(Message, frozen=True):
    """Opens the coordinator's connection to the launcher."""


class GaveUp(Message, frozen=True):
    """From an agent that has lost the coordinator, and has found that no other can be chosen."""

    reason: str
    is_disk_hanging: bool


Call = e.Poll | CommentCall | e.Release | e.QueryJob | e.Requeue | e.ArrangeSpares
Result = e.Polled | CommentResult | e.Released | e.JobQueried | e.Requeued | e.SparesArranged
ToLauncher = Call | Coordinating | e.Rejected | GaveUp | Line | Outcome
FromLauncher = Result | Signalled | e.Rejected


class Caller:
    """Makes one call at a time on a thread, since Slurm can take long to answer.

    Comments have a thread of their own: nothing that matters should wait for one.
    """

    def __init__(
        self, scheduler: Scheduler, spare_jobs: SpareJobs, on_result: Callable[[Result], None]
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
            try:
                result = self._ask(call)
            except Exception as error:  # A broken watcher must stop nothing.
                result = _failed(call, str(error) if isinstance(error, SchedulerError) else repr(error))
            if not self._loop.is_closed():
                self._loop.call_soon_threadsafe(self._on_result, result)

    def _ask(self, call: Call) -> Result:
        scheduler = self._scheduler
        match call:
            case e.Poll(nodes):
                return e.Polled(scheduler.poll(nodes), remarks=tuple(scheduler.take_remarks()))
            case CommentCall(spares, vacated, queued):
                scheduler.show_idle_nodes(spares, vacated, queued)
                return CommentResult()
            case e.Release(nodes, are_lost=True):
                held = scheduler.held(nodes)
                return e.Released(nodes, scheduler.release(held), tuple(sorted({*nodes} - {*held})))
            case e.Release(nodes, only_check):
                return e.Released(nodes, (scheduler.unreleasable if only_check else scheduler.release)(nodes))
            case e.QueryJob(about_no_kill):
                return e.JobQueried(scheduler.facts(), scheduler.lacks_no_kill() if about_no_kill else None)
            case e.Requeue(lost=lost):
                if obstacle := scheduler.obstacle_to_requeue(lost):
                    return e.Requeued(obstacle, is_too_early=True)
                scheduler.requeue()
                return e.Requeued()
            case e.ArrangeSpares(demand):
                return e.SparesArranged(self._spare_jobs.arrange(demand))


def _failed(call: Call, trouble: str) -> Result:
    match call:
        case e.Poll():
            return e.Polled(None, trouble)
        case CommentCall():
            return CommentResult(trouble)
        case e.Release(nodes):
            return e.Released(nodes, dict.fromkeys(nodes, trouble))
        case e.QueryJob():
            return e.JobQueried(None)
        case e.Requeue():
            return e.Requeued(trouble)
        case e.ArrangeSpares():
            return e.SparesArranged(None, trouble)
