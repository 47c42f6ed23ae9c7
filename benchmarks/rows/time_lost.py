"""Time lost to one fault: the longest gap between newly finished steps, less an ordinary step."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext

from benchmarks import faults, systems
from benchmarks.bench import ENDLESS, Bench, Workload, interleaved, new_cluster
from benchmarks.figures import figure
from benchmarks.run import HEARTBEAT_TIMEOUT, Run
from benchmarks.systems import System
from torchpass_launcher.config.settings import Settings
from torchpass_launcher.coordinator.budget import interval_for

_OURS = systems.torchpass()
ROWS = {
    "kill": [(system, "kill") for system in (_OURS, *systems.peers(faults=1))],
    "kill-fsdp2": [
        (system, "sharded kill") for system in (_OURS, systems.torchrun_restart(), systems.in_process(1))
    ],
    "drain": [(_OURS, "drain"), (systems.torchrun_restart(), "kill")],
    "dead-node": [(_OURS, "crash"), (_OURS, "coordinator's crash"), (_OURS, "kill")],
}

_CRASHED_RANKS = {"crash": faults.VICTIM, "coordinator's crash": 0}
_FIGURES = ("step", "lost", "redone", "dropped", "interval")
_SAVE_EVERY = 10
_FAULT_AT = 15
_NOTICE = 3
"""In steps, to find the victim's process."""


def measure(bench: Bench, rows: list[str]) -> Iterator[tuple[str, dict]]:
    """A case that two rows need is run once."""
    cases = list(dict.fromkeys(case for row in rows for case in ROWS[row]))
    save_every = _affordable_interval(bench) if "kill-fsdp2" in rows else 0
    samples, to_check = defaultdict(list), defaultdict(list)
    for number, (system, fault) in interleaved(cases, bench.repeats):
        phase = (number + 0.5) / bench.repeats
        workload = _workload(bench, system, fault, save_every)
        with new_cluster() if fault in _CRASHED_RANKS else nullcontext(bench.cluster) as cluster:
            run = Run(cluster, system, workload, poll_interval=2 if fault == "drain" else 10)
            sample = _sample(run, fault, phase)
            if system.keeps_batch:
                to_check[workload.layout].append((run, run.losses()))
        print(f"{system.name}, {fault}: {sample}")
        samples[system, fault].append(sample)
    for runs in to_check.values():
        faults.check_losses(bench, runs)
    for row in rows:
        cases = [_summary(system, fault, samples[system, fault]) for system, fault in ROWS[row]]
        yield row, {"heartbeat_timeout": HEARTBEAT_TIMEOUT, "cases": cases}


def _affordable_interval(bench: Bench) -> int:
    """At which a peer's checkpoints of its shards cost the share that torchpass's snapshots may."""
    run = Run(bench.cluster, systems.torchrun(), bench.workload(15, layout="fsdp2", save_every=3))
    run.finish()
    cost = statistics.median(note["seconds"] for note in run.notes("saved"))
    return interval_for(cost, run.ordinary_step(), Settings().snapshots.overhead)


def _workload(bench: Bench, system: System, fault: str, sharded_save_every: int) -> Workload:
    """Where training goes on, or nothing reads it, a checkpoint would only pass for a part of the loss."""
    layout, save_every = ("fsdp2", sharded_save_every) if fault == "sharded kill" else ("ddp", _SAVE_EVERY)
    needs_one = system is not _OURS and system.keeps_batch
    return bench.workload(ENDLESS, layout=layout, save_every=save_every if needs_one else 0)


def _step_to_strike(run: Run, fault: str, phase: float) -> int:
    """`phase` is how far into an interval between snapshots, or between checkpoints of the same cost."""
    if run.system is _OURS:
        start, interval = faults.steady_snapshot(run)
    elif fault == "sharded kill":
        start = interval = run.workload.save_every
    else:
        return _FAULT_AT
    step = start + int(phase * interval)
    while step < len(run.finished_at()) + _NOTICE:
        step += interval
    return step


def _sample(run: Run, fault: str, phase: float) -> dict:
    victim, step = _CRASHED_RANKS.get(fault, faults.VICTIM), _step_to_strike(run, fault, phase)
    if fault == "drain":
        faults.drain(run, step)
    elif fault in _CRASHED_RANKS:
        faults.crash(run, step, phase, victim)
    else:  # Late in a step, one rank might get to save its shards and the other not.
        faults.kill(run, step, 0.5 if fault == "sharded kill" else phase)
    last = faults.wait_until_recovered(run, step, victim)
    faults.check_new_processes(run, 1, victim)
    finished = run.finished_at()[step - 1 : last + 1]
    notes = [note for note in run.notes("step") if note["step"] <= last]
    survivors = [note["step"] for note in notes if note["rank"] != victim]
    sample = {
        "step": run.ordinary_step(),
        "lost": max(later - earlier for earlier, later in itertools.pairwise(finished)) - run.ordinary_step(),
        "redone": len(survivors) - len(set(survivors)),
        "dropped": last + 1 - len({note["step"] for note in notes if note["rank"] == victim}),
        "interval": run.workload.save_every,
    }
    if run.system is _OURS:
        ending = "move_finished" if fault == "drain" else "recovery_finished"
        run.wait_for(lambda: run.job.events(ending), ending)
        (event,) = faults.check_live_swaps(run, recoveries=fault != "drain", moves=fault == "drain")
        if len(run.job.events("coordinator_changed")) != (victim == 0):
            raise RuntimeError(f"the {fault} has met the wrong node:\n{run.job.output()}")
        before, latest = [each for each in run.snapshots() if each < step][-2:]
        sample |= {"phases": event["phases"], "interval": latest - before}
        if fault == "drain":
            sample["phases"]["lost at the move"] = _gap_with_takeover(run, victim) - sample["step"]
    if fault not in _CRASHED_RANKS:
        run.close()
    return sample


def _gap_with_takeover(run: Run, rank: int) -> float:
    """It holds the pause, and the new process's first step."""
    first, *later = (note for note in run.notes("step") if note["rank"] == rank)
    step = next(
        note["step"] for note in later if (note["node"], note["pid"]) != (first["node"], first["pid"])
    )
    return run.finished_at()[step] - run.finished_at()[step - 1]


def _summary(system: System, fault: str, samples: list[dict]) -> dict:
    return {
        "system": system.name,
        "fault": fault,
        "keeps_batch": system.keeps_batch,
        **{key: figure(each[key] for each in samples) for key in _FIGURES},
        "phases": {
            key: figure(each["phases"][key] for each in samples) for key in samples[0].get("phases", ())
        },
    }
