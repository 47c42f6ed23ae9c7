"""Findings, for the terminal."""

from collections import Counter
from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from torchpass_launcher.doctor.findings import Finding
from torchpass_launcher.report.views import terminal
from torchpass_launcher.wording import count, names

_TITLES = {"site": "The site", "script": "The batch script", "host": "This host", "nodes": "The nodes"}
_STYLES = {"ok": "green", "note": "cyan", "warning": "yellow", "error": "bold red"}
_MARGIN = 11


class Display:
    def __init__(self) -> None:
        self._console = Console(highlight=False)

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
