"""How many finished steps a failure redoes, for kills at moments that are spread evenly over a step."""

import random
from collections.abc import Iterator

from benchmarks import faults, systems
from benchmarks.bench import ENDLESS, Bench
from benchmarks.rows.step_time import RANKS_ON_A_NODE
from benchmarks.run import Run

ROWS = {"failures-ddp": "ddp", "failures-hsdp": "hsdp"}

_KILLS_PER_REPEAT = 14
_TOY_KILLS = 5
_STEPS_BETWEEN = 8
"""After a recovery. With fewer, the rank would count as one that keeps failing."""
_SEED = 1


def measure(bench: Bench, rows: list[str]) -> Iterator[tuple[str, dict]]:
    for row in rows:
        yield row, _measure(bench, ROWS[row])


def _measure(bench: Bench, layout: str) -> dict:
    per_node, kills = (
        RANKS_ON_A_NODE[layout],
        _TOY_KILLS if bench.is_toy else _KILLS_PER_REPEAT * bench.repeats,
    )
    phases = random.Random(_SEED).sample([(number + 0.5) / kills for number in range(kills)], kills)
    system, workload = systems.torchpass(per_node=per_node), bench.workload(ENDLESS, layout=layout)
    run = Run(bench.cluster, system, workload, 2 * per_node)
    faults.steady_snapshot(run)
    redone: list[int] = []
    for phase in phases:
        step = len(run.finished_at()) + _STEPS_BETWEEN
        faults.kill(run, step, phase)
        faults.wait_until_recovered(run, step)
        redone.append(_repeats(run) - sum(redone))
    run.wait_for(lambda: len(run.job.events("recovery_finished")) >= kills, "its last recovery")
    faults.check_live_swaps(run, kills, 0)
    faults.check_new_processes(run, kills)
    run.close()
    faults.check_losses(bench, [(run, run.losses())])
    return {"phases": phases, "redone": redone}


def _repeats(run: Run) -> int:
    """By a survivor's journal, and not by torchpass's own word."""
    steps = [note["step"] for note in run.notes("step") if note["rank"] == run.ranks - 1 - faults.VICTIM]
    return len(steps) - len(set(steps))
