"""Hands nodes back to Slurm while the job runs: idle ones that Slurm wants emptied, and lost ones."""

from collections.abc import Sequence
from typing import Literal

from torchpass_launcher.coordinator import events as e
from torchpass_launcher.coordinator import flags
from torchpass_launcher.coordinator.job import Job, Phase
from torchpass_launcher.coordinator.node import Node
from torchpass_launcher.protocol import messages as p

_EXIT_REPORT = 1.0
"""For Slurm to tell srun of a task's exit. Nothing shows when it has."""
_MAX_BACKOFF = 360
_SRUN_OUT_OF_SIGHT = (
    "its launcher would have to exit, and no node can see whether srun would then end the job. "
    "Start torchpass-run without srun before it"
)


def take_facts(job: Job, queried: e.JobQueried) -> None:
    job.releases.is_queried = True
    job.releases.has_no_kill |= queried.lacks_no_kill is False
    # With no spare to be had, a lost node means a requeue with the flag or without.
    has_spare = len(job.spec.nodes or ()) > job.spec.slots or job.spec.has_queue
    if queried.lacks_no_kill and queried.facts and has_spare and not job.is_successor:
        job.warn_once(
            "no_kill_missing",
            f"the batch script has no `#SBATCH --no-kill`, so Slurm requeues or ends the job if its batch "
            f"host {queried.facts.batch_host} dies, or if a node reboots or is set DOWN before the job has "
            "handed it back. Other losses are covered. Add that line, unless sbatch was given the flag",
        )


def release_idle(job: Job) -> None:
    """Hands flagged idle nodes back, all together, since some versions let a job shrink only once.

    A release kills the node's agent. The user's own srun would report that as the job's failure, so there the
    agent exits first, and only once it is known that the node can be released at all.
    """
    if exiting := [node for node in job.nodes.values() if node.release == "exiting"]:
        if all(node.is_gone and job.now > node.heard_at + _EXIT_REPORT for node in exiting):
            _ask(job, exiting, "asked")
        return
    due = [node for node in flags.unwanted(job) if not (node.release or node.hello.spare_job)]
    if not due or not job.settings.slurm.release_drained:
        return
    if any(node.has_workers or node.name == job.host for node in due):
        return
    if hazard := _exit_hazard(job):
        for node in due:
            _keep_allocated(job, node, hazard)
    else:
        _ask(job, due, "checking" if job.first.is_users_task else "asked")


def release_lost(job: Job) -> None:
    """Without --no-kill, Slurm ends a job when it finds one of its nodes dead, so it must find none.

    This runs beside any procedure, since a recovery can take longer than Slurm does to notice.
    """
    state = job.releases
    if not (state.is_queried and job.phase.knows_holders) or job.open_claims:
        return
    if state.asked or job.now < state.retry_at:
        return
    if due := tuple(name for name in _fenced_out(job) if name not in state.done and _must_go(job, name)):
        state.asked = due
        job.actions.append(e.Release(due, are_lost=True))


def take_result(job: Job, result: e.Released) -> None:
    if result.nodes == job.releases.asked:
        _take_lost(job, result)
        return
    for node in (job.nodes[name] for name in result.nodes):
        if node.name in result.kept:
            _keep_allocated(job, node, result.kept[node.name])
        elif node.release == "checking":
            node.release = "exiting"
            job.send([node], p.End(0))
        else:
            node.is_gone, node.release = True, ""
            job.releases.done.add(node.name)
            aside = "" if node.hello.is_users_task else " (srun will report its task as killed)"
            job.log("node_released", f"{node.name} is handed back to Slurm{aside}", node=node.name)


def sees_srun(job: Job) -> bool:
    """Whether the user's one srun runs beside an agent, which can then end it."""
    own = (node.hello for node in job.present() if node.name in job.places)
    return any(hello.is_users_task and hello.exit_hazard is not None for hello in own)


def leaves_srun_waiting(job: Job) -> bool:
    """Whether a dead node may have been handed back under the user's srun, which is then never told."""
    if job.releases.has_no_kill or not (job.releases.is_queried and job.nodes and job.first.is_users_task):
        return False
    lost = [name for name in _fenced_out(job) if name in job.lost or name not in job.nodes]
    if sees_srun(job):
        return bool(lost)
    return len(lost) > 1 and (job.is_successor or not job.releases.done.isdisjoint(lost))


def _fenced_out(job: Job) -> list[str]:
    """The job's own nodes that can never come back. One that has not joined yet still may."""
    names = []
    for name in job.spec.nodes or ():
        if name not in job.leadership.members:
            node = job.nodes.get(name)
            if (node.is_gone and not node.is_being_released) if node else job.is_successor:
                names.append(name)
    return names


def _must_go(job: Job, name: str) -> bool:
    """With --no-kill, Slurm takes a dead node out by itself, but not a live one whose agent has gone."""
    state = job.releases
    if job.first.is_users_task:
        return not state.has_no_kill and sees_srun(job)
    if not state.has_no_kill:
        return True
    # Any other that a successor finds flagged and absent has most likely been handed back already.
    flag = state.flags.get(name) if name in job.lost else None
    trains_on = job.phase is Phase.RUNNING and not job.is_troubled
    return bool(flag and flag.kind != "down" and trains_on and job.settings.slurm.release_drained)


def _take_lost(job: Job, result: e.Released) -> None:
    state = job.releases
    state.asked = ()
    state.refusals = state.refusals + 1 if result.kept else 0
    if result.kept:
        backoff = min(2 ** (state.refusals - 1), _MAX_BACKOFF)
        state.retry_at = job.now + job.settings.slurm.poll_interval * backoff
    for name in result.nodes:
        if name not in result.kept:
            state.done.add(name)
            if name not in result.not_held:
                job.log("node_released", f"{name}, which is lost, is handed back to Slurm", node=name)
        elif job.is_news(f"{name} is lost and kept"):
            risk = "" if state.has_no_kill else ". Without --no-kill, Slurm ends the job if that node is dead"
            reason = f"{name} is lost, but stays allocated: {result.kept[name]}{risk}"
            job.warn("release_refused", reason, node=name)


def _exit_hazard(job: Job) -> str:
    hazards = [node.hello.exit_hazard for node in job.nodes.values() if node.hello.exit_hazard is not None]
    return max(hazards, default=_SRUN_OUT_OF_SIGHT)


def _ask(job: Job, nodes: Sequence[Node], stage: Literal["checking", "asked"]) -> None:
    for node in nodes:
        node.release = stage
    job.actions.append(e.Release(tuple(node.name for node in nodes), only_check=stage == "checking"))


def _keep_allocated(job: Job, node: Node, reason: str) -> None:
    node.release = "refused"
    job.warn("release_refused", f"{node.name} is vacated, but stays allocated: {reason}", node=node.name)
