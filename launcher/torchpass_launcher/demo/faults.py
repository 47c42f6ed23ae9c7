"""What the demo does to the running job."""

import os
import signal
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from torchpass_launcher.demo.runs import DemoFailed, ProtectedRun

Event = Mapping[str, Any]


class Fault(Protocol):
    @property
    def closing_event(self) -> str:
        """The event that says it is over, with the `ranks` that got new processes and a `reason`."""

    def command(self, run: ProtectedRun) -> str:
        """What a user would type to do the same."""

    def inject(self, run: ProtectedRun) -> None: ...

    def outcome(self, closing: Event) -> str: ...


@dataclass(frozen=True)
class Migration:
    node: str
    closing_event = "move_finished"

    def command(self, run: ProtectedRun) -> str:
        return f"torchpass migrate {self.node}"

    def inject(self, run: ProtectedRun) -> None:
        process = run.workspace.start("torchpass", ["migrate", self.node, "--job", run.state_dir]).process
        run.wait_for(lambda: process.poll() is not None, f"an answer to `{self.command(run)}`")
        if process.returncode:
            raise DemoFailed(f"`{self.command(run)}` ended with status {process.returncode}")

    def outcome(self, closing: Event) -> str:
        return f"rank {', '.join(map(str, closing['ranks']))} moved {closing['node']} -> {closing['to']}"


@dataclass(frozen=True)
class Kill:
    rank: int
    closing_event = "recovery_finished"

    def command(self, run: ProtectedRun) -> str:
        return f"kill -9 {run.results.pids[self.rank]}  # rank {self.rank}"

    def inject(self, run: ProtectedRun) -> None:
        try:
            os.kill(run.results.pids[self.rank], signal.SIGKILL)
        except ProcessLookupError:
            raise DemoFailed(f"rank {self.rank} had ended before it could be killed") from None

    def outcome(self, closing: Event) -> str:
        return f"rank {self.rank} was killed, and came back by a {closing['rung'].replace('_', ' ')}"


FAULTS: tuple[Fault, ...] = (Migration("n2"), Kill(0))
