"""`torchpass report`, `status` and `jobs` on a terminal. rich is never left to read markup in a text."""

import itertools
import sys
from collections.abc import Container, Iterable, Iterator, Sequence

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from torchpass_launcher.protocol.status import ExpectedRecovery, NodeStatus, Survivability
from torchpass_launcher.report.node_timeline import HELD_ROLES
from torchpass_launcher.report.running import RunningJob, RunningJobs
from torchpass_launcher.report.summary import Figures, InterruptionLine, JobSummary, Overview, Summary
from torchpass_launcher.report.views import phrases
from torchpass_launcher.wording import count, printable

_MOST_SHOWN = 100
_WIDTH_FOR_A_TABLE = 150
_STATE_STYLES = {"training": "green", "finished": "green", "failed": "red", "stale": "red"}
_HEALTH_STYLES = {"ok": "green", "warning": "yellow", "flagged": "yellow", "unhealthy": "red"}
_RUNNING_COLUMNS = ("Job", "User", "Partition", "State", "Step", "Training", "Spare", "Vacated", "Node loss")
_MOST_LISTED = 16
_MOST_NODE_ROWS = 500
_LONG_STEP = 30.0
_OVERDUE_STEPS = 5

_WIDTH_OF_A_FILE = 200


def render(summary: Summary, width: int) -> Group:
    if summary.since is not None:
        parts = list(_period(summary))
        if not summary.jobs:
            return Group(*parts[:-1])
    else:
        parts = [part for job in summary.jobs for part in _job(job, summary.target, width)]
    if summary.since is None and len(summary.jobs) > 1:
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


def _period(summary: Summary) -> Iterator[RenderableType]:
    yield text(phrases.period(summary), "bold")
    if rows := phrases.period_rows(summary, _MOST_SHOWN):
        yield from (_figures(summary.totals, summary.target), "")
        yield table(phrases.PERIOD_COLUMNS, rows, phrases.PERIOD_COLUMNS[3:])
    yield from (text(note, "dim") for note in phrases.period_footnotes(summary, _MOST_SHOWN))
    yield ""


def _job(job: JobSummary, target: float, width: int) -> Iterator[RenderableType]:
    yield text(f"Job {job.job}: ", "bold") + text(phrases.state(job))
    yield from (text(phrases.extent(job)), _figures(job.figures, target), "")
    if shown := job.interruptions[-_MOST_SHOWN:]:
        yield _interruptions(shown, width)
    if notes := phrases.footnotes(job, shown):
        yield text(" ".join(notes), "dim")
    if shown or notes:
        yield ""


def _figures(figures: Figures, target: float) -> RenderableType:
    style = {True: "green", False: "yellow", None: ""}[figures.meets_target]
    pairs = [
        ("Wall clock", text(phrases.duration(figures.wall_seconds))),
        *((f"  {name}", text(words)) for name, _, words in phrases.time_split(figures)),
        ("No progress lost", text(phrases.lossless(figures, target), style)),
    ]
    if figures.has_gpus is not False:
        net = phrases.gpu_hours(figures.gpu_hours_net)
        pairs.append(("GPU-hours saved", text(f"{net} net: {phrases.savings(figures)}")))
    return facts(pairs)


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


def render_jobs(found: RunningJobs) -> RenderableType:
    if not found.jobs:
        where = f"holds {found.node}" if found.node else "is running"
        return text(f"No protected job that you may see {where}.")
    if found.node:
        drains = ((job, job.drain) for job in found.jobs if job.drain)
        return table(
            ("Job", "User", "Role", f"If {found.node} is drained"),
            (
                (
                    job.job,
                    job.user,
                    drain.role or "-",
                    text(drain.text, "green" if drain.frees_node else "yellow"),
                )
                for job, drain in drains
            ),
        )
    return table(_RUNNING_COLUMNS, map(_running_row, found.jobs), _RUNNING_COLUMNS[4:-1])


def _running_row(job: RunningJob) -> tuple[str | Text, ...]:
    roles = [node.role for node in job.nodes]
    counts = (str(roles.count(role)) if roles else "-" for role in HELD_ROLES)
    loss = text("-")
    if job.survives:
        expected = job.survives.node_loss
        loss = text(
            (expected.rung or "job ends").replace("_", " "), "green" if expected.is_from_memory else "yellow"
        )
    state = text(job.state or "unknown", _STATE_STYLES.get(job.state or "", "yellow"))
    step = "-" if job.step is None else str(job.step)
    return job.job, job.user, job.partition or "-", state, step, *counts, loss


def render_status(overview: Overview, now: float) -> Group:
    style = _STATE_STYLES.get(overview.state, "yellow")
    parts: list[RenderableType] = [
        text(f"Job {overview.job}: ", "bold") + text(_state(overview, now), style),
        facts(_facts(overview, now)),
    ]
    if overview.nodes:
        rows = _rows(overview.nodes)
        shown = itertools.islice(rows, _MOST_NODE_ROWS)
        parts += ["", table(("Node", "Role", "Ranks", "Pids", "Health", "Note"), shown)]
        if next(rows, None):
            parts.append(text("More nodes follow; --json has all.", "dim"))
    if overview.survives:
        parts += ["", facts([*_expectations(overview.survives), *_costs(overview)])]
    return Group(*parts)


def _state(overview: Overview, now: float) -> str:
    if overview.is_stale:
        silence = f" for {phrases.duration(now - overview.updated)}" if overview.updated else ""
        return (
            f"stale: no news{silence}. It was killed, or is suspended or cut off. This is how it stood last"
        )
    if overview.reason:
        return f"{overview.state}, with status {overview.exit_status}: {overview.reason}"
    return "requeued, and has not started again" if overview.state == "requeued" else overview.state


def _facts(overview: Overview, now: float) -> Iterator[tuple[str, Text]]:
    yield "Step", text(_step(overview, now))
    if overview.started and overview.updated:
        updated = f"{phrases.duration(max(0.0, now - overview.updated))} ago"
        yield "Started", text(f"{phrases.moment(overview.started)}; last news {updated}")
    if last := overview.last_interruption:
        downtime = phrases.duration(overview.downtime_seconds)
        yield "Interruptions", text(f"{overview.interruptions}, with {downtime} of downtime")
        yield "The latest", text(f"{phrases.moment(last.time)}, {phrases.rung(last)}: {phrases.cause(last)}")
    else:
        yield "Interruptions", text("none")
    yield "Record", text(overview.state_dir)


def _step(overview: Overview, now: float) -> str:
    if overview.step is None:
        return "none reported"
    words, rate = str(overview.step), overview.steps_per_second
    if not overview.coordinator:
        return f"{words} is the latest on record"
    if rate:
        words += f", at {rate:,.1f} steps/s" if rate >= 1 else f", at {phrases.duration(1 / rate)} a step"
    age = now - (overview.step_began or now)
    if overview.survives and age > max(_LONG_STEP, _OVERDUE_STEPS / rate if rate else 0.0):
        words += f"; it began {phrases.duration(age)} ago"
    return words


def _rows(nodes: Sequence[NodeStatus]) -> Iterator[tuple[str | Text, ...]]:
    """In a large job, neighbours that are alike share a row."""
    is_large = len(nodes) > _MOST_LISTED
    for _, alike in itertools.groupby(
        nodes, lambda node: (node.role, node.health, node.note) if is_large else node
    ):
        first, *others = group = list(alike)
        name = f"{first.name} to {others[-1].name} ({len(group)})" if others else first.name
        ranks = phrases.ranges(sorted(rank for node in group for rank in node.ranks))
        health = text(
            "-" if first.health == "unknown" else first.health, _HEALTH_STYLES.get(first.health, "")
        )
        pids = "" if others else " ".join(str(pid or "-") for pid in first.pids if any(first.pids))
        yield name, text(first.role, "red" if first.role == "lost" else ""), ranks, pids, health, first.note


def _expectations(survivability: Survivability) -> Iterator[tuple[str, Text]]:
    yield (
        "Spares",
        text(f"{count(survivability.spares, 'node')} ready", "" if survivability.spares else "yellow"),
    )
    yield "If a node is drained", _expected(survivability.drain)
    yield "If a worker fails", _expected(survivability.worker_failure)
    yield "If a node is lost", _expected(survivability.node_loss)


def _costs(overview: Overview) -> Iterator[tuple[str, Text]]:
    if cost := overview.failure_cost:
        yield "A failure now redoes", text(phrases.failure_cost(cost))
        if steps := cost.interval_steps:
            small = ", and a small one at each step between" if cost.has_small_snapshots and steps > 1 else ""
            yield "Snapshots", text("at every step" if steps == 1 else f"every {steps} steps{small}")
    if overview.protection_share is not None:
        yield "Protection takes", text(f"{phrases.percent(overview.protection_share)} of the time")


def _expected(expected: ExpectedRecovery) -> Text:
    return text(expected.text, "green" if expected.is_from_memory else "yellow")


def open_console() -> Console:
    return Console(highlight=False, width=None if sys.stdout.isatty() else _WIDTH_OF_A_FILE)


def show(console: Console, content: RenderableType, end: str = "") -> None:
    """Without the blanks with which rich fills each line."""
    with console.capture() as captured:
        console.print(content)
    print("".join(f"{line.rstrip()}\n" for line in captured.get().splitlines()), end=end, flush=True)


def text(words: str, style: str = "") -> Text:
    """A batch job's locale may be ASCII."""
    encoding = sys.stdout.encoding or "utf-8"
    return Text(
        printable(phrases.bounded(words)).encode(encoding, "backslashreplace").decode(encoding), style
    )


def table(
    columns: Sequence[str], rows: Iterable[Sequence[str | Text]], figures: Container[str] = ()
) -> Table:
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for name in columns:
        made.add_column(text(name), justify="right" if name in figures else "left", overflow="fold")
    for row in rows:
        made.add_row(*(text(cell) if isinstance(cell, str) else cell for cell in row))
    return made


def facts(pairs: Iterable[tuple[str, Text]]) -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold", no_wrap=True)
    grid.add_column(overflow="fold")
    for name, value in pairs:
        grid.add_row(name, value)
    return grid
