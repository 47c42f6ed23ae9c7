"""A whole job with seeded faults, under each system, against torchrun with none."""

import hashlib
import random
from collections.abc import Iterator

from benchmarks import faults, systems
from benchmarks.bench import Bench
from benchmarks.run import Run
from benchmarks.systems import System

ROWS = ["whole-job", "in-turns"]

_STEPS = 600
_TOY_STEPS = 200
_SAVE_EVERY = 20
_FAULTS = ["kill", "drain"] * 3
_SEED = 1
_TURN = 10
_MARGIN = 3
"""Steps between a recovery and the end of its turn."""

Fault = tuple[str, int, float]
JobSpec = list[Fault]


def measure(bench: Bench, rows: list[str]) -> Iterator[tuple[str, dict]]:
    """Yields again as each system finishes, since each takes minutes."""
    plan = _plan(_FAULTS[:2] if bench.is_toy else _FAULTS, _steps(bench))
    if "in-turns" in rows:
        yield "in-turns", _in_turns(bench, plan)
    if "whole-job" in rows:
        runs = [_alone(bench, systems.torchrun(), [])]
        for system in (systems.torchpass(), *systems.peers(len(plan))):
            runs.append(_alone(bench, system, plan))
            yield "whole-job", {"faults": plan, "runs": runs}


def _steps(bench: Bench) -> int:
    return _TOY_STEPS if bench.is_toy else _STEPS


def _plan(kinds: list[str], steps: int) -> JobSpec:
    """One fault in the first half of each stretch. A drain comes as a checkpoint is written."""
    dice, stretch = random.Random(_SEED), steps // len(kinds)
    plan = []
    for number, kind in enumerate(dice.sample(kinds, len(kinds))):
        step = number * stretch + _SAVE_EVERY + dice.randrange(stretch // 2 - _SAVE_EVERY)
        plan.append((kind, step - step % _SAVE_EVERY if kind == "drain" else step, round(dice.random(), 2)))
    return plan


def _alone(bench: Bench, system: System, plan: JobSpec) -> dict:
    workload = bench.workload(_steps(bench), save_every=_SAVE_EVERY)
    run = Run(bench.cluster, system, workload, poll_interval=1 if bench.is_toy else 10)
    for fault in plan:
        _strike(run, fault)
    result = _finish(run, plan)
    began, finished = run.began, run.finished_at()
    print(f"{system.name}: {finished[-1] - began:.1f} s")
    return result | {"finished_at": [round(each - began, 2) for each in finished]}


def _in_turns(bench: Bench, plan: JobSpec) -> dict:
    """torchpass and the fault-free run take turns, so that the machine's drift falls on both alike."""
    steps = _steps(bench)
    workload = bench.workload(steps, save_every=_SAVE_EVERY, takes_turns=1)
    seconds: dict[Run, list[float]] = {}
    for system in (systems.torchrun(), systems.torchpass()):
        run = Run(bench.cluster, system, workload, poll_interval=2)
        seconds[run] = [_end_of_turn(run, 0) - run.began]
    reference, ours = seconds
    due, stops, faulty = list(plan), [0], []
    while stops[-1] < steps:
        stop = min(steps, stops[-1] + _TURN)
        # A turn may go on for a copy's sake, which must not take it past a fault or to the job's end.
        stop = steps if stop + _TURN > steps else stop
        is_faulty = bool(due) and due[0][1] < stop + _TURN
        began = ours.release(steps if is_faulty else stop)
        if is_faulty:  # The turn lasts until it is over, or its cost would fall on the other job.
            _strike(ours, due.pop(0))
            stop = len(ours.finished_at()) + _MARGIN
            ours.stop_at(stop)
            faulty.append(len(stops))
        seconds[ours].append(_end_of_turn(ours, stop) - began)
        stop = ours.wait_at_turn() if stop < steps else stop
        began = reference.release(stop)
        seconds[reference].append(_end_of_turn(reference, stop) - began)
        stops.append(stop)
    runs = [
        _finish(run, faults_met) | {"turns": [round(each, 3) for each in seconds[run]]}
        for run, faults_met in ((reference, []), (ours, plan))
    ]
    return {"faults": plan, "stops": stops, "faulty_turns": faulty, "runs": runs}


def _end_of_turn(run: Run, stop: int) -> float:
    step, kind = (stop, "waiting") if stop < run.workload.steps else (run.workload.steps - 1, "step")
    ended = max(run.wait_for_step(step, rank, kind)["time"] for rank in range(run.ranks))
    if stop >= run.workload.steps:
        run.wait_for_weights()
    return ended


def _strike(run: Run, fault: Fault) -> None:
    kind, step, phase = fault
    if kind == "kill":
        faults.kill(run, step, phase)
    else:
        (faults.drain if run.system == systems.torchpass() else faults.restart_after_checkpoint)(run, step)


def _finish(run: Run, plan: JobSpec) -> dict:
    weights = run.finish()
    faults.check_new_processes(run, len(plan))
    if run.system == systems.torchpass():
        kinds = [kind for kind, _, _ in plan]
        faults.check_live_swaps(run, kinds.count("kill"), kinds.count("drain"))
    return {
        "system": run.system.name,
        "step": run.ordinary_step(),
        "weights": weights,
        "losses": hashlib.sha256(repr(sorted(run.losses())).encode()).hexdigest(),
    }
