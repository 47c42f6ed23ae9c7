"""Watches the script's thread from the side: for a collective that waits too long, or outlasts an abort."""

import atexit
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path

from torchpass_hpc.comms import interruptible, stores
from torchpass_hpc.wire import messages as m
from torchpass_hpc.worker.connection import AgentConnection
from torchpass_hpc.worker.mailbox import Mailbox

_WAITING_MODULES = (
    "torch.distributed",
    "torch.autograd",
    "torch.nn.parallel",
    "torch._ops",
    "torchpass_hpc.comms",
)
_AUTOGRAD_THREADS = "pt_autograd_"
_COMPILER = "torch._inductor.compile_fx"
_SAMPLE_INTERVAL = 0.1
_BUSY_SECONDS = 0.01
_FREED_WITHIN = 2.0
_LEAST_PATIENCE = 60.0


class HangWatchdog:
    """Samples the script thread's stack and CPU time from threads of its own, and reports to the agent."""

    def __init__(self, connection: AgentConnection, mailbox: Mailbox) -> None:
        self.is_exiting = False
        atexit.register(setattr, self, "is_exiting", True)
        self._connection = connection
        self._mailbox = mailbox
        self._script = threading.get_ident()
        self._script_task = str(threading.get_native_id())
        self._clock = time.pthread_getcpuclockid(self._script)
        self._iteration_began = time.monotonic()
        self._longest_iteration = 0.0
        if connection.welcome.hang_timeout:
            threading.Thread(
                target=self._watch_for_hang, args=(connection.welcome.hang_timeout,), daemon=True
            ).start()

    def note_iteration(self, counts: bool = True) -> None:
        began, self._iteration_began = self._iteration_began, time.monotonic()
        if counts:
            self._longest_iteration = max(self._longest_iteration, self._iteration_began - began)

    @property
    def long_step(self) -> float:
        """Seconds that no healthy step should take."""
        return 3 * self._longest_iteration

    def patience(self, abort: m.Abort) -> float:
        """A long step, or a checkpoint being written, gets its time, unless that is what peers tired of."""
        is_suspect = abort.seeks_culprit and not self.is_exiting
        return 2 * _FREED_WITHIN if is_suspect else max(_LEAST_PATIENCE, self.long_step)

    def follow(self, abort: m.Abort) -> None:
        threading.Thread(target=self._watch_for_parking, args=(abort,), daemon=True).start()

    def _watch_for_hang(self, timeout: float) -> None:
        waiting = _Stopwatch(self)
        while True:
            if waiting.sample(min(1.0, timeout / 5)) > timeout and not self._mailbox.abort:
                self._connection.report("hang", f"it has waited {timeout:g} s in a collective")
                waiting = _Stopwatch(self)

    def _watch_for_parking(self, abort: m.Abort) -> None:
        waiting, elapsed = _Stopwatch(self), 0.0
        while self._mailbox.abort is abort:
            is_in_collective = waiting.sample(_SAMPLE_INTERVAL) > _FREED_WITHIN
            elapsed += _SAMPLE_INTERVAL
            if self._mailbox.abort is abort and (is_in_collective or elapsed > self.patience(abort)):
                self._connection.send(m.Stuck(abort.attempt, is_in_collective))
                return

    def cpu_time(self) -> float:
        return time.clock_gettime(self._clock)

    def has_work_in_hand(self) -> bool:
        """While its thread uses no CPU: it is waiting for one, or autograd's or the compiler's is at work."""
        for task in Path("/proc/self/task").iterdir():
            with suppress(OSError):
                name, _, fields = (task / "stat").read_text(errors="replace").rpartition(") ")
                if fields.startswith("R") and (task.name == self._script_task or _AUTOGRAD_THREADS in name):
                    return True
        stacks = map(traceback.walk_stack, sys._current_frames().values())
        return any(frame.f_globals.get("__name__") == _COMPILER for stack in stacks for frame, _ in stack)

    def is_inside_torch(self) -> bool:
        frame = sys._current_frames().get(self._script)
        module: str = frame.f_globals.get("__name__", "") if frame else ""
        if frame and "wait" in frame.f_code.co_names and interruptible.is_waiting():
            return True  # A handle's `wait` has no frame of its own.
        # Scripts wait on a store for as long as they like, since that is no collective.
        return module.startswith(_WAITING_MODULES) and module != stores.__name__


class _Stopwatch:
    """How long the script has been in a collective, or in a backward pass that computes nothing."""

    def __init__(self, watchdog: HangWatchdog) -> None:
        self._watchdog = watchdog
        self._cpu_time = watchdog.cpu_time()
        self._seconds = 0.0

    def sample(self, interval: float) -> float:
        time.sleep(interval)
        before, self._cpu_time = self._cpu_time, self._watchdog.cpu_time()
        is_idle = self._cpu_time - before < _BUSY_SECONDS * interval
        is_waiting = is_idle and self._watchdog.is_inside_torch() and not self._watchdog.has_work_in_hand()
        self._seconds = self._seconds + interval if is_waiting else 0.0
        return self._seconds
