"""The demo from start to end: a run with faults, a run without, and the comparison."""

import os
import signal
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchpass_launcher.console import complain
from torchpass_launcher.demo import PAGE, results
from torchpass_launcher.demo.results import Finding, Results
from torchpass_launcher.demo.runs import (
    NODES,
    DemoFailed,
    Display,
    PlainRun,
    ProtectedRun,
    Workspace,
    open_workspace,
)
from torchpass_launcher.errors import UsageError
from torchpass_launcher.report.record import Record
from torchpass_launcher.report.summary import TARGET, Assumptions, summarise
from torchpass_launcher.report.views.page import write
from torchpass_launcher.wording import count, printable

Event = Mapping[str, Any]
SCRIPT = ("-m", "torchpass_launcher.demo.training.train")
STEPS = 500

_STEPS_AFTER_FAULT = 20
_SPARES = 1
"""Enough for any number of faults: a migrated node becomes the spare, and a kill uses none."""


@dataclass(frozen=True)
class Migration:
    node: str
    closing_event = "move_finished"

    def command(self, run: ProtectedRun) -> str:
        return f"torchpass migrate {self.node}"

    def inject(self, run: ProtectedRun) -> None:
        process = run.workspace.start("torchpass", ["migrate", self.node, "--job", run.state_dir]).process
        run.wait_for(lambda: process.poll() is not None, f"an answer to `{self.command(run)}`")
        if process.returncode:
            raise DemoFailed(f"`{self.command(run)}` ended with status {process.returncode}")

    def outcome(self, closing: Event) -> str:
        return f"rank {', '.join(map(str, closing['ranks']))} moved {closing['node']} -> {closing['to']}"


@dataclass(frozen=True)
class Kill:
    rank: int
    closing_event = "recovery_finished"

    def command(self, run: ProtectedRun) -> str:
        return f"kill -9 {run.results.pids[self.rank]}  # rank {self.rank}"

    def inject(self, run: ProtectedRun) -> None:
        try:
            os.kill(run.results.pids[self.rank], signal.SIGKILL)
        except ProcessLookupError:
            raise DemoFailed(f"rank {self.rank} had ended before it could be killed") from None

    def outcome(self, closing: Event) -> str:
        return f"rank {self.rank} was killed, and came back by a {closing['rung'].replace('_', ' ')}"


Fault = Migration | Kill
"""`command` is what a user would type to do the same. `closing_event` says that the fault is over."""
FAULTS: tuple[Fault, ...] = (Migration("n2"), Kill(0))


def run_demo(
    script: Sequence[str] = SCRIPT, steps: int = STEPS, faults: Sequence[Fault] = FAULTS, page: Path = PAGE
) -> int:
    """The exit status: 0 if every fault was survived and no bit differs."""
    display = Display()
    display.say("Training a small GPT twice, with faults and without. Nodes are processes on this machine.")
    display.say("Text: Python's language reference (Python Software Foundation, PSF License).", "dim")
    with open_workspace() as workspace:
        try:
            run, findings = _train_with_faults(workspace, display, script, steps, faults)
            ours = run.results
            with display.run(f"2. Plain torchrun: {NODES} ranks, no fault", ours.steps_done):
                plain = PlainRun(workspace, display, script, ours.steps_done).finish()
        except DemoFailed as failure:
            return _fail(workspace, str(failure))
        findings.append(results.compare_losses(ours.ranks, plain.ranks))
        findings.append(results.compare_weights(ours.ranks, plain.ranks))
        _summarise(display, findings, ours)
        _write_report(display, run.state_dir, page)
        if failed := [finding for finding in findings if not finding.holds]:
            return _fail(workspace, failed[0].text)
    display.say("Identical: the faults changed nothing.", "bold green")
    return 0


def _train_with_faults(
    workspace: Workspace, display: Display, script: Sequence[str], steps: int, faults: Sequence[Fault]
) -> tuple[ProtectedRun, list[Finding]]:
    findings = []
    with display.run(f"1. torchpass-run: {NODES} nodes and {count(_SPARES, 'spare')}", steps):
        run = ProtectedRun(workspace, display, script, steps, _SPARES)
        for number, fault in enumerate(faults, 1):
            run.wait_for_steps(max(1, steps * number // (len(faults) + 1)))
            findings += _survive(run, display, fault)
        run.finish()
    return run, findings


def _survive(run: ProtectedRun, display: Display, fault: Fault) -> list[Finding]:
    closing = fault.closing_event
    before, earlier = run.results.pids, len(run.events(closing))
    display.say(f"$ {fault.command(run)}", "yellow")
    fault.inject(run)
    event, *_ = run.wait_for(lambda: run.events(closing)[earlier:], f"a {closing} event")
    display.say(event["reason"], "cyan")
    run.results.read_on()
    run.wait_for_steps(run.results.steps_done + _STEPS_AFTER_FAULT)
    return [
        results.check_cost(fault.outcome(event), event),
        *results.check_processes(event["ranks"], before, run.results.pids),
    ]


def _summarise(display: Display, findings: Sequence[Finding], results: Results) -> None:
    display.say()
    if final := results.ranks[0].final:
        display.say(f"The model writes: {final.sample!a}", "dim")
        display.say()
    for finding in findings:
        display.say(
            f"{'ok' if finding.holds else 'FAILED':>6}  {finding.text}", "" if finding.holds else "red"
        )
    display.say()


def _write_report(display: Display, state_dir: Path, page: Path) -> None:
    """A directory that cannot be written to is no reason to withhold the verdict."""
    records = [Record(state_dir)]
    try:
        write(page, summarise(records, Assumptions(), TARGET), records)
    except UsageError as error:
        display.say(f"No report: {error} Name another file with --html.", "yellow")
    else:
        display.say(f"The report, with charts: {printable(str(page.absolute()))}")


def _fail(workspace: Workspace, cause: str) -> int:
    for program in workspace.programs:
        print(f"--- output of {program.name} ---\n{program.output or '(none)'}", file=sys.stderr)
    complain(f"the demo failed: {cause}")
    return 1
