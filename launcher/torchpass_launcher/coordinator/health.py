"""Decides which of the nodes' findings to act on, and records each once. Noise must not cost a spare."""

import statistics
from collections import Counter

from msgspec.structs import replace

from torchpass_hpc.wire import messages as m
from torchpass_launcher.config.health_policy import Policy
from torchpass_launcher.coordinator import describe, replica_votes
from torchpass_launcher.coordinator import events as e
from torchpass_launcher.coordinator.job import Failure, Fault, Job, Phase
from torchpass_launcher.coordinator.node import Node
from torchpass_launcher.coordinator.peers import Peers
from torchpass_launcher.coordinator.procedure import Procedure
from torchpass_launcher.protocol import messages as p
from torchpass_launcher.protocol.findings import Finding, time_for_retry

_EVENT_SPREAD = 1.0
"""How long one cause may take to raise a GPU event on a second node."""
_GPU_CHECK_TIMEOUT = 10.0
_LEAST_LAG = 0.01
"""Seconds a step. Less than that is the operating system's jitter."""
_CAUSED_BY_LOAD = (
    "check",
    "hw_slowdown",
    "replica_mismatch",
    "straggler",
    "temperature",
    "temperature_trend",
)
_MOST_MOVES = 2
_FORGOTTEN_AFTER = 1800.0
_NODES_PRINTED = 5


def take_report(job: Job, node: Node, report: p.Health) -> None:
    if node.peer_findings:
        merged = {each.key: each for each in (*node.peer_findings, *report.findings)}
        report = replace(report, findings=tuple(merged.values()))
    node.health = report
    found = {finding.key: finding for finding in report.findings}
    node.found_at = {key: node.found_at.get(key, job.now) for key in found}
    was_sick = node.worst_finding
    confirmed = (each for each in report.findings if each.is_confirmed or each.key in node.confirmed)
    node.confirmed = {each.key: each for each in confirmed if each.acts}
    _diagnose(job, node)
    node.failed_for &= found.keys()
    if was_sick and not node.worst_finding:
        node.retry_at = 0.0
        job.log("node_cleared", f"{node.name} is healthy again", node=node.name)
    if job.phase is not Phase.FORMING:
        _tell_news(job, node)


def _take_own_finding(job: Job, node: Node, finding: Finding) -> None:
    """Only the coordinator sees such a one, and never on most nodes."""
    if finding.acts and finding.key not in node.confirmed and not _is_caused_by_load(job, node, finding):
        _confirm(job, node, finding)
    elif not finding.acts:
        _tell_once(job, node, finding)


def compare_replicas(job: Job, fingerprints: m.Fingerprints) -> None:
    """With three or more replicas, names the node of one that differs from the others."""
    action = Policy(job.settings.health).rule("replica_mismatch").action
    if action == "ignore" or not replica_votes.do_differ(fingerprints):
        return
    if not (outvoted := replica_votes.outvoted(fingerprints)) and job.is_news("replicas differ"):
        job.note("replicas_differ", "ranks that should have the same weights do not, and no majority agrees")
    for name, ranks in job.ranks_by_node().items():
        if text := next((outvoted[rank] for rank in ranks if rank in outvoted), ""):
            _take_own_finding(job, job.nodes[name], Finding("replica_mismatch", "", text, action))


def review(job: Job, at_launch: bool = False) -> None:
    """At the launch each node has just had its first look, so there is nobody to wait for."""
    if job.phase is Phase.REJOINING or (job.phase is Phase.FORMING and not at_launch):
        return
    nodes = job.present()
    job.last_nodes.update((node.slot.index, node) for node in nodes if node.slot)
    _compare_newcomers(job, nodes)
    if not any(node.health.findings or node.health.taint for node in nodes):
        return
    _find_widespread(job, nodes)
    for node in nodes:
        for finding in node.health.findings:
            if finding.acts and finding.key not in node.confirmed and _is_due(job, node, finding, at_launch):
                _confirm(job, node, finding)
        if job.phase is not Phase.FORMING and not job.settings.health.log_only:
            _enforce(job, node)


def _compare_newcomers(job: Job, nodes: list[Node]) -> None:
    """Each node once. Whatever breaks later, its own watcher sees."""
    if newcomers := [node for node in nodes if node.peer_findings is None]:
        peers = Peers([node.health for node in nodes], Policy(job.settings.health))
        for node in newcomers:
            node.peer_findings = peers.findings(node.health)
            if node.peer_findings:
                take_report(job, node, node.health)


def check_gpus(job: Job) -> Procedure[None]:
    """Before the script is blamed: a failing GPU often shows first as an exception."""
    pending = {node.name: node for node in job.training() if node.health.model}
    number, deadline = job.attempt, job.now + _GPU_CHECK_TIMEOUT
    job.send(pending.values(), p.CheckGpus(number))
    while job.now < deadline and not (job.stop_signal or job.loss):
        if any(fault.kind == "lost" for fault in job.faults):
            return
        if not (any(not node.is_gone for node in pending.values()) or _awaits_confirmation(job)):
            return
        event = yield
        if isinstance(event, e.Heard) and event.message == p.GpusChecked(number):
            pending.pop(event.node, None)


def _awaits_confirmation(job: Job) -> bool:
    return any(
        each.action == "fail" and each.key not in node.confirmed and not _is_excused(job, each)
        for node in job.training()
        for each in node.health.findings
    )


def _spread(job: Job) -> float:
    """Nodes look at different moments."""
    return 2 * job.settings.health.interval


def _find_widespread(job: Job, nodes: list[Node]) -> None:
    for group in ([node for node in nodes if node.slot], nodes):
        # One that was found sick by itself, earlier, says nothing about this.
        peers = [node for node in group if not node.confirmed]
        for topic, count in Counter(topic for node in peers for topic in _topics(node)).items():
            # Heat and a program's faults come only to training nodes, but a check runs on spares as well.
            if count > 1 and 2 * count > len(peers) and (group is nodes or not topic.startswith("check ")):
                is_new = job.now >= job.health.widespread_until.get(topic, 0.0)
                # It ends on each node at another moment, too.
                job.health.widespread_until[topic] = job.now + _spread(job) + _EVENT_SPREAD
                if is_new:
                    job.health.unexplained[topic] = f"{count} of {len(peers)} nodes"
    for node in nodes if job.health.unexplained and job.phase is not Phase.FORMING else ():
        for finding in node.health.findings:
            if finding.acts and _is_excused(job, finding) and finding.topic in job.health.unexplained:
                reason = (
                    f"{node.name}: {finding.text}. "
                    f"The same shows on {job.health.unexplained.pop(finding.topic)}, "
                    "so its cause is in no single node, and nothing is moved"
                )
                job.warn("health_widespread", reason, node=node.name, signal=finding.signal)


def _topics(node: Node) -> set[str]:
    return {*node.health.suspected, *(each.topic for each in node.health.findings if each.acts)}


def _is_excused(job: Job, finding: Finding) -> bool:
    """No program and no room causes an uncorrected error. Nor is a script to blame for a GPU that is gone."""
    if job.failure and finding.signal in ("gpu_lost", "gpu_reset"):
        return False
    return finding.tainted_since is None and job.now < job.health.widespread_until.get(finding.topic, 0.0)


def _is_due(job: Job, node: Node, finding: Finding, at_launch: bool) -> bool:
    # A node from the queue costs nothing to turn away, and would otherwise be given ranks first.
    if at_launch or finding.tainted_since is not None or (node.hello.spare_job and not node.slot):
        return not _is_excused(job, finding)
    hold = _EVENT_SPREAD if finding.action == "fail" and finding.is_of_gpu else _spread(job)
    hold += time_for_retry(finding, job.settings.health)
    is_due = job.now >= node.found_at[finding.key] + hold and not _is_excused(job, finding)
    return is_due and not _is_caused_by_load(job, node, finding)


def _confirm(job: Job, node: Node, finding: Finding) -> None:
    node.confirmed[finding.key] = finding
    _note_move(job, node, finding)
    _diagnose(job, node)
    job.send([node], p.ConfirmFinding(replace(finding, is_confirmed=True)))
    if job.phase is not Phase.FORMING:
        _tell_confirmed(job, node, finding)


def _diagnose(job: Job, node: Node) -> None:
    own = (each for each in node.confirmed.values() if not (each.is_replaced or job.settings.health.log_only))
    node.worst_finding = min(own, key=lambda each: each.urgency, default=None)


def _enforce(job: Job, node: Node) -> None:
    taint = node.health.taint
    is_tainted = taint is not None and taint != node.known_taint
    if taint and is_tainted:
        node.known_taint = taint
        job.distrust(replace(taint, text=f"on {node.name}, {taint.text}"))
    failed = [each for each in node.confirmed.values() if each.action == "fail"]
    slot, cause = node.slot, taint.text if taint and is_tainted else ""
    if slot and (is_tainted or node.name in job.unfinished or job.phase.needs_start or job.failure):
        for finding in sorted(failed, key=lambda each: (each.is_replaced, each.urgency)):
            if finding.is_replaced and finding.key not in node.failed_for:
                node.failed_for.add(finding.key)
                cause = cause or finding.text
            elif not finding.is_replaced and (is_tainted or _must_leave(job, node)):
                node.slot, node.has_left, cause = None, True, finding.text
                reason = f"{node.name} is treated as failed ({cause})"
                job.warn("node_set_aside", reason, node=node.name, signal=finding.signal)
                job.answer(node, 1, reason)
                break
    if cause:
        # All of its ranks, since any of them may have used that GPU.
        ranks = slot.ranks if slot and node.slot else [slot.first_rank if slot else 0]
        job.faults += [Fault(node.name, rank, "lost", cause, is_sick=True) for rank in ranks]
        if job.failure:
            job.failure = Failure(job.failure.node, job.failure.exit, is_secondary=True)


def _must_leave(job: Job, node: Node) -> bool:
    """With no spare that ends the allocation, which is worse than going on for as long as the ranks do."""
    has_failed = any(fault.node == node.name and fault.is_certain for fault in job.faults)
    has_exited = any(each.status for each in node.agent_status.exits)
    return has_failed or has_exited or len(job.spares(node)) > len(job.vacant())


def find_stragglers(job: Job) -> None:
    """Finds nodes whose ranks compute for much longer than their peers'."""
    paces = {node: node.pace for node in job.nodes.values() if node.slot and node.pace is not None}
    if not paces:
        return
    rule, usual = Policy(job.settings.health).rule("straggler"), statistics.median_low(paces.values())
    for node in job.present():
        pace = paces.get(node, 0.0)
        if rule.action == "ignore" or pace - usual < max(usual * (rule.limit or 0) / 100, _LEAST_LAG):
            node.lags_since = node.lag = None
        elif node.lags_since is None:
            node.lags_since = job.now
        elif job.now >= node.lags_since + (rule.sustain or 0.0):
            text = f"its ranks compute for {pace:.3g} s in a step, and their peers for {usual:.3g} s"
            node.lag = Finding("straggler", "", text, rule.action)
            _take_own_finding(job, node, node.lag)


def _note_move(job: Job, node: Node, finding: Finding) -> None:
    """The node's ranks are to move for this."""
    if node.slot and finding.signal in _CAUSED_BY_LOAD:
        job.health.trails[node.slot.index] = p.AlertMoves(
            node.slot.index, finding.topic, (*_nodes_left(job, node, finding), node.name)
        )
        job.health.alert_seen_at[node.slot.index] = job.now


def _is_caused_by_load(job: Job, node: Node, finding: Finding) -> bool:
    """Whether the signal follows ranks from node to node. Its cause is then their load, and not the nodes."""
    left = _nodes_left(job, node, finding)
    if len(left) < _MOST_MOVES or not node.slot:
        return False
    # A check that goes on failing without the ranks was the node's after all.
    if finding.signal == "check" and all(
        name in job.nodes and job.nodes[name].worst_finding for name in left[-1:]
    ):
        return False
    job.health.alert_seen_at[node.slot.index] = job.now
    if job.is_news(f"{finding.topic} follows slot {node.slot.index}"):
        reason = f"{node.name}: {finding.text}. That has followed its ranks from {' and '.join(left[-2:])}"
        job.warn("health_widespread", f"{reason}, so they stay", node=node.name, signal=finding.signal)
    return True


def _nodes_left(job: Job, node: Node, finding: Finding) -> tuple[str, ...]:
    """The nodes that these ranks have lately left for that signal."""
    trail = job.health.trails.get(node.slot.index) if node.slot else None
    if not trail or trail.topic != finding.topic:
        return ()
    if job.now > job.health.alert_seen_at.setdefault(trail.slot, job.now) + _FORGOTTEN_AFTER:
        return ()
    return trail.nodes[:-1] if trail.nodes[-1] == node.name else trail.nodes[-_MOST_MOVES:]


def tell_of_launch(job: Job) -> None:
    for node in job.present():
        _tell_news(job, node)
        for finding in node.confirmed.values():
            _tell_confirmed(job, node, finding)


def _tell_news(job: Job, node: Node) -> None:
    for gap in node.health.gaps:  # One that a node brings to a new coordinator, the old one has told.
        if job.is_news(gap) and job.phase is not Phase.REJOINING:
            (job.log if node.health.has_gpus else job.note)("health_unwatched", gap, node=node.name)
    for finding in node.health.findings:
        if not finding.acts:
            _tell_once(job, node, finding)


def _tell_once(job: Job, node: Node, finding: Finding) -> None:
    if (key := f"{node.name} {finding.key}") not in job.health.told:
        job.health.told[key] = None
        _tell(job, node, finding)


def _tell_confirmed(job: Job, node: Node, finding: Finding) -> None:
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
