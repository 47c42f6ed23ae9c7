"""Takes the coordinator through a job's life at each size, and tabulates what each part costs it."""

import asyncio
import itertools
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from benchmarks.scale.rig import Cost, Rig
from torchpass_launcher.config.settings import HeartbeatSettings, Settings, SlurmSettings

UNHURRIED = Settings(SlurmSettings(poll_interval=3600, comment=False), heartbeat=HeartbeatSettings(3600))
"""Nothing is sent by the clock, so what a fault costs does not depend on how long this machine takes."""
_STEP_RATES = (0.5, 5.0, 50.0)
_STEADY_SECONDS = 10.0

Costs = dict[str, list[Cost]]
Run = TypeVar("Run")


def report(sizes: Sequence[int], repeats: int) -> str:
    events: dict[int, Costs] = defaultdict(lambda: defaultdict(list))
    steady: dict[int, Costs] = defaultdict(lambda: defaultdict(list))
    slurm: dict[int, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for _, slots in itertools.product(range(repeats), sizes):
        for life, settings, costs in ((faults, UNHURRIED, events), (_steady_state, Settings(), steady)):
            with tempfile.TemporaryDirectory() as directory:
                rig = Rig(slots, Path(directory), settings)
                for name, cost in asyncio.run(life(rig)).items():
                    costs[slots][name].append(cost)
            if life is faults:
                slurm[slots]["the start and all faults"].append(rig.slurm.commands.total())
    tables = [
        _table("CPU seconds", events, lambda cost: cost.cpu, ".3f"),
        _table("Messages", events, lambda cost: cost.traffic.messages, ",.0f"),
        _table("MB", events, lambda cost: cost.traffic.bytes / 1e6, ".2f"),
        _table("MB of claims that agents read", events, lambda cost: cost.traffic.claim_bytes / 1e6, ".1f"),
        _table("Steady state, % of a core", steady, lambda cost: 100 * cost.cpu / cost.seconds, ".1f"),
        _table("Steady state, messages a second", steady, _message_rate, ",.0f"),
        _table("Slurm commands", slurm, float, ".0f"),
    ]
    return "\n\n".join(tables)


async def faults(rig: Rig) -> dict[str, Cost]:
    async with rig.running():
        costs = {
            "start": await rig.start(),
            "killed worker": await rig.kill_worker(),
            "lost node": await rig.lose_node(),
            "drain": await rig.drain(),
            "drain of the coordinator's node": await rig.drain_coordinator(),
            "loss of the coordinator's node": await rig.lose_coordinator(),
        }
        await rig.drain_all()
        return costs | {"lost node and no spare": await rig.lose_node_without_spare()}


async def _steady_state(rig: Rig) -> dict[str, Cost]:
    async with rig.running():
        await rig.start()
        costs = {f"{rate:g} steps a second": await rig.train(rate, _STEADY_SECONDS) for rate in _STEP_RATES}
        await rig.drain_all()
        costs["all nodes draining"] = await rig.train(5.0, _STEADY_SECONDS)
        if lost := rig.events("node_lost"):
            raise RuntimeError(f"healthy nodes were given up: {lost[:3]}")
        return costs


def _message_rate(cost: Cost) -> float:
    return (cost.traffic.messages + cost.traffic.routine) / cost.seconds


def _table(
    title: str, by_size: dict[int, dict[str, list[Run]]], figure: Callable[[Run], float], form: str
) -> str:
    def cell(runs: list[Run]) -> str:
        values = [figure(run) for run in runs]
        low, median, high = (format(pick(values), form) for pick in (min, statistics.median, max))
        return median if low == high else f"{median} ({low} to {high})"

    rows = [[title, *(f"{slots:,} nodes" for slots in by_size)], ["---"] * (len(by_size) + 1)]
    rows += [
        [name, *(cell(costs[name]) for costs in by_size.values())] for name in next(iter(by_size.values()))
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
