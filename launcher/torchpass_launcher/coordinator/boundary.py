"""Stops all ranks at one boundary."""

from collections.abc import Collection
from dataclasses import dataclass

from torchpass_hpc.wire import messages as m
from torchpass_launcher import wording
from torchpass_launcher.coordinator.node import Node
from torchpass_launcher.coordinator.procedure import Attempt, AttemptFailed, Procedure

_PROMISE_TIMEOUT = 30.0


@dataclass(frozen=True)
class Pause:
    mark: m.Mark
    since: float
    """When the first node stopped."""


def stop_at_boundary(attempt: Attempt, saving: Collection[Node], timeout: float) -> Procedure[Pause]:
    """The nodes in `saving` leave a snapshot with their agent. `timeout` runs from the first node's stop.

    Until then nobody waits, however long the script takes to come to a boundary.
    """
    job = attempt.job
    training = job.training()
    savers = {node.name for node in saving}

    def aim(boundary: m.Boundary) -> None:
        for node in training:
            job.send([node], m.StopAt(attempt.number, boundary, node.name in savers))

    job.send(training, m.Promise(attempt.number))
    promises = yield from attempt.gather(training, m.Promised, min(timeout, _PROMISE_TIMEOUT), "answer")
    target = max(promise.boundary for promise in promises.values())
    aim(target)
    marks: dict[str, m.Mark] = {}
    since = job.now
    while len(marks) < len(training):
        match (yield from attempt.next_reply()):
            case _, m.Passed(boundary=boundary) if boundary > target:
                target, marks = boundary, {}
                aim(target)
            case name, m.Stopped(mark=mark) if mark.boundary == target:
                since = since if marks else job.now
                marks[name] = mark
            case None if marks and job.now > since + timeout:
                late = wording.names(node.name for node in training if node.name not in marks)
                raise AttemptFailed(f"{late} did not come to the boundary within {timeout:g} s of the others")
    return Pause(marks[training[0].name], since)
