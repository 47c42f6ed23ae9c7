"""What the user sees: a live bar on a terminal, plain lines anywhere else."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

_STEPS_PER_LINE = 100


class Display:
    def __init__(self) -> None:
        self._console = Console(highlight=False)
        self._bar: Progress | None = None
        self._lines_shown = 0

    def say(self, text: str = "", style: str = "") -> None:
        self._console.print(Text(text, style), soft_wrap=not self._console.is_interactive)

    @contextmanager
    def run(self, title: str, steps: int) -> Iterator[None]:
        self.say()
        self.say(title, "bold")
        self._lines_shown = 0
        if not self._console.is_interactive:
            yield
            return
        columns = (BarColumn(), TextColumn("{task.description}"), TimeElapsedColumn())
        # With no thread of its own, since this process forks while the bar is shown.
        with Progress(*columns, console=self._console, auto_refresh=False) as self._bar:
            self._bar.add_task("starting", total=steps)
            yield

    def progress(self, done: int, total: int, loss: float | None) -> None:
        status = "starting" if loss is None else f"step {done}/{total}  loss {loss:.3f}"
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=done, total=total, description=status)
            self._bar.refresh()
        elif (due := done // _STEPS_PER_LINE + (done > 0) + (done == total)) > self._lines_shown:
            self._lines_shown = due
            self.say(status)
