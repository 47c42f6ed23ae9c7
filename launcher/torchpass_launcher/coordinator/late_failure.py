"""A failure that comes after training has finished. It ends the job, and nothing runs again."""

from collections.abc import Collection

from torchpass_launcher.coordinator import describe, persist, workers
from torchpass_launcher.coordinator.inventory import Inventory
from torchpass_launcher.coordinator.job import Fault, Job
from torchpass_launcher.coordinator.procedure import Procedure
from torchpass_launcher.protocol import messages as p

_TIME_TO_END = 3.0
"""For the other ranks of an unprotected script, which does not say when its loop is over."""


def is_late(job: Job, root_causes: list[Fault], has_snapshot: bool, noticed_at: float) -> Procedure[bool]:
    """Leaving a step loop proves little by itself, since another may follow."""
    if job.restarts.is_on_trial or not root_causes:
        return False
    if job.has_trained and all(_ending(job, fault) for fault in root_causes):
        return True
    agent_statuses = _agent_statuses(job, root_causes)
    levels = {agent_status.coverage.level for agent_status in agent_statuses}
    if "starting" in levels or any(agent_status.is_in_loop for agent_status in agent_statuses):
        return False
    if levels == {"over"}:
        return bool(job.first_finish) or (
            not has_snapshot and all(each.node in job.nodes for each in root_causes)
        )
    # An exit with status 0 that follows the failure may come from a script that catches every error.
    if job.is_cold_restart_allowed:
        return bool(job.has_trained and job.first_finish and job.first_finish[1] < noticed_at)
    while job.has_trained and levels == {"absent"} and not (job.first_finish or job.is_troubled):
        is_ending = any(node.agent_status.endings for node in job.training())
        if job.now > noticed_at + (job.first.grace if is_ending else _TIME_TO_END):
            break
        yield
    return bool(job.first_finish)


def stop(
    job: Job, inventory: Inventory, root_causes: list[Fault], survivors: Collection[int]
) -> Procedure[p.Outcome]:
    cause = describe.fault(root_causes[0])
    job.note("worker_failed", cause, node=root_causes[0].node)
    # Ranks that use the library have had their time while the job halted. The others may still be saving.
    deadline = job.now + job.first.grace if job.coverage().level == "absent" else 0.0
    while job.now < deadline and not (job.stop_signal or _have_exited(job, survivors)):
        yield
    is_known = job.coverage().level == "over" or _ending(job, root_causes[0]) or not job.first_finish
    proof = "Training had finished" if is_known else "Another rank has exited with status 0"
    cause += f". {proof}, so nothing runs again"
    is_in_loop = any(agent_status.is_in_loop for agent_status in _agent_statuses(job, root_causes))
    has_more_to_do = is_in_loop or any(_ending(job, fault) != "returned" for fault in root_causes)
    if has_more_to_do and inventory.to_store():
        return (yield from persist.store_and_stop(job, inventory, cause))
    yield from workers.stop_all(job)
    yield from persist.save_pinned(job)
    return p.Outcome(1, cause)


def _ending(job: Job, fault: Fault) -> str:
    agent_status = job.nodes[fault.node].agent_status if fault.node in job.nodes else p.AgentStatus()
    if fault.kind == "lost" and agent_status.slot and len(agent_status.endings) < agent_status.slot.nproc:
        return ""
    return agent_status.endings.get(fault.rank, "")


def _agent_statuses(job: Job, root_causes: list[Fault]) -> list[p.AgentStatus]:
    """A lost node's last one counts too, if this coordinator has met it."""
    struck = (job.nodes[fault.node] for fault in root_causes if fault.node in job.nodes)
    return [node.agent_status for node in (*job.training(), *struck)]


def _have_exited(job: Job, ranks: Collection[int]) -> bool:
    return {each.rank for node in job.training() for each in node.agent_status.exits}.issuperset(ranks)
