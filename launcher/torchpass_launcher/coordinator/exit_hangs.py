"""Has ranks that hang at their exit ended, once no other rank is at work."""

from msgspec.structs import replace

from torchpass_launcher import wording
from torchpass_launcher.coordinator.job import Job, Phase
from torchpass_launcher.coordinator.node import Node
from torchpass_launcher.protocol import messages as p


def review(job: Job) -> None:
    """Not earlier, because a kill halts the job, and rank 0 may still be saving the model."""
    timeout = job.settings.recovery.exit_timeout
    if not (timeout and job.phase is Phase.RUNNING and job.unfinished) or job.is_troubled:
        return
    if any(_at_work(job.nodes[name]) for name in job.unfinished):
        if job.first_finish and job.now > job.first_finish[1] + 2 * timeout and job.is_news("late ranks"):
            _name_late_ranks(job, *job.first_finish)
    elif job.first_finish or job.has_trained:
        nodes = [job.nodes[name] for name in sorted(job.unfinished)]
        # An interrupted rank goes on with its exit handlers, so all kills wait for that too.
        waiting = [node for node in nodes if "waiting" in node.agent_status.exit_hangs.values()]
        job.send(waiting or nodes, p.EndExitHangs(kills=not waiting))
        for node in waiting or nodes:
            node.agent_status = replace(node.agent_status, exit_hangs={})


def _at_work(node: Node) -> set[int]:
    status = node.agent_status
    ranks = set(node.slot.ranks if node.slot else ())
    return ranks - status.exit_hangs.keys() - {each.rank for each in status.exits}


def _name_late_ranks(job: Job, first: int, since: float) -> None:
    late = (f"rank {rank} on {node.name}" for node in job.training() for rank in sorted(_at_work(node)))
    reason = (
        f"the job still waits for {wording.names(late)}, {job.now - since:.0f} s after rank {first} "
        "finished. A rank that may be at work is never ended; "
        f"`torchpass stacks {job.spec.job_id}` shows what it does"
    )
    job.log("notice", reason)
