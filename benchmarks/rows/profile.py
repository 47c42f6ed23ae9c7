"""Where a snapshot's time goes on the training thread."""

from collections.abc import Iterator

from benchmarks import systems
from benchmarks.bench import Bench
from benchmarks.figures import figure
from benchmarks.rows import step_time
from benchmarks.run import Run

ROWS = ["profile"]

_WARM_UP = 10
_STEPS = 40


def measure(bench: Bench, rows: list[str]) -> Iterator[tuple[str, dict]]:
    yield (
        "profile",
        {layout: _parts(bench, layout, ranks) for layout, ranks in step_time.RANKS_ON_A_NODE.items()},
    )


def _parts(bench: Bench, layout: str, per_node: int) -> dict:
    system = systems.torchpass("--snapshot-every 1", per_node, script="train_profiled.py")
    run = Run(bench.cluster, system, bench.workload(_STEPS, layout=layout), 2 * per_node)
    run.finish()
    steps = [note["parts"] for note in run.notes("profile") if note["step"] >= _WARM_UP and not note["rank"]]
    return {part: figure(step[part] for step in steps) for part in steps[0]}
