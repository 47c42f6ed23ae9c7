"""Gets this process out of its collectives after a failure, and out of the job after a move."""

import functools
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import torch
from torch.distributed import DistBackendError
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torchpass_hpc.comms import devices, errors, gloo, interruptible, nccl
from torchpass_hpc.comms.errors import ABANDONED
from torchpass_hpc.comms.stores import STORES
from torchpass_hpc.data.torch_internals import watch_workers
from torchpass_hpc.guard import open_files
from torchpass_hpc.parallel.ddp import BackwardPasses
from torchpass_hpc.wire import messages as m
from torchpass_hpc.worker.connection import AgentConnection, shorten
from torchpass_hpc.worker.mailbox import Mailbox
from torchpass_hpc.worker.protection import Protection

_POLL_INTERVAL = 1.0
_TIME_TO_PARK = 2.0
_TIME_BETWEEN_STEPS = 10.0
_UNINTERRUPTIBLE = (
    "a failure in the middle of a message may cost its peers their processes too: "
    "torchpass was installed without a C compiler, or does not know this torch's gloo"
)


class CommAborter:
    """Unblocks the script's collectives after a failure, and ends NCCL's communicators before a move.

    The connection's thread calls `obey`, which starts a thread for the abort. The script's calls the rest.
    """

    def __init__(
        self,
        connection: AgentConnection,
        mailbox: Mailbox,
        protection: Protection,
        communicators: Callable[[], list[nccl.Backend]],
    ) -> None:
        self.uses_nccl = False
        self._backward_passes = BackwardPasses()
        self._connection = connection
        self._mailbox = mailbox
        self._protection = protection
        self._communicators = communicators
        self._timeout = connection.welcome.abort_timeout
        self._may_abort = False
        self._devices: list[int] = []
        self._in_step = threading.Event()
        """Set in a step, and while parking. Elsewhere the script would keep what an abort leaves behind."""
        self._has_ended = False
        """Whether the present communicators have been aborted or shut down."""
        self._is_free = threading.Event()
        self._is_free.set()
        self._one_at_a_time = threading.Lock()
        errors.is_aborted = lambda: mailbox.abort is not None
        is_restarting = connection.welcome.origin not in ("fresh", "live")
        STORES.follow(is_restarting, protection.needs_restart, functools.partial(protection.refuse, "store"))

    def before_nccl(self) -> None:
        """Where an abort is ruled out, the stock watchdog stays in charge."""
        if not self.uses_nccl and self._connection.welcome.snapshot_every and not self._protection.obstacle:
            if obstacle := nccl.obstacle_to_abort():
                self._connection.send(m.Notice(f"a failure will mean a warm restart: {obstacle}"))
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
        elif self._connection.welcome.snapshot_every and not self._protection.obstacle:
            if not interruptible.install():
                self._connection.send(m.Notice(_UNINTERRUPTIBLE))
            # The recovery waits for this rank, which need not finish a pass that it is to repeat.
            self._backward_passes.call_during(interruptible.raise_if_given_up)

    def obey(self, order: m.Abort) -> None:
        """The mailbox hears first, so that an aborted collective's output cannot pass for a result."""
        self._is_free = is_free = threading.Event()
        self._mailbox.post(order, [])
        gloo.shut_down_sockets()
        threading.Thread(target=self._free, args=(order, is_free), daemon=True).start()

    def begin_step(self) -> None:
        self._in_step.set()

    def end_step(self) -> None:
        self._in_step.clear()

    def wait_until_free(self) -> None:
        self._in_step.set()
        self._is_free.wait()
        if not self.uses_nccl:
            gloo.wait_until_idle()
        self._in_step.clear()

    def is_step_aborted(self) -> bool:
        """An aborted NCCL collective raises nothing. So a step is over only when the GPU has done it."""
        if self._may_abort and not self._mailbox.abort:
            for device in self._devices:
                torch.cuda.current_stream(device).synchronize()
        self._in_step.clear()  # Before the look at the mailbox, so that no abort can come between the two.
        return self._may_abort and self._mailbox.abort is not None

    def shut_down_communicators(self) -> bool:
        """All ranks, outgoing ones too, do this as a move commits. False if they will not end."""
        return self._end_communicators(nccl.shut_down) or self._end_communicators(nccl.abort)

    def resume(self) -> None:
        self._has_ended = False
        interruptible.resume()

    def _die_with_loader(self, cause: str) -> None:
        """The batches that its worker owed are lost. A new process finds them again from the snapshot."""
        if self._protection.has_snapshots:
            notice = m.Notice(shorten(f"{cause}, so rank {self._connection.welcome.rank} gets a new process"))
            # This may be a signal handler, which must not wait for a lock that its own thread holds.
            telling = threading.Thread(target=self._connection.send, args=(notice,), daemon=True)
            telling.start()
            telling.join(_POLL_INTERVAL)
            os.kill(os.getpid(), signal.SIGKILL)

    def _free(self, order: m.Abort, is_free: threading.Event) -> None:
        with self._one_at_a_time:
            interruptible.give_up()
            if self.uses_nccl and (self._protection.obstacle or not self._may_abort):
                is_free.set()
                time.sleep(_TIME_TO_PARK)
                is_stuck = self._mailbox.abort is order
            elif self.uses_nccl and not self._in_step.wait(_TIME_BETWEEN_STEPS):
                is_stuck = True
            else:
                is_stuck = not self._end_communicators(nccl.abort)
                if not is_stuck:
                    is_free.set()
        if is_stuck:
            self._connection.send(m.Stuck(order.attempt, is_in_collective=True))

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
        if not torch.compiler.is_compiling() and self._mailbox.abort:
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
            if troubled and troubled is not reported and not (self._mailbox.abort or self._has_ended):
                reported, trouble = troubled, nccl.trouble(troubled)
                self._connection.report(
                    "hang" if trouble == "TIMEOUT" else "communication", f"NCCL reports {trouble}"
                )


def exit_without_cleanup() -> NoReturn:
    """Ends a process whose rank lives on elsewhere.

    Unwinding would run the script's `finally` blocks and exit handlers, which save final checkpoints, close
    trackers and call collectives. But what the script has already written must reach its files.
    """
    open_files.flush_all()
    with suppress(Exception):
        # A checkpoint may be half written by a thread or a pool. The agent bounds this wait.
        threading._shutdown()  # type: ignore[attr-defined]
    os._exit(0)
