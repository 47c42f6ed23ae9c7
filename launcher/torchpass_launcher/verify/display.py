"""What the user sees of a verify: its progress, and the table."""

import sys
from typing import TextIO

from torchpass_launcher.console import announcement
from torchpass_launcher.verify.comparison import OUTSIDE, Difference
from torchpass_launcher.verify.runs import Result
from torchpass_launcher.verify.verdict import TITLES, Row, Verdict
from torchpass_launcher.wording import count, names, printable

_HEADINGS = ("Run", "Result", "Rung", "Pause", "Steps redone")
_ERASE = "\r\x1b[K"
_LOG_LINES = 50


class Progress:
    """One line for each run, which on a terminal also counts the steps."""

    def __init__(self, stream: TextIO, faults: int) -> None:
        self._stream, self._runs, self._number = stream, faults + 2, 0
        self._shown: tuple[Result | None, int] = (None, 0)

    def __call__(self, result: Result) -> None:
        (latest, steps), fault, is_live = self._shown, result.plan.fault, self._stream.isatty()
        self._number += result is not latest
        text = announcement(f"run {self._number} of {self._runs}: {TITLES[fault]}")
        if is_live and (result is not latest or result.steps != steps):
            print(f"{_ERASE}{text}, step {result.steps}", end="", file=self._stream, flush=True)
        elif result is not latest:
            print(text, file=self._stream, flush=True)
        self._shown = (result, result.steps)

    def close(self) -> None:
        if self._stream.isatty():
            print(_ERASE, end="", file=self._stream, flush=True)


def show_log(result: Result) -> None:
    """The script's own error is there."""
    for line in result.log.read_text(errors="replace").splitlines()[-_LOG_LINES:]:
        print(printable(line.expandtabs()), file=sys.stderr)


def describe(verdict: Verdict) -> str:
    lines = [*_table(verdict), "", *_notes(verdict)] if verdict.faults else []
    lines += [f"What another process may have written meanwhile is kept in {each}" for each in verdict.kept]
    if verdict.logs:
        lines.append(f"The runs' output is in {verdict.logs}")
    return "\n".join(map(printable, [*lines, _conclusion(verdict)]))


def _table(verdict: Verdict) -> list[str]:
    repeat = ("no fault, twice", "repeatable" if verdict.is_repeatable else "not repeatable", "", "", "")
    rows = [_HEADINGS, repeat, *(_cells(each, bool(verdict.is_repeatable)) for each in verdict.faults)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _cells(row: Row, is_repeatable: bool) -> tuple[str, ...]:
    exact = "exact" if is_repeatable else "restored exactly"
    return (
        f"{TITLES[row.fault]} at step {row.step}",
        exact if row.is_exact else "DIFFERS" if row.difference else "FAILED",
        (row.rung or "-").replace("_", " "),
        "-" if row.pause_seconds is None else f"{row.pause_seconds:.2f} s",
        "-" if row.steps_redone is None else str(row.steps_redone),
    )


def _notes(verdict: Verdict) -> list[str]:
    lines = []
    if verdict.step_seconds and verdict.cost_seconds is not None:
        cost, step = (f"{1000 * each:,.2f} ms" for each in (verdict.cost_seconds, verdict.step_seconds))
        lines.append(f"Cost a step: {cost} for protection, in a step of {step} (medians).")
    if verdict.unrepeatable:
        lines += ["", f"The script is not repeatable in itself: {_sentence(verdict.unrepeatable)}"]
        lines.append(f"  To make it so: {verdict.unrepeatable.fix}.")
        lines.append("  Until then it is judged by its restored state.")
        if again := verdict.redone_differently:
            lines.append(f"  A step that ran twice from the same state differed too: {_sentence(again)}")
    elif verdict.varying_files:
        lines.append(
            "These files differ even without a fault, so only their lines are counted: "
            + names(verdict.varying_files)
        )
    for row in verdict.faults:
        if row.difference:
            lines += ["", f"After {TITLES[row.fault]}: {_sentence(row.difference)}"]
            lines += [f"  Also there: {', '.join(row.difference.others)}"] if row.difference.others else []
            lines.append(f"  Fix: {row.difference.fix}.")
        if row.failure:
            lines += ["", f"After {TITLES[row.fault]} the run failed: {row.failure}"]
            if "ran again" in row.failure:
                lines.append(f"  Fix: {OUTSIDE}.")
    return [*lines, ""]


def _sentence(difference: Difference) -> str:
    values = f"{difference.found}, not {difference.expected}."
    if difference.kind == "file":
        return f"the file {difference.variable} differs: {values}"
    when = "before the first step" if difference.step is None else f"at step {difference.step}"
    how = "is not restored as it was" if difference.kind == "restore" else "first differs"
    name = difference.variable if difference.variable.startswith("the ") else f"`{difference.variable}`"
    return f"{name} {how} {when} on rank {difference.rank}: {values}"


def _conclusion(verdict: Verdict) -> str:
    if verdict.failure:
        return f"Failed: {verdict.failure.rstrip('.')}."
    if not verdict.passed:
        wrong = sum(not each.is_exact for each in verdict.faults)
        how = (
            "did not come out as the run without one"
            if verdict.is_repeatable
            else "were not survived exactly"
        )
        return f"Failed: {wrong} of {len(verdict.faults)} faults {how}."
    if not verdict.is_repeatable:
        doubt = " A step did come out differently when it ran again." if verdict.redone_differently else ""
        return (
            "Passed for the restored state only: after each fault it was as saved. The script is not "
            "repeatable, so the later steps, the final state and the files were not compared, and state "
            f"outside the script is not ruled out.{doubt}"
        )
    compared = f"{count(verdict.steps, 'step')} on {count(verdict.world_size or 0, 'rank')}"
    files = count(verdict.files - len(verdict.varying_files), "file")
    return f"Passed: no fault changed a bit in {compared}, the final state or {files}."
