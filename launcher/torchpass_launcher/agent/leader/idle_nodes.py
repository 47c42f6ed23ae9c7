"""Which nodes the job holds without training on them, for its Comment."""

from collections.abc import Mapping, Sequence

from torchpass_launcher.coordinator.job import Job
from torchpass_launcher.coordinator.node import Node
from torchpass_launcher.protocol.scheduler import NodeFlag
from torchpass_launcher.scheduler.relay import CommentCall


def idle_nodes(job: Job, allocated: Sequence[str], flags: Mapping[str, NodeFlag]) -> CommentCall | None:
    """None while it is not known who trains. `flags` are the last poll's, which `job` may not have yet."""
    if not job.phase.knows_holders or job.vacant():
        return None
    spares: list[str] = []
    vacated: list[str] = []
    for name in allocated:
        node, flag = job.nodes.get(name), flags.get(name)
        if flag and flag.kind == "down":
            continue  # Slurm takes it out of the job.
        if node is None or node.is_gone:
            vacated.append(name)
        elif node.slot or node.has_workers or (flag and _is_going_back(job, node)):
            continue
        else:
            (spares if node.is_free and not flag else vacated).append(name)
    return CommentCall(tuple(spares), tuple(vacated))


def _is_going_back(job: Job, node: Node) -> bool:
    """It is not listed even briefly: after a release, some Slurm versions refuse to change the Comment."""
    return node.has_left and job.settings.slurm.release_drained and node.release != "refused"
