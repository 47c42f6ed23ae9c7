"""The library as it runs under an agent: routes the script's calls and the agent's orders."""

import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager
from types import FrameType, TracebackType
from typing import Any

from torchpass_hpc.loop.library_loops import LibraryLoops, StepBlock
from torchpass_hpc.loop.library_search import LibrarySearch
from torchpass_hpc.loop.manual_loop import ManualLoop
from torchpass_hpc.source import user_code
from torchpass_hpc.wire import messages as m
from torchpass_hpc.worker.connection import AgentConnection
from torchpass_hpc.worker.exit_guard import ExitGuard
from torchpass_hpc.worker.held_output import HeldOutput
from torchpass_hpc.worker.rehearsal import Rehearsal
from torchpass_hpc.worker.telemetry import EndingReporter
from torchpass_hpc.worker.trial import Trial
from torchpass_hpc.worker.worker import Worker


class Runtime:
    """What `tp.*` calls under an agent. It owns the worker, the library's loops and any trial.

    The script's thread makes it, and calls all but `_on_order`.
    """

    def __init__(self, connection: AgentConnection, output: HeldOutput | None) -> None:
        self._connection = connection
        self._worker = Worker(connection)
        search = LibrarySearch(self._worker)
        self._manual_loop = ManualLoop(self._worker, search)
        self.loops = LibraryLoops(self._worker, search)
        EndingReporter(connection)
        ExitGuard(connection)
        Rehearsal.start_if_asked(self._worker)
        # After the rank's, so that its hooks come first.
        self._trial = (
            Trial(connection, connection.welcome.trial, output) if connection.welcome.trial else None
        )
        self._is_detached = False
        self._print_exception, sys.excepthook = sys.excepthook, self._on_uncaught
        connection.listen(self._on_order)
        if self._trial:
            self._trial.refuse_if_unguarded()

    @property
    def worker(self) -> Worker:
        return self._worker

    def register(self, parts: Mapping[str, Any]) -> None:
        names = self._worker.registry.add(parts)
        self._worker.audit_due = True
        self._manual_loop.load_if_taking_over(names)

    def claim_loops(self, caller: FrameType) -> bool:
        """The script calls one of the library's loops. False if a loop that was found for it runs already."""
        user_code.claim_caller(caller)
        self._worker.loops_of = self._worker.loops_of or "library"
        return self._worker.loops_of == "library"

    def step(self) -> AbstractContextManager[None]:
        return StepBlock(self._worker, self.loops, self._manual_loop.block)

    def detach(self) -> None:
        """In a forked child, which must not keep the rank's connection open."""
        self._is_detached, Worker.current = True, None
        self._worker.mailbox.unacknowledged = None
        self._connection.close()

    def _on_order(self, order: m.ToWorker, descriptors: list[int]) -> None:
        if self._trial and isinstance(order, m.Admit):
            self._trial.admit()
            return
        if self._trial and isinstance(order, m.Leave):
            self._trial.turn_down()
        self._worker.obey(order, descriptors)

    def _on_uncaught(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        """A peer's failure is not this rank's, so its echo is not printed."""
        worker = self._worker
        is_ours = not (self._is_detached or worker.replacement)
        if is_ours and worker.report_if_fault(error):
            worker.wait_for_restart("the failure met it outside tp.step()")
        worker.watchdog.is_exiting = True
        self._print_exception(kind, error, trace)
