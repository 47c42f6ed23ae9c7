"""Makes the runs, and judges them."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from statistics import median
from typing import Literal

import msgspec

from torchpass_hpc.wire.rehearsal import Fault, Plan
from torchpass_launcher.errors import UsageError
from torchpass_launcher.verify import comparison
from torchpass_launcher.verify.comparison import Baseline, Difference
from torchpass_launcher.verify.job import Job
from torchpass_launcher.verify.runs import FIRST_PATIENCE, Result, Run
from torchpass_launcher.verify.workspace import Workspace

DEFAULT_STEPS = 20
LEAST_STEPS = 4
"""Two before a script counts as protected, and two around the fault."""

TITLES: dict[Fault, str] = {
    "none": "no fault",
    "move": "a move of rank 0",
    "kill": "a killed worker",
    "lose_node": "a lost node",
    "stop": "a stop and resume",
    "delay": "no fault, again",
}
FAULTS: tuple[Fault, ...] = ("move", "kill", "lose_node", "stop")

_LEAST_PATIENCE = 300.0


class Row(msgspec.Struct, frozen=True):
    """How one fault has come out."""

    fault: Fault
    step: int
    """In which it came."""
    is_exact: bool
    rung: str | None = None
    pause_seconds: float | None = None
    steps_redone: int | None = None
    difference: Difference | None = None
    failure: str | None = None
    """Why the run did not come to its end."""


class Verdict(msgspec.Struct, kw_only=True):
    version: int = 1
    passed: bool = False
    failure: str | None = None
    """Why no fault could be judged."""
    steps: int = 0
    world_size: int | None = None
    is_repeatable: bool | None = None
    judged_by: Literal["whole_run", "restored_state"] | None = None
    """What `passed` and each `is_exact` speak of."""
    unrepeatable: Difference | None = None
    redone_differently: Difference | None = None
    faults: list[Row] = []
    step_seconds: float | None = None
    cost_seconds: float | None = None
    """Of protection, in a usual step."""
    files: int = 0
    varying_files: list[str] = []
    logs: str | None = None
    kept: list[str] = []


def verify(
    workspace: Workspace,
    job: Job,
    steps: int,
    watcher: Callable[[Result], None],
    faults: Sequence[Fault] = FAULTS,
) -> tuple[Verdict, dict[Fault, Result]]:
    results: dict[Fault, Result] = {}

    def run(plan: Plan, patience: float) -> Result:
        name = TITLES[plan.fault].replace(",", "").replace(" ", "-")
        results[plan.fault] = Run(workspace, job, f"{len(results) + 1}-{name}", plan, patience).complete(
            watcher
        )
        return results[plan.fault]

    first = run(Plan(steps), FIRST_PATIENCE)
    if first.is_bad_usage:
        raise UsageError(first.failure)
    verdict = Verdict(failure=_obstacle(first) or None, steps=_steps_of(first))
    if not verdict.failure:
        fault_step = min(first.steps // 2, first.steps - 2)
        # The second run without a fault is the last. A date that it shares with the first, all runs share.
        for fault in (*faults, "delay"):
            run(Plan(steps, fault, fault_step, job.nodes), max(_LEAST_PATIENCE, 10 * first.seconds))
        _judge(verdict, results)
    verdict.kept = workspace.kept
    if not verdict.passed and (logs := workspace.keep_logs()):
        verdict.logs = str(logs)
    return verdict, results


def _steps_of(result: Result) -> int:
    return min((each[-1].step for each in result.reports.values()), default=0)


def _obstacle(first: Result) -> str:
    if first.failure:
        return first.failure
    reached = [[one for one in each if one.kind == "reached"] for each in first.reports.values()]
    refusal = next((each[-1].refusal for each in reached if each and each[-1].refusal), "")
    if refusal or not any(reached):
        return first.why_unprotected(refusal)
    if first.steps < LEAST_STEPS:
        return (
            f"the script ends before it has trained {LEAST_STEPS} steps and begun another, which leaves no "
            "room for a fault. Give it arguments with which it trains for longer"
        )
    return ""


def _judge(verdict: Verdict, results: dict[Fault, Result]) -> None:
    first, second = results["none"], results["delay"]
    if second.failure:
        verdict.failure = f"the second run without a fault has failed: {second.failure}"
        return
    baseline = Baseline(first.reports, second.reports, (first.outputs, second.outputs))
    faulted = [each for fault, each in results.items() if fault in FAULTS]
    for each in faulted:  # Two runs may agree by chance.
        early = comparison.unrepeatable(first.reports, each.reports, until=each.plan.fault_step)
        baseline.unrepeatable = baseline.unrepeatable or early
    verdict.world_size = len(first.reports)
    verdict.is_repeatable, verdict.unrepeatable = not baseline.unrepeatable, baseline.unrepeatable
    verdict.judged_by = "restored_state" if baseline.unrepeatable else "whole_run"
    if baseline.unrepeatable:
        for each in faulted:
            baseline.add_start(each.reports)
        redone = (comparison.redone_differently(each.reports) for each in faulted)
        verdict.redone_differently = next(filter(None, redone), None)
    else:
        verdict.files, verdict.varying_files = baseline.files, baseline.varying_files
    verdict.faults = [_row(baseline, each) for each in faulted]
    verdict.passed = all(each.is_exact for each in verdict.faults)
    _add_costs(verdict, first)


def _row(baseline: Baseline, result: Result) -> Row:
    closing, failure = result.closing or {}, result.failure
    redone = _steps_redone(result)
    if not (failure or (closing and redone is not None)):
        failure = "the run has ended without a recovery from the fault"
    difference = baseline.difference(result.reports, None if failure else result.outputs)
    is_resumed = result.plan.fault == "stop" and closing
    pause = round(result.restart_seconds, 4) if is_resumed else closing.get("pause_seconds")
    is_exact = not (failure or difference)
    rung = closing.get("rung")
    return Row(
        result.plan.fault, result.plan.fault_step, is_exact, rung, pause, redone, difference, failure or None
    )


def _steps_redone(result: Result) -> int | None:
    """By the ranks' own reports. The job cannot know how far a lost node had come."""
    pairs = (pair for own in result.reports.values() for pair in pairwise(own))
    return max((before.step - each.step for before, each in pairs if each.kind == "restored"), default=None)


def _add_costs(verdict: Verdict, first: Result) -> None:
    """On the slowest rank. The first half is left out, in which the job measures its snapshots."""
    for own in first.reports.values():
        later = [each for each in own[len(own) // 2 :] if each.kind == "reached" and each.boundary[1]]
        if later:
            verdict.step_seconds = max(verdict.step_seconds or 0, median(each.step_seconds for each in later))
            verdict.cost_seconds = max(
                verdict.cost_seconds or 0, median(each.protection_seconds for each in later)
            )
