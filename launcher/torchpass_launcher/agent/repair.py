"""Puts back what a running job needs in its state directory, after that was deleted or full."""

import threading
from contextlib import suppress

from torchpass_launcher.assignment import Assignment
from torchpass_launcher.console import Console
from torchpass_launcher.errors import UsageError
from torchpass_launcher.protocol import messages as p
from torchpass_launcher.statedir.launch_dir import Launch
from torchpass_launcher.statedir.run_dir import RunDir


class Repair:
    """Restores the run's secret, its latest claim and the launch's description from memory. Calls block."""

    def __init__(self, assignment: Assignment, run: RunDir, console: Console) -> None:
        self._assignment = assignment
        self._run = run
        self._console = console
        self._launch: Launch | None = None
        self._device: int | None = None
        self._restoring = threading.Lock()

    def remember(self) -> None:
        with suppress(OSError):
            self._device = self._run.path.stat().st_dev
            self._launch = self._assignment.launch_dir.read()

    def restore(self, claim: p.Claim | None = None) -> None:
        """Raises OSError if something is missing and cannot be written."""
        with self._restoring:
            if not self._run.secret():
                self._create_run()
            if claim and not self._run.has_claim(claim.term):
                self._run.claim(claim)
            if self._launch:
                self._assignment.launch_dir.restore(self._launch, self._assignment.requeues)

    def _create_run(self) -> None:
        # In an empty mount point, each node would have a directory of its own, and win its own election.
        if next(path for path in self._run.path.parents if path.exists()).stat().st_dev != self._device:
            raise OSError("its filesystem is no longer mounted")
        try:
            is_first = self._run.create(self._assignment.secret)
        except UsageError as error:
            raise error.__context__ or error from None
        if is_first:
            self._console.say(
                f"the state directory {self._run.state_dir} was deleted, and has been made again. "
                "The job's earlier record and any stored snapshot are lost",
                "warning",
            )
