"""What the demo does to the running job."""

from dataclasses import dataclass
from typing import Protocol

from torchpass_launcher.demo.failure import DemoFailed
from torchpass_launcher.demo.runs import ProtectedRun


class Fault(Protocol):
    @property
    def description(self) -> str: ...

    @property
    def closing_event(self) -> str:
        """The event that says it is over, with the `ranks` that got new processes and a `reason`."""

    def inject(self, run: ProtectedRun) -> None: ...


@dataclass(frozen=True)
class Migration:
    node: str
    closing_event = "move_finished"

    @property
    def description(self) -> str:
        return f"torchpass migrate {self.node}"

    def inject(self, run: ProtectedRun) -> None:
        command = run.workspace.start("torchpass", ["migrate", self.node, "--job", run.state_dir]).process
        run.wait_for(lambda: command.poll() is not None, f"an answer to `{self.description}`")
        if command.returncode:
            raise DemoFailed(f"`{self.description}` ended with status {command.returncode}")


FAULTS: tuple[Fault, ...] = (Migration("n2"),)
