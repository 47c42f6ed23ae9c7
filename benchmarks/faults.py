"""Brings a fault about in a running job, at rank 1: every peer keeps its store beside rank 0."""

import dataclasses
import time
from collections.abc import Callable, Sequence

from benchmarks import systems
from benchmarks.bench import Bench
from benchmarks.run import START_UP_SNAPSHOTS, Losses, Run

VICTIM = 1


def kill(run: Run, step: int, phase: float) -> None:
    """`phase` is how far into the step."""
    _in_step(run, step, phase, run.killer(run.wait_for_step(step - 2, VICTIM)))


def wait_until_recovered(run: Run, step: int, rank: int = VICTIM) -> int:
    """From a fault in that step. Returns a step that a new process has finished, a few further on."""
    old = run.wait_for_step(step - 1, rank)

    def find() -> int | None:
        own = (note for note in run.notes("step") if note["rank"] == rank and note["step"] >= step + 3)
        return next((n["step"] for n in own if (n["node"], n["pid"]) != (old["node"], old["pid"])), None)

    return run.wait_for(find, "training again")


def steady_snapshot(run: Run) -> tuple[int, int]:
    """Waits for torchpass's start-up to end. Returns the latest snapshot's step, and the interval before."""
    run.wait_for(lambda: len(run.snapshots()) > START_UP_SNAPSHOTS + 1, "its usual interval")
    before, latest = run.snapshots()[-2:]
    return latest, latest - before


def crash(run: Run, step: int, phase: float, rank: int = VICTIM) -> None:
    node = run.wait_for_step(step - 2, rank)["node"]
    _in_step(run, step, phase, lambda: run.cluster.crash(node))


def drain(run: Run, step: int) -> None:
    """Returns once the rank trains elsewhere, and the node is back in service."""
    node = run.wait_for_step(step - 1, VICTIM)["node"]
    run.cluster.drain(node)

    def steps_elsewhere() -> int:
        later = (note for note in run.notes("step") if note["rank"] == VICTIM and note["step"] >= step)
        return sum(note["node"] != node for note in later)

    run.wait_for(lambda: steps_elsewhere() > 2, f"leaving {node}")
    run.cluster.resume(node)


def restart_after_checkpoint(run: Run, step: int) -> None:
    """The least that a drain can cost a peer: no step is lost, and no time is spent in the queue."""
    strike = run.killer(run.wait_for_step(step - 2, VICTIM))
    run.wait_for_step(step - 1, 0, "saved")
    strike()


def _in_step(run: Run, step: int, phase: float, strike: Callable[[], object]) -> None:
    due = run.wait_for_step(step - 1, VICTIM)["time"] + phase * run.ordinary_step()
    time.sleep(max(0.0, due - time.time()))
    strike()


def check_live_swaps(run: Run, recoveries: int, moves: int) -> list[dict]:
    """Returns torchpass's own record of them."""
    recovered, moved = run.job.events("recovery_finished"), run.job.events("move_finished")
    rungs = [event["rung"] for event in (*recovered, *moved)]
    if (len(recovered), len(moved)) != (recoveries, moves) or set(rungs) - {"live_swap"}:
        raise RuntimeError(f"{recoveries} recoveries and {moves} moves were due:\n{run.job.output()}")
    return [*recovered, *moved]


def check_losses(bench: Bench, runs: Sequence[tuple[Run, Losses]]) -> None:
    """Against a run with no fault, which is made now. They all have one workload, apart from checkpoints."""
    first, steps = runs[0][0], max(step for _, losses in runs for step, _, _ in losses) + 1
    workload, ranks = dataclasses.replace(first.workload, steps=steps, save_every=0), first.ranks
    reference = Run(bench.cluster, systems.torchrun(ranks // 2), workload, ranks)
    reference.finish()
    for run, own in runs:
        if wrong := own - reference.losses():
            raise RuntimeError(f"{run.system.name} differs from a run with no fault at step {min(wrong)[0]}")


def check_new_processes(run: Run, faults: int, rank: int = VICTIM) -> None:
    processes = {(note["node"], note["pid"]) for note in run.notes("step") if note["rank"] == rank}
    if len(processes) != faults + 1:
        raise RuntimeError(f"{run.system.name}: {len(processes)} processes trained through {faults} faults")
