"""Faults that show only beside other nodes. Alone, a port that is down may just have no cable."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence

from torchpass_launcher.config.health_policy import Policy
from torchpass_launcher.protocol import messages as p
from torchpass_launcher.protocol.findings import Finding

_Difference = tuple[str, str, str]
"""A signal, its subject and its text."""


class Peers:
    """What is usual among a job's nodes. Ports are compared among nodes that have the same GPU model."""

    def __init__(self, reports: Sequence[p.Health], policy: Policy) -> None:
        self._policy = policy
        self._is_driver_usual = _is_most(sum(bool(each.model) for each in reports), len(reports))
        by_model = defaultdict(list)
        for report in reports:
            by_model[report.model].append(report)
        self._usual_rates = {model: _usual_rates(group) for model, group in by_model.items()}

    def findings(self, report: p.Health) -> tuple[Finding, ...]:
        differences = list(self._ports(report))
        if report.lacks_driver and self._is_driver_usual:
            differences.append(
                ("gpu_driver", "", "the GPU driver does not load, though it does on other nodes")
            )
        found = (Finding(*each, self._policy.rule(each[0]).action) for each in differences)
        return tuple(each for each in found if each.action != "ignore")

    def _ports(self, report: p.Health) -> Iterator[_Difference]:
        own, usual = {port.name: port.rate for port in report.ports}, self._usual_rates[report.model]
        # A node that has as many ports up is only cabled differently.
        has_fewer = sum(rate is not None for rate in own.values()) < len(usual)
        for name, usual_rate in usual.items():
            if (rate := own.get(name)) and rate < usual_rate:
                yield (
                    "ib_slow",
                    name,
                    f"port {name} runs at {rate:g} Gb/s, and at {usual_rate:g} on other nodes",
                )
            # Only the GPU model suggests that two nodes were built with the same adapters.
            elif rate is None and has_fewer and (name in own or report.model):
                state = "down" if name in own else "missing"
                yield "ib_down", name, f"port {name} is {state}, though it is up on other nodes"


def _usual_rates(group: Sequence[p.Health]) -> dict[str, float]:
    """Of the ports that are up on most nodes."""
    rates = defaultdict(list)
    for port in (port for report in group for port in report.ports):
        if port.rate is not None:
            rates[port.name].append(port.rate)
    return {
        name: statistics.median_high(each) for name, each in rates.items() if _is_most(len(each), len(group))
    }


def _is_most(count: int, nodes: int) -> bool:
    """Of the nodes beside the one that differs."""
    return 2 * count > nodes - 1
