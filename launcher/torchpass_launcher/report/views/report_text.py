"""`torchpass report` on a terminal."""

from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType

from torchpass_launcher.report.summary import Figures, InterruptionLine, JobSummary, Summary
from torchpass_launcher.report.views import phrases
from torchpass_launcher.report.views.terminal import facts, table, text

_MOST_SHOWN = 100
_WIDTH_FOR_A_TABLE = 150


def render(summary: Summary, width: int) -> Group:
    parts = [part for job in summary.jobs for part in _job(job, summary.target, width)]
    if len(summary.jobs) > 1:
        rows = map(phrases.job_row, summary.jobs)
        parts += [text(f"All {len(summary.jobs)} jobs", "bold"), _figures(summary.totals, summary.target), ""]
        parts += [table(phrases.JOB_COLUMNS, rows, phrases.JOB_COLUMNS[2:]), ""]
    if nodes := phrases.node_rows(summary.failing_nodes)[:_MOST_SHOWN]:
        parts += [
            text("Nodes that keep failing", "bold"),
            table(phrases.NODE_COLUMNS, nodes, ["Failures"]),
            "",
        ]
    elif len(summary.jobs) > 1:
        parts += [text("No node has failed twice."), ""]
    parts.append(text("Assumptions", "bold"))
    return Group(*parts, *(text(each, "dim") for each in phrases.assumptions(summary)))


def _job(job: JobSummary, target: float, width: int) -> Iterator[RenderableType]:
    yield text(f"Job {job.job}: ", "bold") + text(phrases.agent_status(job))
    yield from (text(phrases.extent(job)), _figures(job.figures, target), "")
    if shown := job.interruptions[-_MOST_SHOWN:]:
        yield _interruptions(shown, width)
    if notes := phrases.footnotes(job, shown):
        yield text(" ".join(notes), "dim")
    if shown or notes:
        yield ""


def _figures(figures: Figures, target: float) -> RenderableType:
    style = {True: "green", False: "yellow", None: ""}[figures.meets_target]
    return facts(
        [
            ("Wall clock", text(phrases.duration(figures.wall_seconds))),
            *((f"  {name}", text(words)) for name, _, words in phrases.time_split(figures)),
            ("No progress lost", text(phrases.lossless(figures, target), style)),
            (
                "GPU-hours saved",
                text(f"{phrases.gpu_hours(figures.gpu_hours_net)} net: {phrases.savings(figures)}"),
            ),
        ]
    )


def _interruptions(lines: Sequence[InterruptionLine], width: int) -> RenderableType:
    columns, rows = phrases.INTERRUPTION_COLUMNS, map(phrases.interruption_row, lines)
    if width >= _WIDTH_FOR_A_TABLE:
        return table(columns, rows, columns[3:])
    entries = []
    for when, cause, rung, *cells in rows:
        named = [
            f"{name.lower()} {cell}" for name, cell in zip(columns[3:], cells, strict=True) if cell != "-"
        ]
        entries += [(when, text(cause)), ("", text(f"{rung}: {', '.join(named)}", "dim"))]
    return facts(entries)
