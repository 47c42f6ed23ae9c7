"""A rank's part in `torchpass verify`: reports its state, meets the fault at its step, and ends the run."""

import atexit
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from typing import Literal, NoReturn

import msgspec
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from torchpass_hpc.guard import open_files
from torchpass_hpc.patching import patch_before
from torchpass_hpc.search.graph.process_local import ProcessFacts
from torchpass_hpc.source import user_code
from torchpass_hpc.wire import messages as m
from torchpass_hpc.wire.rehearsal import BATCH, LOSS, MODEL_INPUT, VARIABLE, Folder, Plan, Report
from torchpass_hpc.worker.named_state import NamedState, checksum
from torchpass_hpc.worker.worker import Worker

_POLL_INTERVAL = 0.02
_PATIENCE_AT_END = 120.0
"""For the other ranks, which need not all count the same steps."""
_MOST_STEPS_WITHOUT_LOOP = 32


class Rehearsal:
    """Called on the script's thread. `torchpass verify` ends the run if one of its waits lasts too long."""

    @classmethod
    def start_if_asked(cls, worker: Worker) -> None:
        if path := os.environ.get(VARIABLE):
            worker.observer = cls(worker, Folder(path))

    def __init__(self, worker: Worker, folder: Folder) -> None:
        self._worker, self._folder = worker, folder
        self._plan = msgspec.json.decode(folder.plan.read_bytes(), type=Plan)
        self._welcome = worker.connection.welcome
        self._pid = os.getpid()
        self._name = ""
        self._facts: ProcessFacts | None = None
        self._trained: dict[str, torch.Tensor] = {}
        self._in_step: dict[str, str] = {}
        self._reported: int | None = None
        self._restored: m.SnapshotId | None = None
        self._steps_without_loop = 0
        self._has_waited = False
        self._is_after_fault = folder.has("struck")
        self._since = (time.monotonic(), 0.0)
        """The time and the cost of protection at the latest report."""
        register_optimizer_step_post_hook(self._after_optimizer)
        atexit.register(self._at_exit)
        self._thread, self._read_at = threading.get_ident(), ""
        for name in ("recv", "recv_into", "recvfrom"):
            patch_before(socket.socket, name, self._before_receiving)

    def reach(self, mark: m.SnapshotId, is_safe: bool) -> None:
        """At a boundary, before its snapshot."""
        is_accumulating = not is_safe and mark.finished == self._reported
        which = f" of iteration {mark.step - 1}" if is_accumulating else ""
        for what in (BATCH, MODEL_INPUT, LOSS):
            if (found := self._worker.step_digests.checksum_of(what)) is not None:
                self._in_step[what + which] = f"checksum {found:016x}"
        if is_accumulating:
            return
        began = time.monotonic()
        self._report_state("reached", mark)
        self._worker.progress.seconds_at_boundaries -= time.monotonic() - began
        self._since = (time.monotonic(), self._protection_seconds() + time.monotonic() - began)
        self._strike_if_due(mark.finished)
        if mark.finished >= self._plan.steps:
            self._end()

    def note_restored(self, mark: m.SnapshotId) -> None:
        """It is reported as the step begins, so that the job's pause is not the longer for it."""
        self._in_step, self._restored = {}, mark

    def enter_step(self) -> None:
        """The fault's step waits until the job is protected, or until a move or a snapshot is agreed on."""
        worker, plan, restored, self._restored = self._worker, self._plan, self._restored, None
        if restored:
            self._report_state("restored", restored)
        if plan.fault == "none" or self._has_waited or worker.optimizers.finished < plan.fault_step:
            return
        self._has_waited = True
        if not self._welcome.rank:
            self._folder.mark("held")
        mailbox = worker.mailbox
        _wait_until(lambda: self._folder.has("go") or mailbox.is_stop_coming or bool(mailbox.abort))

    def _strike_if_due(self, finished: int) -> None:
        """After the step and before its snapshot, so that there is something to redo."""
        plan, rank, nproc = self._plan, self._welcome.rank, self._welcome.nproc
        if self._is_after_fault or finished <= plan.fault_step:
            return
        if plan.fault in ("kill", "lose_node") and rank == plan.nodes * nproc - 1:
            self._folder.mark("struck")
            if plan.fault == "lose_node":
                os.kill(self._worker.connection.agent_pid, signal.SIGKILL)
            os.kill(self._pid, signal.SIGKILL)
        if (
            plan.fault == "stop"
            and finished >= plan.fault_step + 2
            and not self._worker.mailbox.is_stop_coming
        ):
            _wait_until(lambda: self._folder.has("struck"))
            os._exit(1)

    def _end(self) -> NoReturn:
        """Runs no more of the script, which would take the training for finished, or for failed."""
        mailbox, deadline = self._worker.mailbox, time.monotonic() + _PATIENCE_AT_END
        self._worker.writes.wait(lambda: bool(mailbox.abort))
        open_files.flush_all()
        mailbox.check()
        self._write(Report("final", self._worker.optimizers.finished))
        _wait_until(lambda: self._folder.has("end") or bool(mailbox.abort) or time.monotonic() > deadline)
        mailbox.check()
        os._exit(0)

    def _at_exit(self) -> None:
        """The script has ended by itself. No boundary need follow its last step."""
        if os.getpid() == self._pid:
            training = {name: checksum(each) for name, each in self._trained.items()}
            self._trained = {}
            self._write(Report("final", self._worker.optimizers.finished, training=training))

    def _after_optimizer(self, *_: object) -> None:
        """Without a boundary, nothing else would end the run."""
        if not torch.compiler.is_compiling() and self._reported is None and not self._worker.replacement:
            self._steps_without_loop += not self._worker.optimizers.is_ignoring
            if self._steps_without_loop == _MOST_STEPS_WITHOUT_LOOP:
                self._write(Report("no_loop", 0, refusal=self._worker.protection.refusal))

    def _before_receiving(self) -> None:
        """On a GPU it would prove nothing, since a kernel may be what makes a step differ."""
        is_scripts = threading.get_ident() == self._thread and not torch.cuda.is_initialized()
        if is_scripts and (frame := user_code.own_caller()):
            self._read_at = f"{os.path.basename(frame.f_code.co_filename)} line {frame.f_lineno}"

    def _protection_seconds(self) -> float:
        return self._worker.progress.seconds_at_boundaries + self._worker.snapshotter.seconds_waited

    def _report_state(self, kind: Literal["reached", "restored"], mark: m.SnapshotId) -> None:
        worker, (then, cost) = self._worker, self._since
        seconds, cost = time.monotonic() - then, self._protection_seconds() - cost
        self._facts = self._facts or ProcessFacts()
        state = NamedState(self._facts)
        models = enumerate(worker.state.modules().values())
        unnamed: dict[str, object] = {f"<model {number}>": each for number, each in models}
        unnamed |= {f"<optimizer {number}>": each for number, each in worker.optimizers.from_setup().items()}
        with worker.state.without_side_effects(is_audited=True):
            state.read(worker.search.scopes(), unnamed)
            training = self._in_step | {name: checksum(each) for name, each in state.trained.items()}
        self._trained, self._in_step, self._reported = state.trained, {}, mark.finished
        values, self._read_at = (training, state.variables, state.temporaries, self._read_at), ""
        self._write(
            Report(kind, mark.finished, mark.boundary, *values, worker.protection.refusal, seconds, cost)
        )

    def _write(self, report: Report) -> None:
        reports, prefix = self._folder.reports, f"{self._welcome.rank}."
        self._name = self._name or f"{prefix}{sum(each.startswith(prefix) for each in os.listdir(reports))}"
        with open(reports / self._name, "ab") as file:
            file.write(msgspec.json.encode(report) + b"\n")


def _wait_until(condition: Callable[[], bool]) -> None:
    while not condition():
        time.sleep(_POLL_INTERVAL)
