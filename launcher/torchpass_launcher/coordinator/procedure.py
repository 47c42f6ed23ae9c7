"""Procedures are generators: each `yield` hands control back until the next event. These are their waits."""

from collections.abc import Collection, Generator
from dataclasses import dataclass
from typing import TypeVar

from torchpass_hpc.wire import messages as m
from torchpass_launcher import wording
from torchpass_launcher.coordinator import budget, describe
from torchpass_launcher.coordinator import events as e
from torchpass_launcher.coordinator.job import Job
from torchpass_launcher.coordinator.node import Node

Result = TypeVar("Result")
Expected = TypeVar("Expected", bound=m.Reply)
Procedure = Generator[None, e.Event, Result]
_PROMISE_TIMEOUT = 30.0


class AttemptFailed(Exception):
    """This attempt cannot go on. The text says why."""

    def __init__(
        self, reason: str, restart_would_help: bool = False, passed_over: m.SnapshotId | None = None
    ) -> None:
        super().__init__(reason)
        self.passed_over = passed_over
        self.restart_would_help = restart_would_help


class Interrupted(AttemptFailed):
    """Something more urgent has come up, through no fault of the attempt."""


def wait_for(job: Job, kind: type[Result], timeout: float) -> Procedure[Result | None]:
    deadline = job.now + timeout
    while job.now <= deadline:
        if isinstance(event := (yield), kind):
            return event
    return None


def wait_for_claims(job: Job) -> Procedure[None]:
    """Until lost nodes are fenced out. If one of them has won the term instead, this never returns."""
    while job.open_claims:
        yield


class Attempt:
    """One numbered exchange with the agents. It ends at the first refusal, or when a node it needs goes."""

    def __init__(
        self,
        job: Job,
        newcomers: Collection[Node] = (),
        yields: bool = False,
        is_last: bool = False,
        number: int | None = None,
    ) -> None:
        """With a `number` it goes on with an exchange that has begun."""
        self.job = job
        self.number = job.begin_attempt() if number is None else number
        self.newcomers = newcomers
        self.yields = yields
        """Whether it also gives way to signals, to a newcomer's drain, and to the end of training."""
        self._is_last = is_last  # The job is ending, so no trouble is more urgent.

    def next_reply(self) -> Procedure[tuple[str, m.Reply] | None]:
        """None for any other event, so that the caller can look at the time."""
        return self._reply_in((yield))

    def _reply_in(self, event: e.Event) -> tuple[str, m.Reply] | None:
        self.check(event)
        if not (isinstance(event, e.Heard) and isinstance(event.message, m.Reply)):
            return None
        if event.message.attempt != self.number:
            return None
        if isinstance(event.message, m.Refused):
            raise AttemptFailed(
                event.message.reason, event.message.restart_would_help, event.message.passed_over
            )
        return event.node, event.message

    def gather(
        self, nodes: Collection[Node], kind: type[Expected], timeout: float, task: str
    ) -> Procedure[dict[str, Expected]]:
        deadline, losses = self.job.now + timeout, -1
        pending = {node.name: node for node in nodes}
        replies: dict[str, Expected] = {}
        while pending:
            if losses != len(self.job.lost):
                losses = len(self.job.lost)
                for gone in (name for name, node in pending.items() if node.is_gone):
                    raise Interrupted(f"{gone} has gone")
            heard = self._reply_in((yield))
            if heard and heard[0] in pending and isinstance(heard[1], kind):
                replies[heard[0]] = heard[1]
                del pending[heard[0]]
            elif self.job.now > deadline:
                raise AttemptFailed(f"{wording.names(pending)} did not {task} within {timeout:g} s")
        return replies

    def check(self, event: e.Event) -> None:
        job = self.job
        if job.is_troubled and not self._is_last:
            raise Interrupted("the job is stopping" if job.stop_signal else "something has failed")
        if self.yields and job.signals:
            raise Interrupted("a signal is to be delivered first")
        if self.yields and job.first_finish:
            raise Interrupted("the script is ending")
        if isinstance(event, e.Heard):
            return
        for node in self.newcomers:
            if node.is_gone:
                raise Interrupted(f"{node.name} has gone")
            if self.yields and (node.flag or node.terminated or node.worst_finding):
                raise Interrupted(describe.why_leaving(node))
        if self.yields and job.protection().level in ("over", "refused"):
            raise Interrupted(job.protection().reason or "the step loop has ended")


class PhaseTimer:
    """Times the parts of a move or a recovery, each from the end of the one before."""

    def __init__(self, job: Job) -> None:
        self.seconds: dict[str, float] = {}
        self._job = job
        self._began = self._mark = job.now

    @property
    def total(self) -> float:
        return self._job.now - self._began

    def end(self, phase: str, at: float | None = None) -> None:
        at = self._job.now if at is None else at
        self.seconds[phase] = round(self.seconds.get(phase, 0.0) + at - self._mark, 4)
        self._mark = at


@dataclass(frozen=True)
class Pause:
    mark: m.SnapshotId
    since: float
    """When the first node stopped."""


def stop_at_boundary(attempt: Attempt, saving: Collection[Node], timeout: float) -> Procedure[Pause]:
    """Stops all ranks at one boundary. The nodes in `saving` leave a snapshot with their agent.

    `timeout` runs from the first node's stop. Until then nobody waits, however long a step takes.
    """
    job = attempt.job
    training = job.training()
    savers = {node.name for node in saving}

    def aim(boundary: m.Boundary) -> None:
        for node in training:
            job.send([node], m.StopAt(attempt.number, boundary, node.name in savers))

    job.send(training, m.ProposeStop(attempt.number, budget.interrupt(job)))
    promises = yield from attempt.gather(training, m.EarliestStop, min(timeout, _PROMISE_TIMEOUT), "answer")
    target = max(promise.boundary for promise in promises.values())
    aim(target)
    marks: dict[str, m.SnapshotId] = {}
    since = job.now
    while len(marks) < len(training):
        match (yield from attempt.next_reply()):
            case _, m.StopMissed(boundary=boundary) if boundary > target:
                target, marks = boundary, {}
                aim(target)
            case name, m.Stopped(mark=mark) if mark.boundary == target:
                since = since if marks else job.now
                marks[name] = mark
            case None if marks and job.now > since + timeout:
                late = wording.names(node.name for node in training if node.name not in marks)
                raise AttemptFailed(f"{late} did not come to the boundary within {timeout:g} s of the others")
    return Pause(marks[training[0].name], since)
