"""From the nodes' answers to findings."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from torchpass_launcher.doctor.findings import Finding, error, ok, warning
from torchpass_launcher.doctor.mesh.talk import Measured
from torchpass_launcher.wording import count, names, size

_MUST_BE_ALIKE = {
    "torch": "Use one environment on all nodes.",
    "nccl": "Use one environment on all nodes.",
    "nvml": "Ask for one GPU model, with --constraint, and for the same number with --gpus-per-node.",
}
_SLOW = 0.5

Failures = Mapping[str, Mapping[str, str]]
"""For each node, why it does not reach each of those others."""


def merge(by_node: Mapping[str, Sequence[Finding]]) -> Iterator[Finding]:
    """What many nodes say is said once."""
    holders = defaultdict(list)
    for node, findings in by_node.items():
        for finding in findings:
            holders[finding].append(node)
    yield from (replace(finding, nodes=tuple(nodes)) for finding, nodes in holders.items())
    for check, fix in _MUST_BE_ALIKE.items():
        if sum(finding.check == check and finding.level == "ok" for finding in holders) > 1:
            yield warning(
                check, "the nodes differ in this, so one may not be able to stand in for another", fix
            )


def silence(nodes: Sequence[str], last_words: str) -> Finding:
    text = "the doctor's task gave no answer" + (f" ({last_words})" if last_words else "")
    fix = "Check that `srun hostname` works there, and that this torchpass is installed at the same path."
    return replace(error("nodes", text, fix), nodes=tuple(nodes))


def not_started(reasons: Mapping[str, str]) -> Iterator[Finding]:
    fix = "Tell the admins, and keep the node out of jobs with --exclude."
    return merge(
        {node: [error("nodes", f"srun cannot start a task ({why})", fix)] for node, why in reasons.items()}
    )


def judge_reach(failures: Failures) -> Iterator[Finding]:
    callers = defaultdict(list)
    for node, unreached in failures.items():
        for peer in unreached:
            callers[peer].append(node)
    fix = "Admins: allow TCP between the nodes. Behind a firewall, set network.port_range to its open ports."
    for peer, nodes in sorted(callers.items()):
        text = f"cannot be reached from {names(nodes)} ({failures[nodes[0]][peer]})"
        yield replace(error("network", text, fix), nodes=(peer,))
    if len(failures) > 1 and not callers:
        yield ok("network", f"all {len(failures)} nodes reach each other")


def pair_up(failures: Failures) -> dict[str, str]:
    """A ring: each node fetches from the next one that it reaches."""
    nodes, pairs = list(failures), {}
    for index, node in enumerate(nodes):
        others = (nodes[(index + step) % len(nodes)] for step in range(1, len(nodes)))
        if source := next((each for each in others if each not in failures[node]), None):
            pairs[node] = source
    return pairs


def judge_rates(measured: Mapping[str, Measured]) -> Iterator[Finding]:
    for node, each in measured.items():
        if each.trouble:
            fix = "Check that network's link, routes and MTU on both nodes, or set transfer.interface."
            yield replace((warning if each.rate else error)("network", each.trouble, fix), nodes=(node,))
    if not (rates := [each.rate for each in measured.values() if each.rate]):
        return
    speeds = [rate.bytes_per_second for rate in rates]
    usual, interfaces = (
        statistics.median_high(speeds),
        " and ".join(sorted({rate.interface for rate in rates})),
    )
    spread = f"{size(min(speeds))}/s to {size(max(speeds))}/s in {count(len(rates), 'transfer')} at once"
    yield ok("network", f"state moves at {size(usual)}/s over {interfaces} ({spread})")
    for rate in rates:
        if rate.bytes_per_second < _SLOW * usual:
            text = f"state from {rate.source} comes at only {size(rate.bytes_per_second)}/s"
            fix = (
                "Run the doctor again while the nodes are idle. If it stays, have both nodes' links checked."
            )
            yield replace(warning("network", text, fix), nodes=(rate.node,))
