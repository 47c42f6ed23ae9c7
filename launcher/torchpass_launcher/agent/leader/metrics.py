"""The job's figures in Prometheus's text format, for node_exporter's textfile collector."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from torchpass_launcher.report.downtime import Interruption
from torchpass_launcher.report.node_timeline import HELD_ROLES
from torchpass_launcher.statedir.status_file import Status, StatusPhase
from torchpass_launcher.wording import printable

_RUNGS = ("live_swap", "warm_restart", "cold_restart", "requeue")

_Samples = Mapping[Any, float | None]
"""By a tuple of the values of their labels. One that is not known is left out."""


def render(
    status: Status,
    interruptions: Sequence[Interruption],
    exit_status: int | None,
    identity: Mapping[str, str] | None = None,
) -> bytes:
    """`identity` holds more labels for every series."""
    # Prometheus keeps the label `job` for itself.
    return generate_latest(
        _Job(status, interruptions, exit_status, {"job_id": status.job, **(identity or {})})
    )


@dataclass
class _Job(Collector):
    status: Status
    interruptions: Sequence[Interruption]
    exit_status: int | None
    identity: Mapping[str, str]

    def collect(self) -> Iterator[Metric]:
        yield from self._gauges()
        yield from self._counters()

    def _gauges(self) -> Iterator[Metric]:
        status, is_running = self.status, self.exit_status is None
        yield self._one("updated_timestamp_seconds", "When this file was written.", status.time)
        yield self._one("exit_status", "Once the job has ended.", self.exit_status)
        yield self._one("step", "The latest step that the job has begun.", status.step)
        yield self._one("step_timestamp_seconds", "When it began.", status.step_began)
        yield self._one("steps_per_second", "Over the last minute.", status.steps_per_second)
        phases = {(each,): is_running and each == status.phase for each in get_args(StatusPhase)}
        yield self._family("phase", "1 for what the job is doing.", ["phase"], phases)
        roles = Counter(node.role for node in status.nodes)
        counts = {(role,): roles[role] for role in HELD_ROLES}
        yield self._family("nodes", "Nodes that the job holds, by their role.", ["role"], counts)
        held = (node for node in status.nodes if node.role in HELD_ROLES)
        unwell = {(node.name, node.health): 1 for node in held if node.health != "ok"}
        yield self._family(
            "node_trouble", "1 for each node that is not known to be well.", ["node", "health"], unwell
        )
        survivability = status.survives if is_running else None
        covered = {
            (trouble,): bool(survivability) and getattr(survivability, trouble).is_from_memory
            for trouble in ("drain", "worker_failure", "node_loss")
        }
        yield self._family("survives", "1 if training would go on from memory.", ["trouble"], covered)
        yield self._one(
            "protection_ratio", "The share of the time that protection takes.", status.protection_share
        )
        if is_running and (cost := status.failure_cost):
            yield self._one("failure_cost_steps", "Since the latest complete snapshot.", cost.steps)
            yield self._one("failure_cost_seconds", "Of training since that snapshot.", cost.seconds)
            yield self._one("snapshot_interval_steps", "From one to the next.", cost.interval_steps)

    def _counters(self) -> Iterator[Metric]:
        booked = self.interruptions
        rungs = Counter(each.rung for each in booked)
        by_rung = {(rung,): rungs[rung] for rung in _RUNGS}
        yield self._family("interruptions_total", "Interruptions that were recovered.", ["rung"], by_rung)
        lossless = sum(each.steps_redone == 0 for each in booked)
        yield self._one("lossless_interruptions_total", "Those that lost no progress.", lossless)
        cancelled = sum(each.outcome == "cancelled" for each in booked)
        yield self._one("cancelled_moves_total", "Moves that were given up.", cancelled)
        redone = sum(each.steps_redone or 0 for each in booked)
        yield self._one("steps_redone_total", "Steps that ran again, where that is known.", redone)
        downtime = sum(each.downtime for each in booked)
        yield self._one("downtime_seconds_total", "Time in which training stood still.", round(downtime, 4))

    def _one(self, name: str, meaning: str, value: float | None) -> Metric:
        return self._family(name, meaning, [], {(): value})

    def _family(self, name: str, meaning: str, labels: Sequence[str], samples: _Samples) -> Metric:
        kind = "counter" if name.endswith("_total") else "gauge"
        family = Metric(f"torchpass_{name.removesuffix('_total')}", meaning, kind)
        for values, value in samples.items():
            if value is not None:
                named = {**self.identity, **dict(zip(labels, values, strict=True))}
                spelled_out = {label: printable(text) for label, text in named.items()}
                family.add_sample(f"torchpass_{name}", spelled_out, float(value))
        return family
