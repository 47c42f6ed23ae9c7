"""`torchpass report --html`: one page with no script, which loads nothing."""

import html
import itertools
import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from torchpass_launcher import wording
from torchpass_launcher.errors import UsageError
from torchpass_launcher.report.node_timeline import Span
from torchpass_launcher.report.record import Record
from torchpass_launcher.report.summary import Figures, InterruptionLine, JobSummary, Summary
from torchpass_launcher.report.views import phrases
from torchpass_launcher.wording import printable

# It follows the reader's choice of light or dark.
STYLE = """
:root {
  color-scheme: light dark;
  --page: #f6f7f9; --card: #fff; --ink: #1b2028; --faint: #596372; --rule: #dfe3e9;
  --blue: #2563c9; --green: #1c7c54; --amber: #a86400; --red: #c62f3e; --grey: #737d8c; --pale: #9fd3bb;
}
@media (prefers-color-scheme: dark) {
  :root {
    --page: #12151a; --card: #1b2028; --ink: #e7eaef; --faint: #9ca6b5; --rule: #323a46;
    --blue: #6aa2ff; --green: #5cc99a; --amber: #f0b04a; --red: #ff7b86; --grey: #8d97a6; --pale: #2f6b52;
  }
}
* { box-sizing: border-box; }
body { margin: 0; background: var(--page); color: var(--ink); font: 15px/1.45 system-ui, sans-serif; }
main { max-width: 1200px; margin: auto; padding: 24px 16px; }
section { background: var(--card); border: 1px solid var(--rule); border-radius: 10px;
  padding: 20px 24px; margin: 16px 0; overflow-wrap: anywhere; }
h1 { font-size: 24px; margin: 0; }
h2 { font-size: 19px; margin: 0 0 4px; }
h3 { font-size: 15px; margin: 26px 0 6px; }
p { margin: 2px 0; }
ul { margin: 6px 0 0; padding-left: 20px; }
.faint, .legend, th { color: var(--faint); font-size: 13px; }
.tiles { display: grid; grid-template-columns: repeat(auto-fit, minmax(220px, 1fr));
  gap: 12px; margin: 16px 0; }
.tiles > div { border: 1px solid var(--rule); border-radius: 8px; padding: 10px 14px; }
.tiles b { display: block; font-size: 26px; font-weight: 600; }
.good { color: var(--green); }
.poor { color: var(--amber); }
.split { display: flex; height: 12px; border-radius: 6px; overflow: hidden; background: var(--rule); }
.split > div, .legend i { background: var(--own); }
.legend { display: flex; flex-wrap: wrap; gap: 2px 18px; margin: 6px 0; }
.legend i { display: inline-block; width: 10px; height: 10px; border-radius: 2px; margin-right: 6px; }
.legend :is(.move, .failure, .cancelled) { border-radius: 50%; }
.useful, .training { --own: var(--blue); }
.repeated, .move { --own: var(--amber); }
.downtime, .failure, .lost { --own: var(--red); }
.protection, .vacated, .cancelled { --own: var(--grey); }
.spare { --own: var(--pale); }
.scroll { overflow-x: auto; }
svg { display: block; width: 100%; min-width: 760px; }
svg text { fill: var(--faint); font-size: 12px; }
svg rect { fill: var(--own); }
.lost, .vacated { opacity: .45; }
.grid { stroke: var(--rule); }
.curve { fill: none; stroke: var(--blue); stroke-width: 2.2; stroke-linejoin: round; pointer-events: none; }
.pause { opacity: .18; }
.mark line { stroke: var(--own); stroke-width: 1.2; }
.mark circle { fill: var(--own); stroke: var(--card); stroke-width: 1.5; }
.mark text { fill: var(--card); font-size: 10px; font-weight: 700; }
table { border-collapse: collapse; width: 100%; font-size: 13px; font-variant-numeric: tabular-nums; }
th, td { padding: 6px 7px; border-bottom: 1px solid var(--rule); text-align: left; vertical-align: top;
  white-space: nowrap; }
th { font-weight: 600; }
.figure { text-align: right; }
.words { white-space: normal; min-width: 200px; }
"""

_MOST_SHOWN = 500
_MARKS = {"move": "announced move", "failure": "failure", "cancelled": "cancelled move"}
_ROLES = {"training": "training", "spare": "spare", "vacated": "vacated or unfit, still held", "lost": "lost"}
_WORDY = ("Cause", "Kinds", "Jobs")

_WIDTH, _LEFT, _RIGHT = 1100, 130, 1070
_TOP, _BOTTOM, _AXIS = 34, 250, 26
_ROW = 22
_BADGE = 9
_TIME_TICKS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200)
_DAY = 86400
_MOST_TICKS = 8
_MOST_ROWS = 32
_LONGEST_NAME = 17


class Markup(str):
    """HTML that was made here. Every other string is text."""

    __slots__ = ()


Content = str | Iterable[str | Iterable[str]]


def tag(name: str, /, *contents: Content, **attributes: str | float) -> Markup:
    """`class_` is class, and `aria_label` is aria-label."""
    written = "".join(
        f' {key.strip("_").replace("_", "-")}="{_value(each)}"' for key, each in attributes.items()
    )
    return Markup(f"<{name}{written}>{''.join(map(_content, contents))}</{name}>")


def _content(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Markup) else html.escape(printable(phrases.bounded(content)))
    return "".join(map(_content, content))


def _value(value: str | float) -> str:
    return html.escape(printable(value)) if isinstance(value, str) else f"{value:.1f}".removesuffix(".0")


_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
    f"<style>{STYLE}</style>"
)


def write(path: Path, summary: Summary, records: Sequence[Record]) -> None:
    page = _render(summary, records)
    try:
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write the page to {path}: {error.strerror}.") from None


def _render(summary: Summary, records: Sequence[Record]) -> str:
    title = f"torchpass report: {wording.names(job.job for job in summary.jobs)}"
    if summary.since is None:
        pairs = zip(summary.jobs, records, strict=True)
        sections = [tag("section", _job(*pair, summary.target)) for pair in pairs]
    else:
        sections = [tag("section", _period(summary))]
    has_totals = summary.since is None and len(records) > 1
    if nodes := phrases.node_rows(summary.failing_nodes)[:_MOST_SHOWN]:
        failing = _table(phrases.NODE_COLUMNS, nodes, ["Failures"])
        sections.insert(0 if has_totals else 1, tag("section", tag("h2", "Nodes that keep failing"), failing))
    if has_totals:
        jobs = _table(phrases.JOB_COLUMNS, map(phrases.job_row, summary.jobs), phrases.JOB_COLUMNS[2:])
        heading = tag("h2", f"All {len(records)} jobs")
        sections.insert(0, tag("section", heading, _figures(summary.totals, summary.target), jobs))
    assumed = tag("ul", (tag("li", each) for each in phrases.assumptions(summary)))
    sections.append(tag("section", tag("h2", "Assumptions"), assumed))
    body = tag("body", tag("main", tag("h1", "torchpass report"), sections))
    return f"<!doctype html>\n{tag('html', tag('head', _HEAD, tag('title', title)), body, lang='en')}\n"


def _period(summary: Summary) -> Iterator[Markup]:
    yield tag("h2", phrases.period(summary))
    yield _figures(summary.totals, summary.target)
    columns = phrases.PERIOD_COLUMNS
    yield _table(columns, phrases.period_rows(summary, _MOST_SHOWN), columns[3:])
    yield tag("p", " ".join(phrases.period_footnotes(summary, _MOST_SHOWN)), class_="faint")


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
    ]
    if figures.has_gpus is not False:
        tiles.append(
            _tile("GPU-hours saved", phrases.gpu_hours(figures.gpu_hours_net), phrases.savings(figures))
        )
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


class Charts:
    """Two drawings on one axis of time: the job's progress, and what each node was to it."""

    def __init__(self, began: float, ended: float, numbered: Sequence[tuple[int, InterruptionLine]]) -> None:
        self._began = began
        self._seconds = max(ended - began, 1.0)
        self._numbered = numbered

    def progress(self, curve: Sequence[tuple[float, int]]) -> Markup:
        steps = [step for _, step in curve] or [0]
        stride = _round_stride((max(steps) - min(steps)) / 5)
        low = min(steps) // stride * stride
        high = max(low + stride, math.ceil(max(steps) / stride) * stride)

        def y(step: int) -> float:
            return _BOTTOM - (step - low) / (high - low) * (_BOTTOM - _TOP)

        parts = list(self._time_axis(_TOP, _BOTTOM))
        for step in range(low, high + 1, stride) if curve else ():
            parts.append(tag("line", x1=_LEFT, x2=_RIGHT, y1=y(step), y2=y(step), class_="grid"))
            parts.append(tag("text", f"{step:,}", x=_LEFT - 10, y=y(step) + 4, text_anchor="end"))
        if not curve:
            middle = (_LEFT + _RIGHT) / 2
            parts.append(tag("text", "The record shows no steps.", x=middle, y=145, text_anchor="middle"))
        points = " ".join(f"{self._x(when):.1f},{y(step):.1f}" for when, step in self._thinned(curve))
        parts += [*self._faults(), tag("polyline", points=points, class_="curve")]
        return _drawing("Steps against time, with each interruption marked", _BOTTOM + _AXIS, parts)

    def timelines(self, spans: Mapping[str, Sequence[Span]]) -> Markup:
        rows = self._rows(spans)
        bottom = len(rows) * _ROW + 4
        parts = list(self._time_axis(0, bottom))
        for number, names in enumerate(rows):
            top = number * _ROW + 4
            label = names[0] if len(names[0]) <= _LONGEST_NAME else "…" + names[0][1 - _LONGEST_NAME :]
            label = f"{len(names):,} nodes" if len(names) > 1 else label
            parts.append(
                tag(
                    "text", label, tag("title", ", ".join(names)), x=_LEFT - 10, y=top + 12, text_anchor="end"
                )
            )
            parts += self._bars(names, spans[names[0]], top)
            struck = (line for _, line in self._numbered if any(name in names for name in line.nodes))
            parts += (self._notch(line, top) for line in struck)
        return _drawing("What each node was to the job, over time", bottom + _AXIS, parts)

    def _x(self, when: float) -> float:
        return _LEFT + min(max((when - self._began) / self._seconds, 0.0), 1.0) * (_RIGHT - _LEFT)

    def _time_axis(self, top: float, bottom: float) -> Iterator[Markup]:
        least = self._seconds / _MOST_TICKS
        stride = next((each for each in _TIME_TICKS if each >= least), _DAY * _round_stride(least / _DAY))
        unit, size = next(
            pair for pair in (("d", _DAY), ("h", 3600), ("min", 60), ("s", 1)) if stride >= pair[1]
        )
        for seconds in range(0, int(self._seconds) + 1, stride):
            x = self._x(self._began + seconds)
            yield tag("line", x1=x, x2=x, y1=top, y2=bottom, class_="grid")
            yield tag("text", f"{seconds // size} {unit}", x=x, y=bottom + 18, text_anchor="middle")

    def _thinned(self, curve: Sequence[tuple[float, int]]) -> Iterator[tuple[float, int]]:
        """Each unit of width keeps its ends and its extremes, so no setback is smoothed away."""
        for _, column in itertools.groupby(curve, lambda point: int(self._x(point[0]))):
            points = list(column)
            extremes = (pick(points, key=lambda point: point[1]) for pick in (min, max))
            yield from sorted({points[0], points[-1], *extremes})

    def _faults(self) -> Iterator[Markup]:
        last_badge = -math.inf
        for number, line in self._numbered:
            x, width = self._x(line.time), self._x(line.time + line.downtime_seconds) - self._x(line.time)
            parts = [
                tag("title", f"{number}. {phrases.cause(line)} ({phrases.rung(line)})"),
                tag("rect", x=x, y=_TOP, width=width, height=_BOTTOM - _TOP, class_="pause"),
                tag("line", x1=x, x2=x, y1=_TOP - 8, y2=_BOTTOM),
            ]
            if x >= last_badge + 2 * _BADGE + 1:
                last_badge = x
                parts.append(tag("circle", cx=x, cy=_TOP - 17, r=_BADGE + (number > 99) * 3))
                parts.append(tag("text", str(number), x=x, y=_TOP - 13, text_anchor="middle"))
            yield tag("g", parts, class_=f"mark {mark_of(line)}")

    def _rows(self, spans: Mapping[str, Sequence[Span]]) -> list[list[str]]:
        """In a large job, the nodes to which nothing has happened share a row."""
        struck = {name for _, line in self._numbered for name in line.nodes}
        rows: dict[object, list[str]] = {}
        for name, own in spans.items():
            is_alone = len(spans) <= _MOST_ROWS or name in struck
            rows.setdefault(name if is_alone else tuple(own), []).append(name)
        return list(rows.values())[:_MOST_SHOWN]

    def _bars(self, names: Sequence[str], spans: Sequence[Span], top: float) -> Iterator[Markup]:
        """One that is too narrow to be seen gives way to its neighbours."""
        drawn_to = -math.inf
        for role, began, ended in spans:
            left, right = self._x(began), self._x(ended)
            if role != "released" and right >= drawn_to + 1:
                drawn_to = right
                words = f"{wording.names(names)}: {role} for {phrases.duration(ended - began)}"
                title = tag("title", f"{words}, from {phrases.moment(began)}")
                yield tag(
                    "rect", title, x=left, y=top, width=max(right - left, 1), height=_ROW - 6, class_=role
                )

    def _notch(self, line: InterruptionLine, top: float) -> Markup:
        dot = tag("circle", cx=self._x(line.time), cy=top + (_ROW - 6) / 2, r=5)
        return tag("g", tag("title", phrases.cause(line)), dot, class_=f"mark {mark_of(line)}")


def mark_of(line: InterruptionLine) -> str:
    return "cancelled" if line.outcome == "cancelled" else "move" if line.is_announced else "failure"


def _round_stride(least: float) -> int:
    power: int = 10 ** math.floor(math.log10(max(least, 1)))
    return next(each * power for each in (1, 2, 5, 10) if each * power >= least)


def _drawing(meaning: str, height: float, parts: Sequence[Markup]) -> Markup:
    svg = tag("svg", parts, viewBox=f"0 0 {_WIDTH} {height}", role="img", aria_label=meaning)
    return tag("div", svg, class_="scroll")
