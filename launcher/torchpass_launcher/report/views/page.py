"""`torchpass report --html`: one page with no script, which loads nothing."""

from collections.abc import Container, Iterable, Iterator, Sequence
from pathlib import Path

from torchpass_launcher import wording
from torchpass_launcher.errors import UsageError
from torchpass_launcher.report.record import Record
from torchpass_launcher.report.summary import Figures, JobSummary, Summary
from torchpass_launcher.report.views import phrases
from torchpass_launcher.report.views.charts import Charts
from torchpass_launcher.report.views.markup import Markup, tag
from torchpass_launcher.report.views.style import STYLE

_MOST_SHOWN = 500
_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
    f"<style>{STYLE}</style>"
)
_MARKS = {"move": "announced move", "failure": "failure", "cancelled": "cancelled move"}
_ROLES = {"training": "training", "spare": "spare", "vacated": "vacated or unfit, still held", "lost": "lost"}
_WORDY = ("Cause", "Kinds", "Jobs")


def write(path: Path, summary: Summary, records: Sequence[Record]) -> None:
    page = _render(summary, records)
    try:
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write the page to {path}: {error.strerror}.") from None


def _render(summary: Summary, records: Sequence[Record]) -> str:
    title = f"torchpass report: {wording.names(job.job for job in summary.jobs)}"
    sections = [
        tag("section", _job(*pair, summary.target)) for pair in zip(summary.jobs, records, strict=True)
    ]
    if nodes := phrases.node_rows(summary.failing_nodes)[:_MOST_SHOWN]:
        failing = _table(phrases.NODE_COLUMNS, nodes, ["Failures"])
        sections.insert(
            0 if len(records) > 1 else 1, tag("section", tag("h2", "Nodes that keep failing"), failing)
        )
    if len(records) > 1:
        jobs = _table(phrases.JOB_COLUMNS, map(phrases.job_row, summary.jobs), phrases.JOB_COLUMNS[2:])
        heading = tag("h2", f"All {len(records)} jobs")
        sections.insert(0, tag("section", heading, _figures(summary.totals, summary.target), jobs))
    assumed = tag("ul", (tag("li", each) for each in phrases.assumptions(summary)))
    sections.append(tag("section", tag("h2", "Assumptions"), assumed))
    body = tag("body", tag("main", tag("h1", "torchpass report"), sections))
    return f"<!doctype html>\n{tag('html', tag('head', _HEAD, tag('title', title)), body, lang='en')}\n"


def _job(job: JobSummary, record: Record, target: float) -> Iterator[Markup | Iterable[Markup]]:
    yield tag("h2", f"Job {job.job}")
    yield tag("p", phrases.state(job))
    yield tag("p", phrases.extent(job), class_="faint")
    if job.started is None or job.ended is None:
        return
    yield _figures(job.figures, target)
    shown = job.interruptions[-_MOST_SHOWN:]
    numbered = list(enumerate(shown, len(job.interruptions) - len(shown) + 1))
    charts = Charts(job.started, job.ended, numbered)
    yield (
        tag("h3", "Steps against time"),
        charts.progress(record.history.curve),
        _legend(_MARKS.items()),
    )
    yield tag("h3", "Nodes"), charts.timelines(record.history.timeline.spans), _legend(_ROLES.items())
    if shown:
        rows = ((str(number), *phrases.interruption_row(line)) for number, line in numbered)
        yield tag("h3", "Interruptions")
        yield _table(("#", *phrases.INTERRUPTION_COLUMNS), rows, phrases.INTERRUPTION_COLUMNS[3:])
    yield tag("p", " ".join(phrases.footnotes(job, shown)), class_="faint")


def _figures(figures: Figures, target: float) -> Markup:
    split, share = phrases.time_split(figures), figures.lost_no_progress_share
    verdict = {True: "good", False: "poor", None: ""}[figures.meets_target]
    wall = f"of {phrases.duration(figures.wall_seconds)} on the wall clock"
    tiles = [
        _tile("Useful compute", phrases.percent(split[0][1]), wall),
        _tile(
            "No progress lost",
            "-" if share is None else phrases.percent(share),
            phrases.lossless(figures, target),
            verdict,
        ),
        _tile(
            "GPU-hours saved",
            phrases.gpu_hours(figures.gpu_hours_net),
            phrases.savings(figures),
        ),
    ]
    bar = (tag("div", class_=name.split()[0], style=f"width: {part:.3%}") for name, part, _ in split)
    legend = _legend((name.split()[0], f"{name} {words}") for name, _, words in split)
    return tag("div", tag("div", tiles, class_="tiles"), tag("div", bar, class_="split"), legend)


def _tile(name: str, figure: str, remark: str, verdict: str = "") -> Markup:
    return tag("div", name, tag("b", figure, class_=verdict), tag("span", remark, class_="faint"))


def _legend(keys: Iterable[tuple[str, str]]) -> Markup:
    return tag("div", (tag("span", tag("i", class_=key), words) for key, words in keys), class_="legend")


def _table(columns: Sequence[str], rows: Iterable[Sequence[str]], figures: Container[str]) -> Markup:
    kinds = ["figure" if name in figures else "words" if name in _WORDY else "" for name in columns]

    def row(element: str, cells: Sequence[str]) -> Markup:
        return tag("tr", (tag(element, cell, class_=kind) for cell, kind in zip(cells, kinds, strict=True)))

    body = tag("tbody", (row("td", cells) for cells in rows))
    return tag("div", tag("table", tag("thead", row("th", columns)), body), class_="scroll")
