"""Gets this process out of its collectives after a failure, and ends its communicators before a move."""

import functools
import os
import signal
import threading
import time
from collections.abc import Callable

import torch
from torch.distributed import DistBackendError
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torchpass_hpc.comms import devices, errors, intercept, nccl, severing
from torchpass_hpc.comms.abandoning import Abandoning
from torchpass_hpc.comms.errors import ABANDONED
from torchpass_hpc.comms.stores import STORES
from torchpass_hpc.loop.agent_link import AgentLink, shorten
from torchpass_hpc.loop.coverage import Coverage
from torchpass_hpc.loop.data.dead_workers import watch_workers
from torchpass_hpc.loop.gate import Gate
from torchpass_hpc.parallel.backward_passes import BackwardPasses
from torchpass_hpc.wire import messages as m

_POLL_INTERVAL = 1.0
_TIME_TO_PARK = 2.0
_TIME_BETWEEN_STEPS = 10.0


class Freeing:
    def __init__(
        self, link: AgentLink, gate: Gate, coverage: Coverage, communicators: Callable[[], list[nccl.Backend]]
    ) -> None:
        self.abandoning = Abandoning()
        self.uses_nccl = False
        self._backward_passes = BackwardPasses()
        self._link = link
        self._gate = gate
        self._coverage = coverage
        self._communicators = communicators
        self._timeout = link.welcome.abort_timeout
        self._may_abort = False
        self._devices: list[int] = []
        self.is_covered = threading.Event()
        """Set in a step, and while parking. Elsewhere the script would keep what an abort leaves behind."""
        self._has_ended = False
        """Whether the present communicators have been aborted or shut down."""
        self._is_free = threading.Event()
        self._is_free.set()
        self._one_at_a_time = threading.Lock()
        errors.is_aborted = lambda: gate.abort is not None
        is_restarting = link.welcome.origin not in ("fresh", "live")
        STORES.follow(is_restarting, coverage.needs_restart, functools.partial(coverage.refuse, "store"))

    def before_nccl(self) -> None:
        """Where an abort is ruled out, the stock watchdog stays in charge."""
        if not self.uses_nccl and self._link.welcome.snapshot_every and not self._coverage.obstacle:
            if obstacle := nccl.obstacle_to_abort():
                self._link.send(m.Notice(f"a failure will mean a warm restart: {obstacle}"))
            else:
                self._may_abort = True
                register_optimizer_step_pre_hook(lambda *_: self._refuse_garbage())
                threading.Thread(target=self._watch_communicators, daemon=True).start()
        self.uses_nccl = True
        if self._may_abort:
            nccl.make_watchdog_lenient()

    def end_setup(self) -> None:
        watch_workers(self._die_with_loader)
        if self.uses_nccl:
            self._devices = devices.in_use()
        elif self._link.welcome.snapshot_every and not self._coverage.obstacle:
            intercept.push(self.abandoning, is_last_resort=True)
            # The recovery waits for this rank, which need not finish a pass that it is to repeat.
            self._backward_passes.call_during(self.abandoning.raise_if_given_up)

    def obey(self, order: m.Abort) -> None:
        """The gate hears first, so that nothing that an aborted collective returns can pass for a result."""
        self._is_free = is_free = threading.Event()
        self._gate.post(order, [])
        severing.sever()
        threading.Thread(target=self._free, args=(order, is_free), daemon=True).start()

    def wait_until_free(self) -> None:
        self.is_covered.set()
        self._is_free.wait()
        self.is_covered.clear()

    def is_step_spoilt(self) -> bool:
        """An aborted NCCL collective raises nothing. So a step is over only when the GPU has done it."""
        if self._may_abort and not self._gate.abort:
            for device in self._devices:
                torch.cuda.current_stream(device).synchronize()
        self.is_covered.clear()  # Before the look at the gate, so that no abort can come between the two.
        return self._may_abort and self._gate.abort is not None

    def disband(self) -> bool:
        """All ranks, a leaver too, do this as a move commits. False if the communicators will not end."""
        return self._end_communicators(nccl.shut_down) or self._end_communicators(nccl.abort)

    def resume(self, old_backends: list[nccl.Backend]) -> None:
        self._has_ended = False
        self.abandoning.resume(old_backends)

    def _die_with_loader(self, cause: str) -> None:
        """The batches that its worker owed are lost. A new process finds them again from the snapshot."""
        if self._coverage.has_snapshots:
            notice = m.Notice(shorten(f"{cause}, so rank {self._link.welcome.rank} gets a new process"))
            # This may be a signal handler, which must not wait for a lock that its own thread holds.
            telling = threading.Thread(target=self._link.send, args=(notice,), daemon=True)
            telling.start()
            telling.join(_POLL_INTERVAL)
            os.kill(os.getpid(), signal.SIGKILL)

    def _free(self, order: m.Abort, is_free: threading.Event) -> None:
        with self._one_at_a_time:
            self.abandoning.give_up()
            if self.uses_nccl and (self._coverage.obstacle or not self._may_abort):
                is_free.set()
                time.sleep(_TIME_TO_PARK)
                is_stuck = self._gate.abort is order
            elif self.uses_nccl and not self.is_covered.wait(_TIME_BETWEEN_STEPS):
                is_stuck = True
            else:
                is_stuck = not self._end_communicators(nccl.abort)
                if not is_stuck:
                    is_free.set()
        if is_stuck:
            self._link.send(m.Stuck(order.attempt, is_in_collective=True))

    @property
    def obstacle(self) -> str:
        """Why this process cannot go on after a failure."""
        return "its NCCL communicators cannot be aborted" if self.uses_nccl and not self._may_abort else ""

    def _end_communicators(self, end: Callable[[list[nccl.Backend]], None]) -> bool:
        """Either way of ending them can hang, so it gets a thread and a deadline."""

        def run() -> None:
            used = self._devices or devices.in_use()
            torch.cuda.set_device(used[0])
            end(self._communicators())
            for device in used:
                torch.cuda.synchronize(device)
            self._has_ended = True

        if self.uses_nccl and not self._has_ended:
            thread = threading.Thread(target=run, daemon=True)
            thread.start()
            thread.join(self._timeout)
        return self._has_ended or not self.uses_nccl

    def _refuse_garbage(self) -> None:
        if not torch.compiler.is_compiling() and self._gate.abort:
            raise DistBackendError(ABANDONED)

    def _watch_communicators(self) -> None:
        """The lenient watchdog only notes an error, and the script would wait for ever."""
        reported = None
        while True:
            time.sleep(_POLL_INTERVAL)
            try:
                troubled = next((each for each in self._communicators() if nccl.trouble(each)), None)
            except RuntimeError:  # A group is between its old backend and its new one.
                continue
            if troubled and troubled is not reported and not (self._gate.abort or self._has_ended):
                reported, trouble = troubled, nccl.trouble(troubled)
                self._link.report(
                    "hang" if trouble == "TIMEOUT" else "communication", f"NCCL reports {trouble}"
                )
