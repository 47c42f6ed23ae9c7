"""The rate at which a move carries a rank's state, against iperf3 between the same two nodes."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks import faults, systems
from benchmarks.bench import ENDLESS, Bench, interleaved
from benchmarks.figures import figure, ratio
from benchmarks.run import START_UP_SNAPSHOTS, Run
from support.slurm_cluster import Cluster

ROWS = ["transfer"]

SIZES = {"small": {"width": 320, "layers": 7}, "large": {"width": 1024, "layers": 7}}
"""About 0.1 and 1 GB of state."""

_LINKS = {"unlimited": None, "10 Gbit/s": "10gbit"}
_STREAMS = (1, 4)
_HURRIED = {"snapshots": {"overhead": "50%"}}
"""No figure here depends on the interval, and by default a large job takes minutes to use both buffers."""


def measure(bench: Bench, rows: list[str]) -> Iterator[tuple[str, dict]]:
    cluster = bench.cluster
    runs = {size: start(bench, systems.torchpass(), **shape) for size, shape in SIZES.items()}
    cases = [("small", "unlimited"), *(("large", link) for link in _LINKS)]
    moves, ceilings = defaultdict(list), defaultdict(list)
    for _, (size, link) in interleaved(cases, bench.repeats):
        with _limited(cluster, _LINKS[link]):
            move = _move(runs[size])
            moves[size, link].append(move)
            if size == "large":
                ceilings[link].append(max(_iperf(cluster, move["node"], move["to"], n) for n in _STREAMS))
    for run in runs.values():
        faults.check_live_swaps(run, 0, len(run.job.events("move_finished")))
        run.close()

    def rates(size: str, link: str) -> list[float]:
        return [move["bytes_per_second"] for move in moves[size, link]]

    result = {
        link: {
            "rate": figure(rates("large", link)),
            "iperf3": figure(ceilings[link]),
            "ratio": ratio(rates("large", link), ceilings[link]),
        }
        for link in _LINKS
    }
    for size in SIZES:
        done = moves[size, "unlimited"]
        result[size] = {
            "bytes": done[0]["bytes"],
            "seconds": figure(move["phases"]["transfer"] for move in done),
            "pause": figure(move["pause_seconds"] for move in done),
        }
    yield "transfer", result


def start(bench: Bench, system: systems.System, ranks: int = 2, **shape: object) -> Run:
    """A job of few tokens, held between steps, with all of its snapshot buffers in use."""
    run = Run(
        bench.cluster, system, bench.workload(ENDLESS, tokens=16, takes_turns=1, **shape), ranks, _HURRIED
    )
    while len(run.snapshots()) <= START_UP_SNAPSHOTS:
        run.take_turn()
    return run


def _move(run: Run) -> dict:
    node = [note for note in run.notes("waiting") if note["rank"] == faults.VICTIM][-1]["node"]
    earlier = len(run.job.events("move_finished"))
    run.cluster.run(f"setsid --fork torchpass migrate {node} --job {run.job.id} >/dev/null 2>&1")
    while not (moved := run.job.events("move_finished")[earlier:]):
        if run.job.events("move_cancelled"):
            raise RuntimeError(f"a move was cancelled:\n{run.job.output()}")
        run.take_turn()
    run.take_turn()  # By its end the leaver has given its memory back.
    return moved[0]


def _iperf(cluster: Cluster, source: str, target: str, streams: int) -> float:
    """Bytes a second."""
    cluster.run(
        "iperf3 --server --one-off --daemon; until ss -Hltn sport 5201 | grep -q .; do :; done", node=target
    )
    report = cluster.run(f"iperf3 --client {target} --time 1 --parallel {streams} --json", node=source).stdout
    return json.loads(report)["end"]["sum_received"]["bits_per_second"] / 8


@contextmanager
def _limited(cluster: Cluster, rate: str | None) -> Iterator[None]:
    nodes = cluster.nodes if rate else []
    for node in nodes:
        cluster.run(
            f"tc qdisc add dev eth0 root tbf rate {rate} burst 4m latency 20ms", user="root", node=node
        )
    yield
    for node in nodes:
        cluster.run("tc qdisc delete dev eth0 root", user="root", node=node)
