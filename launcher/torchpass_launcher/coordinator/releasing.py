"""Hands vacated nodes back to Slurm, so that their maintenance can start while the job runs.

A release kills the node's agent. The user's own srun would report that as the job's failure, so there the
agent exits first, and only once it is known that the node can be released at all.
"""

from collections.abc import Sequence
from typing import Literal

from torchpass_launcher.coordinator import events as e
from torchpass_launcher.coordinator.job import Job
from torchpass_launcher.coordinator.node import Node
from torchpass_launcher.protocol import messages as p

_EXIT_REPORT = 1.0
"""For Slurm to tell srun of a task's exit. Nothing shows when it has."""
_SRUN_OUT_OF_SIGHT = (
    "its launcher would have to exit, and no node can see whether srun would then end the job. "
    "Start torchpass-run without srun before it"
)


def advance(job: Job) -> None:
    """Nodes go together, since some Slurm versions let a job shrink only once."""
    if exiting := [node for node in job.nodes.values() if node.release == "exiting"]:
        if all(node.is_gone and job.now > node.heard_at + _EXIT_REPORT for node in exiting):
            _ask(job, exiting, "asked")
        return
    due = [node for node in job.present() if node.has_left and node.flag and not (node.slot or node.release)]
    due = [node for node in due if not node.hello.spare_job]
    if not due or not job.settings.slurm.release_drained:
        return
    if any(node.has_workers or node.name == job.host for node in due):
        return
    hazards = [node.hello.exit_hazard for node in job.nodes.values() if node.hello.exit_hazard is not None]
    if hazard := max(hazards, default=_SRUN_OUT_OF_SIGHT):
        for node in due:
            _keep(job, node, hazard)
    else:
        _ask(job, due, "checking" if job.first.is_users_task else "asked")


def take_result(job: Job, result: e.Released) -> None:
    for node in (job.nodes[name] for name in result.nodes):
        if node.name in result.kept:
            _keep(job, node, result.kept[node.name])
        elif node.release == "checking":
            node.release = "exiting"
            job.send([node], p.End(0))
        else:
            node.is_gone, node.release = True, ""
            aside = "" if node.hello.is_users_task else " (srun will report its task as killed)"
            job.log("node_released", f"{node.name} is handed back to Slurm{aside}", node=node.name)


def _ask(job: Job, nodes: Sequence[Node], stage: Literal["checking", "asked"]) -> None:
    for node in nodes:
        node.release = stage
    job.actions.append(e.Release(tuple(node.name for node in nodes), only_check=stage == "checking"))


def _keep(job: Job, node: Node, reason: str) -> None:
    node.release = "refused"
    job.warn("release_refused", f"{node.name} is vacated, but stays allocated: {reason}", node=node.name)
