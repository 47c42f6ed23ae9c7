"""Finds nodes whose ranks compute for much longer than their peers'."""

import statistics

from torchpass_launcher.config.health_policy import Policy
from torchpass_launcher.coordinator import health
from torchpass_launcher.coordinator.job import Job
from torchpass_launcher.protocol.findings import Finding

_LEAST_LAG = 0.01
"""Seconds a step. Less than that is the operating system's jitter."""


def review(job: Job) -> None:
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
            health.take_straggler(job, node, node.lag)
