"""The two runs of the training script, and waiting on them."""

import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import msgspec
import yaml

from torchpass_launcher.config.settings import Settings
from torchpass_launcher.demo.display import Display
from torchpass_launcher.demo.results import Results
from torchpass_launcher.demo.workspace import Program, Workspace
from torchpass_launcher.statedir.event_log import read_events

Found = TypeVar("Found")

NODES = 2

_POLL_INTERVAL = 0.1
_PATIENCE = 600.0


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
