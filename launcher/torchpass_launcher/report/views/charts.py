"""The page's two drawings, on one axis of time: the job's progress, and what each node was to it."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from torchpass_launcher import wording
from torchpass_launcher.report.node_timeline import Span
from torchpass_launcher.report.summary import InterruptionLine
from torchpass_launcher.report.views import phrases
from torchpass_launcher.report.views.markup import Markup, tag

_WIDTH, _LEFT, _RIGHT = 1100, 130, 1070
_TOP, _BOTTOM, _AXIS = 34, 250, 26
_ROW = 22
_BADGE = 9
_TIME_TICKS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200)
_DAY = 86400
_MOST_TICKS = 8
_MOST_LISTED = 32
_LONGEST_NAME = 17


class Charts:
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
            is_alone = len(spans) <= _MOST_LISTED or name in struck
            rows.setdefault(name if is_alone else tuple(own), []).append(name)
        return list(rows.values())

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
