"""An announced move within a node, from a sick GPU to a spare one.

A rank's new process cannot be prepared beside its old one, so the job waits for a set-up in any case.
It is a warm restart, then, which also lets NCCL find the node's links anew.
"""

from torchpass_hpc.wire import messages as m
from torchpass_launcher import wording
from torchpass_launcher.coordinator import workers
from torchpass_launcher.coordinator.boundary import Pause, stop_at_boundary
from torchpass_launcher.coordinator.job import Job, Phase
from torchpass_launcher.coordinator.node import Node
from torchpass_launcher.coordinator.phase_timer import Phases
from torchpass_launcher.coordinator.procedure import Attempt, AttemptFailed, Interrupted, Procedure
from torchpass_launcher.protocol.findings import Finding


def due(job: Job) -> dict[Node, Finding]:
    """The nodes whose workers still run on a GPU that has been replaced."""
    if job.settings.health.log_only:
        return {}
    return {
        node: finding
        for node in job.training()
        for finding in node.verdicts.values()
        if finding.is_replaced and job.now >= node.retry_at
    }


def run(job: Job, swaps: dict[Node, Finding]) -> Procedure[None]:
    attempt, training, phases = Attempt(job, yields=True), job.training(), Phases(job)
    details = {node: _details(node) for node in swaps}
    for node, finding in swaps.items():
        cause = f"{node.name}: {finding.text}"
        reason = f"{cause}: its ranks restart from memory, with a spare GPU"
        job.log("move_started", reason, cause=cause, **details[node])
    try:
        pause = yield from stop_at_boundary(attempt, training, job.settings.move.pause_timeout)
    except AttemptFailed as error:
        job.send(training, m.Cancel(attempt.number))
        for node in swaps:
            if not isinstance(error, Interrupted):
                node.retry_at = job.now + job.settings.move.retry_interval
            job.warn(
                "move_cancelled",
                f"the change of GPUs on {node.name} is cancelled: {error}",
                **details[node],
            )
        return
    phases.end("agree", at=pause.since)
    phases.end("save")
    if not (yield from _restart(attempt, pause, phases)):
        return
    for node in swaps:
        paused = job.now - pause.since
        job.log(
            "move_finished",
            f"{node.name} goes on with a spare GPU at step {pause.mark.step}, by a warm restart; "
            f"paused {paused:.2f} s; no step redone; {wording.count(len(job.spares()), 'spare')} left",
            **details[node],
            rung="warm_restart",
            generation=job.generation,
            step=pause.mark.step,
            steps_redone=0,
            pause_seconds=round(paused, 4),
            phases=phases.seconds,
            bytes=0,
            bytes_per_second=0,
            interface="",
        )


def _restart(paused: Attempt, pause: Pause, phases: Phases) -> Procedure[bool]:
    job, training = paused.job, paused.job.training()
    job.enter(Phase.RESTARTING)
    job.snapshots.paused_at = pause.mark
    job.send(training, m.Leave(paused.number))
    workers.order_stop(job, training, signum=0)
    yield from workers.wait_until_stopped(job, training)
    try:
        attempt = yield from workers.start_warm(job, pause.mark)
    except Interrupted:
        return False
    except AttemptFailed as error:
        job.no_warm_restart = f"the warm restart has failed: {error}"
        return False
    phases.end("restore")
    workers.commit(attempt, pause.mark.boundary)
    yield from workers.confirm(attempt)
    phases.end("reconnect")
    return True


def _details(node: Node) -> dict[str, object]:
    assert node.slot
    return {"node": node.name, "to": node.name, "ranks": list(node.slot.ranks), "trigger": "health"}
