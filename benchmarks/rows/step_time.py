"""What protection costs a healthy step.

The machine's speed drifts by more than that. So the jobs are all up at once, and take turns of one step.
"""

import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

import psutil

from benchmarks import systems
from benchmarks.bench import Bench, interleaved
from benchmarks.figures import figure, ratio
from benchmarks.run import Run

ROWS = {"ddp": 1, "hsdp": 2, "fsdp2": 1}
"""With the ranks of a node. HSDP needs two to shard among."""

_ROUNDS_PER_REPEAT = 80
_TOY_ROUNDS = 5
_WARM_UP_TURNS = 10


def measure(bench: Bench, rows: list[str]) -> Iterator[tuple[str, dict]]:
    for layout in rows:
        yield layout, _measure(bench, layout, ROWS[layout])


def _measure(bench: Bench, layout: str, per_node: int) -> dict:
    rounds = _TOY_ROUNDS if bench.is_toy else bench.repeats * _ROUNDS_PER_REPEAT // per_node
    workload = bench.workload(_WARM_UP_TURNS + rounds + 1, layout=layout, turn=1)
    contestants = {
        "torchrun": systems.torchrun(per_node),
        "bare copy": systems.torchrun(per_node, "--bare-copy"),
        "snapshots": systems.torchpass("", per_node),
        "no snapshots": systems.torchpass("--snapshot-every 0", per_node),
    }
    if layout == "ddp":
        contestants["transparent"] = systems.torchpass("--transparent", script="train_plain.py")
    runs = {name: Run(bench.cluster, each, workload, 2 * per_node) for name, each in contestants.items()}
    for run in runs.values():
        run.wait_at_turn()
    for _, name in interleaved(list(runs), _WARM_UP_TURNS):
        runs[name].take_turn()
    agents = {name: _agents(run) for name, run in runs.items()}
    step, boundary, agent_time = defaultdict(list), defaultdict(list), defaultdict(list)
    for number, name in interleaved(list(runs), rounds):
        run, before = runs[name], _cpu_time(agents[name])
        began = run.release(until=_WARM_UP_TURNS + number + 1)
        run.wait_at_turn()
        notes = run.notes("step")[-run.ranks :]
        step[name].append(max(note["time"] for note in notes) - began)
        boundary[name].append(statistics.mean(note["boundary"] for note in notes))
        agent_time[name].append(
            _cpu_time(agents[name]) - before + sum(note.get("aside", 0) for note in notes)
        )
    _check(runs)
    return {
        name: {
            "step": figure(step[name]),
            "ratio": ratio(step[name], step["torchrun"]),
            "boundary": figure(boundary[name]),
            "agents_cpu": statistics.mean(agent_time[name]),
        }
        for name in runs
    }


def _check(runs: dict[str, Run]) -> None:
    for run in runs.values():
        run.take_turn()
    weights = {name: tuple(run.finish()) for name, run in runs.items()}
    if len(set(weights.values())) > 1:
        raise RuntimeError(f"the runs differ: {weights}")
    for job in (runs[name].job for name in runs.keys() & {"snapshots", "transparent"}):
        has_stopped = "--snapshot-every 0" in job.output() or "no snapshot" in job.output()
        if has_stopped or job.events("unprotected") or not job.events("protected"):
            raise RuntimeError(f"the job took no snapshots:\n{job.output()}")


def _agents(run: Run) -> list[psutil.Process]:
    """All of the job's processes but its workers, on all nodes."""
    workers = {(note["node"], note["pid"]) for note in run.notes("waiting")}
    found = []
    for node in run.cluster.nodes:
        for each in run.cluster.processes(node):
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(each.outer_pid)
                if (node, each.pid) not in workers and process.environ().get("SLURM_JOB_ID") == run.job.id:
                    found.append(process)
    return found


def _cpu_time(processes: list[psutil.Process]) -> float:
    """One of Slurm's commands that was running as they were listed has gone by now."""
    return sum(time.clock_gettime(_cpu_clock(process.pid)) for process in processes if process.is_running())


def _cpu_clock(pid: int) -> int:
    """As clock_getcpuclockid gives it. /proc counts in ticks of 10 ms."""
    return ~pid << 3 | 2
