"""What a check has to say, as JSON and on a terminal."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Literal

from msgspec import Struct
from rich.console import Console
from rich.text import Text

from torchpass_launcher.errors import UsageError
from torchpass_launcher.report.views import terminal
from torchpass_launcher.wording import count, names

Level = Literal["ok", "note", "warning", "error"]

_TITLES = {
    "site": "The site",
    "script": "The batch script",
    "host": "This host",
    "nodes": "The nodes",
    "fixed": "The batch script, once it is patched",
    "unchanged": "The batch script, with nothing to patch",
}
_STYLES = {"ok": "green", "note": "cyan", "warning": "yellow", "error": "bold red"}
_MARGIN = 11


class Finding(Struct, frozen=True):
    """The fields are those of the JSON output."""

    level: Level
    """With an error a job is refused, or dies with a node. With a warning it loses some protection."""
    check: str
    text: str
    fix: str = ""
    line: int | None = None
    """Of the batch script."""
    nodes: tuple[str, ...] = ()


def ok(check: str, text: str, line: int | None = None) -> Finding:
    return Finding("ok", check, text, "", line)


# Each takes the check, the text, the fix, and optionally the line or the nodes.
note = partial(Finding, "note")
warning = partial(Finding, "warning")
error = partial(Finding, "error")


def refusal(check: str, refused: UsageError, line: int | None = None) -> Finding:
    """What the launcher itself would say, which ends with the way out."""
    cause, _, way_out = str(refused).partition(". ")
    return error(check, cause, way_out or "Correct it.", line)


class Display:
    def __init__(self, stderr: bool = False) -> None:
        self._console = Console(highlight=False, stderr=stderr)

    def section(self, name: str, findings: Sequence[Finding]) -> None:
        self._console.print(Text(_TITLES[name], "bold"))
        for finding in findings:
            place = f"line {finding.line}" if finding.line else names(finding.nodes)
            self._row(Text(finding.level, _STYLES[finding.level]), f"{place}: " * bool(place) + finding.text)
            if finding.fix:
                self._row(Text(), f"Fix: {finding.fix}", "dim" if finding.level == "note" else "")
        self._console.print()

    def verdict(self, findings: Sequence[Finding], is_ready: bool) -> None:
        levels = Counter(finding.level for finding in findings)
        counts = f"{count(levels['error'], 'error')}, {count(levels['warning'], 'warning')}"
        self._console.print(Text(f"{'Ready' if is_ready else 'Not ready'}: {counts}.", "bold"))

    def _row(self, label: Text, words: str, style: str = "") -> None:
        """A log keeps each on one line, to be searched."""
        text = terminal.text(words, style)
        width = max(20, self._console.width - _MARGIN)
        for line in text.wrap(self._console, width) if self._console.is_terminal else [text]:
            line.rstrip()
            self._console.print(
                Text.assemble("  ", label, " " * (_MARGIN - 2 - len(label)), line), soft_wrap=True
            )
            label = Text()
