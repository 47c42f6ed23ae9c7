"""What the job's record says of the nodes' health: each thing once."""

from torchpass_launcher.coordinator import describe
from torchpass_launcher.coordinator.job import Job, Phase
from torchpass_launcher.coordinator.node import Node
from torchpass_launcher.protocol.findings import Finding

_NODES_PRINTED = 5


def tell_of_launch(job: Job) -> None:
    for node in job.present():
        tell_news(job, node)
        for finding in node.verdicts.values():
            tell_verdict(job, node, finding)


def tell_news(job: Job, node: Node) -> None:
    for gap in node.health.gaps:  # One that a node brings to a new coordinator, the old one has told.
        if job.is_news(gap) and job.phase is not Phase.REJOINING:
            (job.log if node.health.has_gpus else job.note)("health_unwatched", gap, node=node.name)
    for finding in node.health.findings:
        if not finding.acts:
            tell_once(job, node, finding)


def tell_once(job: Job, node: Node, finding: Finding) -> None:
    if (key := f"{node.name} {finding.key}") not in job.health.told:
        job.health.told[key] = None
        _tell(job, node, finding)


def tell_verdict(job: Job, node: Node, finding: Finding) -> None:
    job.health.told[f"{node.name} {finding.key}"] = None
    if job.settings.health.log_only:
        would = "be treated as failed" if finding.action == "fail" else "hold no ranks"
        _tell(job, node, finding, f". Without health.log_only it would {would}")
    elif not node.slot and not node.has_left and finding is node.worst_finding:
        reason = f"{describe.sickness(node.name, finding)}, so it gets no ranks"
        job.warn("node_set_aside", reason, node=node.name, signal=finding.signal)
    else:
        _tell(job, node, finding)


def _tell(job: Job, node: Node, finding: Finding, consequence: str = "") -> None:
    job.health.times_told[finding.topic] += 1
    (job.warn if job.health.times_told[finding.topic] <= _NODES_PRINTED else job.note)(
        "health_signal",
        f"{node.name}: {finding.text}{consequence}",
        node=node.name,
        signal=finding.signal,
        action=finding.action,
    )
