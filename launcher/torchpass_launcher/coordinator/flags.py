"""What Slurm's flags on nodes mean for the job: which spares still count, and which nodes it can do without.

A reboot or a reservation is routine: it says nothing against the node. So is a drain that most nodes share.
"""

from collections import Counter

from torchpass_launcher.coordinator import describe, storing
from torchpass_launcher.coordinator import events as e
from torchpass_launcher.coordinator.job import Job, Phase
from torchpass_launcher.coordinator.node import Node
from torchpass_launcher.protocol.scheduler import NodeFlag


def take_poll(job: Job, polled: e.Polled) -> None:
    if job.phase is Phase.REJOINING:
        return
    if polled.flags is None:
        if job.is_news("blind"):
            job.warn("drain_watching_off", f"drain watching is off until Slurm answers: {polled.trouble}")
        return
    job.spare_requests.knows_flags, job.releases.flags = True, polled.flags
    training = (polled.flags.get(node.name) for node in job.last_nodes.values())
    drains = Counter(flag.reason for flag in training if flag and flag.kind == "drain")
    common_reasons = {reason for reason, count in drains.items() if 2 * count > len(job.slots)}
    for node in job.present():
        flag = polled.flags.get(node.name)
        _note_reservation(job, node, flag)
        node.is_flag_routine = bool(flag and _is_routine(flag, common_reasons))
        if flag and flag.is_on_batch_host:
            _defer(job, node, flag)
        else:
            _apply(job, node, flag)


def unwanted(job: Job) -> list[Node]:
    """The idle nodes that are flagged, less those that the job keeps in case a node is lost."""
    idle = [node for node in job.nodes.values() if node.flag and not (node.slot or node.is_gone)]
    if not idle:
        return []
    is_widespread = 2 * sum(bool(node.flag or node.deferred_flag) for node in job.training()) > len(job.slots)
    standbys = [node for node in job.standbys() if _may_be_kept(job, node, is_widespread)]
    kept = standbys[: max(0, job.reserve - len(job.spares()))]
    return [node for node in idle if node not in kept]


def leave_before_reservation(job: Job) -> None:
    """For when no move can be made. A job that stayed would be ended by the maintenance."""
    for node in job.nodes.values():
        is_held = node.slot or node.deferred_flag or node.release == "refused"
        if is_held and not node.is_gone and _is_due(job, node) and not node.is_requeue_tried:
            for each in job.present():
                each.is_requeue_tried |= _is_due(job, each)
            occasion = f"{node.name} is reserved for maintenance, and the job cannot hand it back in time"
            storing.request(job, occasion, requeue=True)


def _is_routine(flag: NodeFlag, common_reasons: set[str]) -> bool:
    if flag.kind == "maintenance":
        return flag.starts_in is not None and flag.starts_in > 0
    return flag.kind == "reboot" or (flag.kind == "drain" and flag.reason in common_reasons)


def _may_be_kept(job: Job, node: Node, is_widespread: bool) -> bool:
    """An admin who asks for one node now gets it. One who flags them all has to wait for the job anyway."""
    if _is_due(job, node):
        return False
    return is_widespread or bool(node.flag and node.flag.can_wait and not node.has_left)


def _is_due(job: Job, node: Node) -> bool:
    return node.leave_by is not None and job.now >= node.leave_by


def _note_reservation(job: Job, node: Node, flag: NodeFlag | None) -> None:
    if not flag or flag.starts_in is None:
        node.leave_by, node.lead, node.is_requeue_tried = None, 0.0, False
        return
    # At short notice, half of the time is left for moves.
    node.lead = max(node.lead, min(job.settings.snapshots.time_limit_lead, flag.starts_in / 2))
    node.leave_by = job.now + flag.starts_in - node.lead


def _defer(job: Job, node: Node, flag: NodeFlag) -> None:
    """Slurm never releases the batch host, so a move would cost a spare and free nothing."""
    is_new = not node.deferred_flag
    node.flag, node.deferred_flag = None, flag
    if is_new:
        reason = (
            f"{describe.flag(node.name, flag)}, but it is the batch host, which Slurm cannot take from a "
            f"running job. `torchpass snapshot {job.spec.job_id} --requeue` frees it with no step lost"
        )
        job.log("batch_host_flagged", reason, node=node.name, flag=flag.kind)


def _apply(job: Job, node: Node, flag: NodeFlag | None) -> None:
    before, was_deferred = node.flag, node.deferred_flag
    node.flag, node.deferred_flag = flag, None
    if flag and not before and not (node.has_left and not node.slot and job.is_successor):
        reason = describe.why_leaving(node)
        if not node.slot:
            use = "would only replace a lost node" if node.is_standby else "is not used as a spare"
            reason += f", so it {use}"
        record = job.note if node.slot else job.log
        record("node_flagged", reason, node=node.name, flag=flag.kind, stands_by=node.is_standby)
    elif (before or was_deferred) and not flag:
        node.retry_at, node.release = 0.0, "" if node.release == "refused" else node.release
        job.log("node_cleared", f"{node.name} is back in service", node=node.name)
