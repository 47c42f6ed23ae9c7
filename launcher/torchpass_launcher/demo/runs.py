"""The two runs of the training script, in a scratch directory, and waiting on them."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import msgspec
import psutil
import yaml
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from torchpass_launcher import reaping
from torchpass_launcher.config.settings import Settings
from torchpass_launcher.demo.results import Results
from torchpass_launcher.statedir.event_log import read_events

_MODULES = {
    "torchpass": "torchpass_launcher.cli.main",
    "torchpass-run": "torchpass_launcher.launch.main",
    "torchrun": "torch.distributed.run",
}
_FOREIGN_VARIABLES = (
    "SLURM",
    "PET_",
    "TORCHPASS_",
    "TORCHELASTIC_",
    "TORCH_",
    "GLOO_",
    "NCCL_",
    "PYTHON_EXEC",
)
_OWN_VARIABLES = {
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    # The order of a sum, and so its last bit, depends on the number of threads.
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    # Or torchrun opens a store for its workers on every interface.
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
}
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

_STEPS_PER_LINE = 100
Found = TypeVar("Found")

NODES = 2

_POLL_INTERVAL = 0.1
_PATIENCE = 600.0


@dataclass(frozen=True)
class Program:
    name: str
    process: subprocess.Popen[bytes]
    log: Path

    @property
    def output(self) -> str:
        return self.log.read_text(errors="replace").strip()


class Workspace:
    """Runs programs apart from the user's settings, jobs and GPUs."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.programs: list[Program] = []

    def start(self, name: str, arguments: Sequence[object]) -> Program:
        """Runs the command of that name from this Python, whatever PATH would find."""
        entry_point = f"import sys; from {_MODULES[name]} import main; sys.exit(main())"
        log, parent = self.directory / f"{len(self.programs)}-{name}.log", os.getpid()
        with open(log, "wb") as output:
            process = subprocess.Popen(
                [sys.executable, "-c", entry_point, *map(str, arguments)],
                cwd=self.directory,
                env=self._environment(),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=lambda: reaping.die_with_parent(signal.SIGTERM, parent),
            )
        self.programs.append(Program(name, process, log))
        return self.programs[-1]

    def _environment(self) -> dict[str, str]:
        kept = {name: value for name, value in os.environ.items() if not name.startswith(_FOREIGN_VARIABLES)}
        # Unguarded, so that a step that runs twice shows in the results.
        folders = ("TMPDIR", "XDG_STATE_HOME", "TORCHPASS_UNGUARDED")
        return kept | _OWN_VARIABLES | dict.fromkeys(folders, str(self.directory))


@contextmanager
def open_workspace() -> Iterator[Workspace]:
    """Leaves no process and no file behind, however the block ends."""
    # A shell makes the reader of `> >(tee log)` a child of this process.
    inherited = {child.pid for child in psutil.Process().children(recursive=True)}
    reaping.become_subreaper()
    for signum in _STOP_SIGNALS:
        if signal.getsignal(signum) != signal.SIG_IGN:
            signal.signal(signum, _stop)
    with tempfile.TemporaryDirectory(prefix="torchpass-demo-") as directory:
        try:
            yield Workspace(Path(directory))
        finally:
            reaping.kill_descendants(keep=inherited)


def _stop(signum: int, _frame: object) -> NoReturn:
    for each in _STOP_SIGNALS:
        signal.signal(each, signal.SIG_IGN)  # A second Ctrl-C must not cut the cleaning short.
    sys.exit(128 + signum)


class Display:
    """What the user sees: a live bar on a terminal, plain lines anywhere else."""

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


class DemoFailed(Exception):
    """It cannot get as far as a comparison. The text is one line that says why."""


class Run:
    """One launcher that trains for `steps` steps."""

    launcher: Program

    def __init__(self, workspace: Workspace, display: Display, name: str, steps: int) -> None:
        self.workspace = workspace
        self.steps = steps
        self.directory = workspace.directory / name
        self.directory.mkdir()
        self.results = Results(self.directory, NODES)
        self._display = display

    def wait_for(self, look: Callable[[], Found | None], what: str) -> Found:
        """Keeps the progress shown until `look` finds something."""
        deadline = time.monotonic() + _PATIENCE
        while True:
            # Asked first, so that all it wrote before it ended is still read.
            status = self.launcher.process.poll()
            self._follow()
            if found := look():
                return found
            if status is not None:
                raise DemoFailed(f"{self.launcher.name} ended with status {status} before {what}")
            if time.monotonic() > deadline:
                raise DemoFailed(f"waited {_PATIENCE:g} s in vain for {what}")
            time.sleep(_POLL_INTERVAL)

    def wait_for_steps(self, count: int) -> None:
        """Each step has a deadline of its own, so a slow machine is not taken for a stuck one."""
        while (done := self.results.steps_done) < count:
            self.wait_for(lambda: self.results.steps_done > done, f"step {done}")

    def finish(self) -> Results:
        self.wait_for_steps(self.steps)
        self.wait_for(lambda: self.launcher.process.returncode == 0, "the end of the run")
        return self.results

    def _follow(self) -> None:
        self.results.read_on()
        done = self.results.steps_done
        self._display.progress(done, max(self.steps, done), self.results.latest_loss)

    def _script_arguments(self) -> list[object]:
        return ["--out", self.directory, "--steps", self.steps]


class ProtectedRun(Run):
    """Under torchpass-run. It trains on until `finish` is called, so no fault can come too late."""

    def __init__(
        self, workspace: Workspace, display: Display, script: Sequence[str], steps: int, spares: int
    ) -> None:
        super().__init__(workspace, display, "protected", steps)
        self.state_dir = self.directory / "state"
        self._go_on = self.directory / "go-on"
        self._go_on.touch()
        # The site's own settings are meant for its compute nodes.
        defaults = self.directory / "defaults.yaml"
        defaults.write_text(yaml.safe_dump(msgspec.to_builtins(Settings())))
        layout = ["--standalone", "--nnodes", NODES, "--spares", spares]
        layout += ["--snapshot-every", 1]  # The demo is over in less than the default's interval.
        options = [*layout, "--state-dir", self.state_dir, "--site-config", defaults]
        self.launcher = workspace.start(
            "torchpass-run", [*options, *script, *self._script_arguments(), "--go-on-while", self._go_on]
        )

    def events(self, name: str) -> list[dict[str, Any]]:
        return [event for event in read_events(self.state_dir) if event["event"] == name]

    def finish(self) -> Results:
        self._go_on.unlink()
        return super().finish()


class PlainRun(Run):
    """Under torchrun. Its processes meet through files, because torch's store listens on every interface."""

    def __init__(self, workspace: Workspace, display: Display, script: Sequence[str], steps: int) -> None:
        super().__init__(workspace, display, "plain", steps)
        meeting = ["--rdzv-backend", "c10d", "--rdzv-conf", "store_type=file", "--local-addr", "127.0.0.1"]
        options = ["--nproc-per-node", NODES, *meeting, "--rdzv-endpoint", self.directory / "rendezvous"]
        store = f"file://{self.directory / 'store'}"
        self.launcher = workspace.start(
            "torchrun", [*options, *script, *self._script_arguments(), "--init-method", store]
        )
