"""Brings a fault about in a running job, at rank 1: every peer keeps its store beside rank 0."""

import time
from collections.abc import Callable

from benchmarks.run import Run

VICTIM = 1


def kill(run: Run, step: int, phase: float) -> None:
    """`phase` is how far into the step."""
    _in_step(run, step, phase, run.killer(run.wait_for_step(step - 2, VICTIM)))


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


def check_new_processes(run: Run, faults: int, rank: int = VICTIM) -> None:
    processes = {(note["node"], note["pid"]) for note in run.notes("step") if note["rank"] == rank}
    if len(processes) != faults + 1:
        raise RuntimeError(f"{run.system.name}: {len(processes)} processes trained through {faults} faults")
