"""What protection costs a healthy step, on average over whole intervals between snapshots.

The machine's speed drifts by more than that. So the jobs are all up at once, and take turns of some steps.
"""

import bisect
import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import psutil

from benchmarks import links, systems
from benchmarks.bench import ENDLESS, Bench
from benchmarks.figures import ratio_of_sums
from benchmarks.rows.transfer import SIZES
from benchmarks.run import START_UP_SNAPSHOTS, Run

RANKS_ON_A_NODE = {"ddp": 1, "hsdp": 2, "fsdp2": 1}
"""HSDP needs two to shard among."""

CONTESTANTS = {
    "library": ("", "train.py"),
    "transparent": ("--transparent", "train_plain.py"),
    "every-step": ("--snapshot-every 1", "train.py"),
    "no-snapshots": ("--snapshot-every 0", "train.py"),
}
HISTORY = 100_000

_FIXED = {"every-step": 1, "no-snapshots": 0}
_WARM_UP = 6
_TOY_STEPS = 20
_INTERVALS_PER_REPEAT = 2
_PATIENCE = 5000
"""In steps without a snapshot."""


@dataclass(frozen=True)
class Case:
    layout: str
    under: Sequence[str] = ("library",)
    steps: int = 64
    """The least that are measured, in each repeat."""
    turn: int = 8
    reference_turn: int = 0
    """Of torchrun, if it is not to run as long as the others."""
    steps_to_cross: int = 0
    has_history: bool = False
    shape: dict[str, int] = field(default_factory=dict)


_BOTH = ("library", "transparent")
_LARGE = SIZES["large"] | {"tokens": 16}
ROWS = {
    "ddp": Case("ddp", (*_BOTH, "every-step")),
    "hsdp": Case("hsdp", _BOTH, steps=40),
    "fsdp2": Case("fsdp2", _BOTH),
    **{
        f"{each}-1gb": Case(each, steps=24, turn=12, reference_turn=4, shape=_LARGE)
        for each in RANKS_ON_A_NODE
    },
    **{
        f"{each}-link-{n}": Case(each, steps=48, steps_to_cross=n)
        for n in (3, 30)
        for each in RANKS_ON_A_NODE
    },
    "tensors": Case(
        "ddp", ["transparent"], turn=12, reference_turn=6, shape={"width": 16, "layers": 167, "tokens": 128}
    ),
    "history": Case("ddp", ["transparent"], steps=100, has_history=True),
}


class _Step(NamedTuple):
    round: int
    seconds: float
    agents_cpu: float


class _Job:
    """One contestant's turns, and what its agents spend in them and between them."""

    def __init__(self, run: Run, every: int | None) -> None:
        """`every` is None if the job chooses its own interval."""
        self.run, self.every = run, every
        self.steps: dict[int, _Step] = {}
        self._agents: list[psutil.Process] = []
        self._began = self._busy = (0.0, 0.0)

    def begin(self) -> None:
        self._agents = _agents(self.run)
        self._began = time.monotonic(), _cpu_time(self._agents)

    def warm_up(self, number: int, turn: int) -> None:
        """Alone, since that can take long. It ends with the turn that holds the first snapshot to count."""
        self.run.take_turn(_WARM_UP)
        self.begin()
        while self.every is None and len(self._snapshots()) <= START_UP_SNAPSHOTS:
            self.steps.clear()
            self.take_turn(number, turn)

    def take_turn(self, number: int, steps: int) -> int:
        began, before = time.monotonic(), _cpu_time(self._agents)
        seconds = self.run.take_turn(steps)
        cpu = _cpu_time(self._agents) - before
        self._busy = self._busy[0] + time.monotonic() - began, self._busy[1] + cpu
        self.steps |= {step: _Step(number, each, cpu / len(seconds)) for step, each in seconds.items()}
        return len(seconds)

    def idle_load(self) -> float:
        """The agents' CPU seconds in a second in which the job waits."""
        cpu = _cpu_time(self._agents) - self._began[1] - self._busy[1]
        return cpu / (time.monotonic() - self._began[0] - self._busy[0])

    def edges(self) -> list[int]:
        """Of the whole intervals that have been measured. Each begins with a snapshot, and pays for it."""
        if self.every is not None:
            return list(self.steps)
        return [step for step in self._snapshots()[START_UP_SNAPSHOTS:] if step in self.steps]

    def has_enough(self, steps: int, intervals: int) -> bool:
        edges = self.edges()
        if len(edges) <= intervals:
            return False
        return edges[-1] - edges[0] >= steps and self.steps[edges[-1] - 1].round > self.steps[edges[0]].round

    def _snapshots(self) -> list[int]:
        taken = self.run.snapshots()
        if self.run.wait_at_turn() > max(taken, default=0) + _PATIENCE:
            raise RuntimeError(f"the job takes no snapshots:\n{self.run.job.output()}")
        return taken


def measure(bench: Bench, rows: list[str]) -> Iterator[tuple[str, dict]]:
    for row in rows:
        result = _measure(bench, ROWS[row])
        for name, figures in result["under"].items():
            print(f"{row}, {name}: { ({key: value for key, value in figures.items() if key != 'turns'}) }")
        yield row, result


def _measure(bench: Bench, case: Case) -> dict:
    per_node, steps = RANKS_ON_A_NODE[case.layout], _TOY_STEPS if bench.is_toy else case.steps * bench.repeats
    history = -(-HISTORY // steps) if case.has_history else 0
    workload = bench.workload(ENDLESS, layout=case.layout, takes_turns=1, history=history, **case.shape)

    def start(system: systems.System, every: int | None) -> _Job:
        return _Job(Run(bench.cluster, system, workload, 2 * per_node, links.OWN_PORTS), every)

    reference, jobs = start(systems.torchrun(per_node), 0), {}
    for name in bench.under or case.under:
        flags, script = CONTESTANTS[name]
        jobs[name] = start(systems.torchpass(flags, per_node, script), _FIXED.get(name))
    everyone = [reference, *jobs.values()]
    for job in everyone:
        job.run.wait_at_turn()
    step = statistics.median(reference.run.take_turn(_WARM_UP).values())
    state = per_node * reference.run.notes("waiting")[-1]["state_bytes"]
    with ExitStack() as stack:
        if case.steps_to_cross:
            stores = [job.run.notes("waiting")[0]["store_port"] for job in jobs.values()]
            stack.enter_context(links.slowed(bench.cluster, state / (case.steps_to_cross * step), stores))
        _take_turns(reference, list(jobs.values()), case, steps, _INTERVALS_PER_REPEAT * bench.repeats)
        under = {name: _figures(job, reference) for name, job in jobs.items()}
    for job in jobs.values():
        _check(job, reference)
    for job in everyone:
        job.run.close()
    return {"state_bytes": state, "under": under}


def _take_turns(reference: _Job, jobs: list[_Job], case: Case, steps: int, intervals: int) -> None:
    reference.begin()
    for number, job in enumerate(jobs):
        job.warm_up(number, case.turn)
        if job.steps:
            reference.take_turn(number, case.reference_turn or len(job.steps))
    for number in itertools.count(len(jobs)):
        if not (jobs := [job for job in jobs if not job.has_enough(steps, intervals)]):
            return
        first = number % len(jobs)
        longest = max(job.take_turn(number, case.turn) for job in (*jobs[first:], *jobs[:first]))
        reference.take_turn(number, case.reference_turn or longest)


def _figures(job: _Job, reference: _Job) -> dict:
    """Each step is set against torchrun's mean step in the same round. Times are for one step."""
    edges, plain = job.edges(), defaultdict(list)
    for each in reference.steps.values():
        plain[each.round].append(each.seconds)
    between, plain_between = _between_steps(job.run), _between_steps(reference.run)
    plain_cpu = statistics.mean(each.agents_cpu for each in reference.steps.values())
    idle_load = job.idle_load()

    def stretch(steps: range) -> dict:
        turns: dict[int, list[float]] = defaultdict(lambda: [0.0, 0.0])
        for each in map(job.steps.__getitem__, steps):
            turns[each.round][0] += each.seconds
            turns[each.round][1] += statistics.mean(plain[each.round])
        seconds, plain_seconds = (sum(column) / len(steps) for column in zip(*turns.values(), strict=True))
        cpu = statistics.mean(job.steps[step].agents_cpu for step in steps)
        own = min(cpu, idle_load * seconds)
        in_library = statistics.mean(between[step] for step in steps) - statistics.mean(
            plain_between.values()
        )
        return {
            "step": seconds,
            "plain_step": plain_seconds,
            "between_steps": in_library,
            "agents_for_snapshots": cpu - own,
            "agents_own": own - plain_cpu,
            "turns": [[round(each, 5) for each in turn] for turn in turns.values()],
        }

    steps = range(edges[0], edges[-1])
    middle = edges[min(len(edges) - 2, bisect.bisect_left(edges, (edges[0] + edges[-1]) / 2))]
    whole = stretch(steps)
    ratio, error = ratio_of_sums(*zip(*whole["turns"], strict=True))
    halves = [stretch(half) for half in (range(edges[0], middle), range(middle, edges[-1]))]
    sending = {note["step"] for note in job.run.notes("step") if note["is_sending"] and note["step"] in steps}
    return whole | {
        "ratio": ratio,
        "error": error,
        "steps": len(steps),
        "snapshots": len(edges) - 1 if job.every != 0 else 0,
        "steps_spent_sending": len(sending),
        "history": job.run.workload.history * steps.stop,
        "halves": [{key: value for key, value in half.items() if key != "turns"} for half in halves],
    }


def _between_steps(run: Run) -> dict[int, float]:
    """From the end of one loop body to the start of the next, as the mean of the ranks. Not the first."""
    seconds: dict[int, float] = defaultdict(float)
    for note in run.notes("step"):
        if note["step"]:
            seconds[note["step"]] += note["boundary"] / run.ranks
    return seconds


def _check(job: _Job, reference: _Job) -> None:
    common = min(job.run.wait_at_turn(), reference.run.wait_at_turn())
    if different := [each for each in job.run.losses() ^ reference.run.losses() if each[0] < common]:
        raise RuntimeError(f"the losses differ from torchrun's at step {min(different)[0]}")
    if any(job.run.job.events(each) for each in ("node_lost", "worker_fault")):
        raise RuntimeError(f"the job has had a fault:\n{job.run.job.output()}")
    record, output = job.run.job, job.run.job.output()
    has_stopped = "--snapshot-every 0" in output or "no snapshot" in output or "do not reach" in output
    if job.every != 0 and (has_stopped or record.events("unprotected") or not record.events("protected")):
        raise RuntimeError(f"the job was not protected throughout:\n{output}")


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
