"""Gets this process out of its collectives after a failure, and out of the job after a move."""

import atexit
import functools
import math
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
from torchpass_hpc.worker.fence import ScriptFence
from torchpass_hpc.worker.mailbox import Mailbox
from torchpass_hpc.worker.protection import Protection
from torchpass_hpc.worker.watchdog import HangWatchdog

_POLL_INTERVAL = 1.0
_FENCE_INTERVAL = 0.02
_TIME_TO_PARK = 2.0
_TIME_BETWEEN_STEPS = 10.0
_UNINTERRUPTIBLE = (
    "a failure in the middle of a message may cost its peers their processes too: "
    "torchpass was installed without a C compiler, or does not know this torch's gloo"
)


class CommAborter:
    """Unblocks the script's collectives after a failure, and ends NCCL's communicators before a move.

    Gloo's collectives raise when they are cut off, so that is done at once. NCCL's end with garbage, so the
    rank first fences its script, and aborts only when the coordinator has heard the same from all others.

    The connection's thread calls `obey`, which starts a thread for the abort, and `allow`. The script's
    thread calls the rest.
    """

    def __init__(
        self,
        connection: AgentConnection,
        mailbox: Mailbox,
        protection: Protection,
        watchdog: HangWatchdog,
        communicators: Callable[[], list[nccl.Backend]],
        may_donate: Callable[[], bool],
        has_busy_threads: Callable[[], bool],
    ) -> None:
        self.uses_nccl = False
        self._backward_passes = BackwardPasses()
        self._connection = connection
        self._mailbox = mailbox
        self._protection = protection
        self._watchdog = watchdog
        self._communicators = communicators
        self._may_donate = may_donate
        self._has_busy_threads = has_busy_threads
        self._timeout = connection.welcome.abort_timeout
        self._may_abort = False
        self._devices: list[int] = []
        self._fence = ScriptFence()
        self._has_ended = False
        """Whether the present communicators have been aborted or shut down."""
        self._will_not_end = False
        """Their GPU has failed, or a call that has hung holds their lock."""
        self._is_switching = False
        """Some groups may still have their old backends, with the errors of the last failure."""
        self._is_connecting = False
        """From a commit until the first step is over. NCCL may connect at a group's first collective."""
        self._reported: nccl.Backend | None = None
        self._order: m.Abort | None = None
        """The latest, until training goes on."""
        self._allowed = -1
        """The latest attempt in which all ranks have been fenced."""
        self._changed = threading.Condition()
        self._is_free = threading.Event()
        self._is_free.set()
        self._one_at_a_time = threading.Lock()
        self._watcher = threading.Thread(target=self._watch_communicators, daemon=True)
        self._is_exiting = threading.Event()
        atexit.register(self._stop_watching)
        errors.is_aborted = lambda: mailbox.abort is not None
        mailbox.has_comm_error = self.has_comm_error
        is_restarting = connection.welcome.origin not in ("fresh", "live")
        STORES.follow(is_restarting, protection.needs_restart, functools.partial(protection.refuse, "store"))

    def before_nccl(self, is_tracked: bool) -> None:
        """While there are snapshots, torch's watchdog must never abort, whichever rung will follow."""
        has_snapshots = bool(self._connection.welcome.snapshot_every)
        if has_snapshots and not self.uses_nccl:
            self._watcher.start()
            if not self._protection.obstacle:
                self._prepare_to_abort()
        self.uses_nccl = True
        if has_snapshots and not self._connection.is_dormant:
            if is_tracked:
                nccl.make_watchdog_lenient()
            else:
                nccl.make_watchdog_end_the_process()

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
        with self._changed:
            self._order = order
            self._is_free.clear()
            self._changed.notify_all()
        self._mailbox.post(order, [])
        gloo.shut_down_sockets()
        threading.Thread(target=self._free, args=(order,), daemon=True).start()

    def allow(self, order: m.AbortCommunicators) -> None:
        with self._changed:
            self._allowed = order.attempt
            self._changed.notify_all()

    @property
    def is_fenced(self) -> bool:
        return self._fence.is_closed

    @property
    def obstacle(self) -> str:
        """Why this process cannot go on after a failure."""
        return "its NCCL communicators cannot be aborted" if self.uses_nccl and not self._will_abort else ""

    @property
    def _will_abort(self) -> bool:
        """The script may have ruled a live swap out since it made its first group."""
        return self._may_abort and not self._protection.obstacle

    def begin_step(self) -> None:
        self._fence.stage = "step"

    def end_step(self) -> None:
        self._fence.stage, self._is_connecting = "outside", False

    def wait_until_free(self) -> None:
        self._fence.stage = "waiting"
        self._is_free.wait()
        if not self.uses_nccl:
            gloo.wait_until_idle()

    def before_restore(self) -> None:
        self._fence.stage = "outside"
        self._fence.open()

    def is_step_aborted(self) -> bool:
        """An aborted NCCL collective raises nothing. So a step is over only when the GPU has done it."""
        if self._may_abort and not self._mailbox.abort:
            self._fence.stage = "waiting"
            self._wait_for_gpu()
        # Before the look at the mailbox, so that the fence cannot close between the two.
        self._fence.stage = "outside"
        return (self._may_abort and self._mailbox.abort is not None) or self.has_comm_error()

    def has_comm_error(self) -> bool:
        """On any thread, and reports it. torch notes an error before it aborts for any reason of its own."""
        if not self.uses_nccl or self._has_ended or self._is_switching:
            return False
        try:
            troubled = next((each for each in self._communicators() if nccl.trouble(each)), None)
        except RuntimeError:  # A group is between its old backend and its new one.
            return False
        if troubled and troubled is not self._reported and not self._order:
            self._reported, trouble = troubled, nccl.trouble(troubled)
            self._connection.report(
                "hang" if trouble == "TIMEOUT" else "communication", f"NCCL reports {trouble}"
            )
        return troubled is not None

    def note_device_fault(self) -> None:
        """The process will be replaced, and the recovery need not wait for an abort on a failed GPU."""
        self._will_not_end = self.uses_nccl

    def shut_down_communicators(self) -> bool:
        """All ranks, outgoing ones too, do this as a move commits. False if they will not end."""
        return self._end_communicators(nccl.shut_down)

    def before_connecting(self) -> None:
        with self._changed:
            if self._is_free.is_set() and not self._mailbox.abort:
                self._order = None
        self._is_switching, self._is_connecting, self._has_ended = True, self.uses_nccl, False

    def resume(self) -> None:
        self._reported, self._is_switching = None, False
        interruptible.resume()

    def _prepare_to_abort(self) -> None:
        if obstacle := nccl.obstacle_to_abort():
            self._connection.send(m.Notice(f"a failure will mean a warm restart: {obstacle}"))
        else:
            self._may_abort = True
            self._fence.install()
            register_optimizer_step_pre_hook(lambda *_: self._refuse_garbage())

    def _die_with_loader(self, cause: str) -> None:
        """The batches that its worker owed are lost. A new process finds them again from the snapshot."""
        if self._protection.has_snapshots:
            notice = m.Notice(shorten(f"{cause}, so rank {self._connection.welcome.rank} gets a new process"))
            # This may be a signal handler, which must not wait for a lock that its own thread holds.
            telling = threading.Thread(target=self._connection.send, args=(notice,), daemon=True)
            telling.start()
            telling.join(_POLL_INTERVAL)
            os.kill(os.getpid(), signal.SIGKILL)

    def _free(self, order: m.Abort) -> None:
        with self._one_at_a_time:
            interruptible.give_up()
            if self.uses_nccl and self._will_abort:
                stuck = self._close_fence(order) or self._abort(order)
            else:
                self._is_free.set()
                self._watchdog.follow(order)
                stuck = None
                if self.uses_nccl:  # All ranks will restart, and this one's GPU may never come free.
                    time.sleep(_TIME_TO_PARK)
                    stuck = m.Stuck(order.attempt, True) if self._mailbox.abort is order else None
        if stuck:
            self._connection.send(stuck)

    def _close_fence(self, order: m.Abort) -> m.Stuck | None:
        """Outside a step nothing can take the script back, so it has to get to its next boundary."""
        fence, began = self._fence, time.monotonic()
        moved = began
        # A thread may be about to write down what it reads from the GPU.
        while self._order is order and not (fence.try_to_close() and not self._has_busy_threads()):
            is_blocked = fence.is_closed or fence.is_blocked()
            now = time.monotonic()
            moved = moved if is_blocked and not fence.is_closed else now
            if now > min(moved + _TIME_BETWEEN_STEPS, began + self._watchdog.patience(order)):
                return m.Stuck(order.attempt, is_in_collective=is_blocked)
            time.sleep(_FENCE_INTERVAL)
        return None

    def _abort(self, order: m.Abort) -> m.Stuck | None:
        """A later order takes over from this one."""
        if self._order is order and not (self._has_ended or self._will_not_end):
            self._connection.send(m.ReadyToAbort(order.attempt))
            with self._changed:
                self._changed.wait_for(lambda: self._allowed == order.attempt or self._order is not order)
        if self._order is not order:
            return None
        if not self._end_communicators(nccl.abort):
            return m.Stuck(order.attempt, is_in_collective=True)
        self._is_free.set()
        # The rest of a backward pass may be long. A communicator that was still connecting never returns.
        deadline = time.monotonic() + max(self._timeout, self._watchdog.long_step)
        while self._mailbox.abort is order:
            if time.monotonic() > deadline:
                return m.Stuck(order.attempt, is_in_collective=True)
            time.sleep(_FENCE_INTERVAL)
        return None

    def _end_communicators(self, end: Callable[[list[nccl.Backend]], None]) -> bool:
        """Either way of ending them can hang, so it gets a thread and a deadline."""

        def run() -> None:
            used = self._devices or devices.in_use()
            with suppress(RuntimeError):  # Its GPU has failed, perhaps over an index that was garbage.
                torch.cuda.set_device(used[0])
                end(self._communicators())
                for device in used:
                    torch.cuda.synchronize(device)
                self._has_ended = True

        if self.uses_nccl and not (self._has_ended or self._will_not_end):
            thread = threading.Thread(target=run, daemon=True)
            thread.start()
            thread.join(self._timeout)
            self._will_not_end = not self._has_ended
        return not self._will_not_end

    def _wait_for_gpu(self) -> None:
        for device in self._devices:
            torch.cuda.current_stream(device).synchronize()

    def _refuse_garbage(self) -> None:
        """Weights that may be donated must not be queued for an update until their gradients are final.

        Any others are overwritten by the restore before the script can read them, so the CPU may run ahead.
        """
        if torch.compiler.is_compiling():
            return
        if is_waiting := self._may_donate() and not self._mailbox.abort:
            self._wait_for_gpu()
        if self._mailbox.abort or (is_waiting and self.has_comm_error()):
            raise DistBackendError(ABANDONED)

    def _watch_communicators(self) -> None:
        """The lenient watchdog only notes an error, and knows nothing of a communicator that connects."""
        place, since = None, time.monotonic()
        while not self._is_exiting.wait(_POLL_INTERVAL):
            self.has_comm_error()
            before, place = place, self._fence.place() if self._is_connecting else None
            if place is None or place != before or self._order:
                since = time.monotonic()
                continue
            with suppress(RuntimeError):  # As in `has_comm_error`.
                timeout = max(map(nccl.timeout, self._communicators()), default=math.inf)
                if time.monotonic() > since + timeout:
                    self._is_connecting = False
                    self._connection.report("hang", f"NCCL has not connected within {timeout:g} s")

    def _stop_watching(self) -> None:
        """A thread that comes back from torch's C++ while Python shuts down aborts the process."""
        self._is_exiting.set()
        if self._watcher.is_alive():
            self._watcher.join(self._timeout)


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
