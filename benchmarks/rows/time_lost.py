"""Time lost to one fault: the longest gap between newly finished steps, less an ordinary step."""

import itertools
from collections import defaultdict
from collections.abc import Iterator

from benchmarks import faults, systems
from benchmarks.bench import Bench, interleaved, new_cluster
from benchmarks.figures import figure
from benchmarks.run import HEARTBEAT_TIMEOUT, Run
from benchmarks.systems import System
from support.slurm_cluster import Cluster

_OURS = systems.torchpass()
ROWS = {
    "kill": [(system, "kill") for system in (_OURS, *systems.peers(faults=1))],
    "drain": [(_OURS, "drain"), (systems.torchrun_restart(), "kill")],
    "dead-node": [(_OURS, "crash"), (_OURS, "coordinator's crash"), (_OURS, "kill")],
}

_CRASHED_RANKS = {"crash": faults.VICTIM, "coordinator's crash": 0}
_SAVE_EVERY = 10
_FAULT_AT = 15
_STEPS = 19
_STEPS_WHILE_TRAINING_GOES_ON = 32


def measure(bench: Bench, rows: list[str]) -> Iterator[tuple[str, dict]]:
    """A case that two rows need is run once."""
    cases = list(dict.fromkeys(case for row in rows for case in ROWS[row]))
    samples, weights = defaultdict(list), defaultdict(set)
    for number, (system, fault) in interleaved(cases, bench.repeats):
        phase = (number + 0.5) / bench.repeats
        if fault in _CRASHED_RANKS:
            with new_cluster() as cluster:
                sample = _sample(bench, cluster, system, fault, phase)
        else:
            sample = _sample(bench, bench.cluster, system, fault, phase)
        print(f"{system.name}, {fault}: {sample}")
        samples[system, fault].append(sample)
        if system.keeps_batch:
            weights[sample["steps"]].update(sample["weights"])
    if any(len(found) > 1 for found in weights.values()):
        raise RuntimeError(f"the systems that keep the batch have not all restored their state: {weights}")
    for row in rows:
        cases = [_summary(system, fault, samples[system, fault]) for system, fault in ROWS[row]]
        yield row, {"heartbeat_timeout": HEARTBEAT_TIMEOUT, "cases": cases}


def _sample(bench: Bench, cluster: Cluster, system: System, fault: str, phase: float) -> dict:
    goes_on = fault == "drain" or not system.keeps_batch
    steps = _STEPS_WHILE_TRAINING_GOES_ON * (10 if bench.is_toy else 1) if goes_on else _STEPS
    # Where training goes on, the next checkpoint would pass for a part of the loss.
    workload = bench.workload(steps, save_every=0 if goes_on else _SAVE_EVERY)
    run = Run(cluster, system, workload, poll_interval=2 if fault == "drain" else 10)
    victim = _CRASHED_RANKS.get(fault, faults.VICTIM)
    if fault == "drain":
        faults.drain(run, _FAULT_AT)
    elif fault == "kill":
        faults.kill(run, _FAULT_AT, phase)
    else:
        faults.crash(run, _FAULT_AT, phase, victim)
    weights = run.wait_for_weights() if fault in _CRASHED_RANKS else run.finish()
    faults.check_new_processes(run, 1, victim)
    gaps = [later - earlier for earlier, later in itertools.pairwise(run.finished_at()[_FAULT_AT - 1 :])]
    survivors = [note["step"] for note in run.notes("step") if note["rank"] != victim]
    sample = {
        "steps": steps,
        "step": run.ordinary_step(),
        "lost": max(gaps) - run.ordinary_step(),
        "redone": len(survivors) - len(set(survivors)),
        "dropped": steps - len({note["step"] for note in run.notes("step") if note["rank"] == victim}),
        "weights": weights,
    }
    if system is _OURS:
        (event,) = faults.check_live_swaps(run, recoveries=fault != "drain", moves=fault == "drain")
        if len(run.job.events("coordinator_changed")) != (victim == 0):
            raise RuntimeError(f"the {fault} has met the wrong node:\n{run.job.output()}")
        sample["phases"] = event["phases"]
        if fault == "drain":
            sample["phases"]["lost at the move"] = _gap_with_takeover(run, victim) - sample["step"]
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
        **{key: figure(each[key] for each in samples) for key in ("step", "lost", "redone", "dropped")},
        "phases": {
            key: figure(each["phases"][key] for each in samples) for key in samples[0].get("phases", ())
        },
    }
