"""Prints with rich, which is never left to read markup or control characters in a text."""

import sys
from collections.abc import Container, Iterable, Sequence

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from torchpass_launcher.wording import printable

_WIDTH_OF_A_FILE = 200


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
    return Text(printable(words).encode(encoding, "backslashreplace").decode(encoding), style)


def table(
    columns: Sequence[str], rows: Iterable[Sequence[str | Text]], figures: Container[str] = ()
) -> Table:
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for name in columns:
        made.add_column(name, justify="right" if name in figures else "left", overflow="fold")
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
