"""Tells the agent which step the rank is in, how long it computes, and when it nears its end."""

import atexit
import os
import statistics
import sys
import threading
import time
from collections import deque
from typing import Any

import torch
import torch.distributed as dist

from torchpass_hpc.comms import devices
from torchpass_hpc.patching import patch_before, patch_before_with_arguments
from torchpass_hpc.wire import messages as m
from torchpass_hpc.wire.messages import Progress
from torchpass_hpc.worker.connection import AgentConnection
from torchpass_hpc.worker.snapshotter import Snapshotter

_INTERVAL = 0.5

_GAP = 0.25
"""Between two samples, so that short steps pay for few."""
_REPORT_INTERVAL = 1.0
"""Each report wakes the agent, which may take this rank's core."""
_SAMPLES = 9


class ProgressReporter:
    """Tells the job which step it has come to, at a rate that depends on neither its size nor its pace."""

    def __init__(self, connection: AgentConnection, snapshotter: Snapshotter) -> None:
        self.seconds_at_boundaries = 0.0
        """Apart from those with a pause or a recovery, which are downtime."""
        self._connection = connection
        self._snapshotter = snapshotter
        # The first ranks of two nodes, so that one outlives the loss of a node.
        self._is_reporting = connection.welcome.rank in (0, connection.welcome.nproc)
        self._latest: Progress | None = None

    def begin_step(self, step: int, is_absolute: bool = False, finished: int = 0) -> None:
        if not self._is_reporting:
            return
        is_first, every = self._latest is None, self._snapshotter.every
        cost, uses_gpu = (
            self.seconds_at_boundaries + self._snapshotter.seconds_waited,
            torch.cuda.is_initialized(),
        )
        self._latest = Progress(step, time.time(), is_absolute, finished, every, cost, uses_gpu)
        if is_first:
            self._report()
            atexit.register(self._report)
            threading.Thread(target=self._keep_reporting, name="torchpass-progress", daemon=True).start()

    def note_finished(self, finished: int) -> None:
        """For the agent to read, should this process die long after its last snapshot."""
        os.pwrite(self._connection.step_count, finished.to_bytes(8, "little"), 0)

    def _keep_reporting(self) -> None:
        """Even if nothing has changed, since the coordinator may have."""
        while True:
            time.sleep(_INTERVAL)
            self._report()

    def _report(self) -> None:
        if self._latest:
            self._connection.send(self._latest)


class EndingReporter:
    """Says when the script nears its end, so that a crash from then on makes nothing run again.

    It says nothing while an exception is under way, since the script's clean-up runs then too.
    """

    def __init__(self, connection: AgentConnection) -> None:
        self._connection = connection
        self._pid = os.getpid()
        self._stage: m.EndingStage = ""
        patch_before_with_arguments(dist, "destroy_process_group", self._before_destroy)
        patch_before(torch.autograd, "backward", lambda: self._enter(""))
        # Unlike atexit's, this comes before the script's own exit handlers, which may crash.
        threading._register_atexit(self._at_exit)  # type: ignore[attr-defined]

    def _before_destroy(self, group: object = None) -> None:
        if group in (None, dist.group.WORLD) and sys.exc_info()[0] in (None, SystemExit):
            self._enter("closed")

    def _at_exit(self) -> None:
        if not hasattr(sys, "last_value"):
            self._enter("returned")

    def _enter(self, stage: m.EndingStage) -> None:
        if stage != self._stage and os.getpid() == self._pid:
            self._stage = stage
            self._connection.send(m.Ending(stage))


class ComputeTimer:
    """Samples how long this rank computes by itself: from a step's start to its first backward pass.

    Whole steps take equally long on all ranks, since the fast ones wait for the slow in their collectives.
    """

    def __init__(self, connection: AgentConnection) -> None:
        self._connection = connection
        self._samples: deque[float] = deque(maxlen=_SAMPLES)
        self._timer: _Timer | None = None
        self._due_at = self._report_due_at = 0.0
        patch_before(torch.autograd, "backward", lambda: self._timer.stop() if self._timer else None)

    def begin_step(self) -> None:
        now = time.monotonic()
        if self._timer and self._timer.is_stopped:
            if (seconds := self._timer.seconds()) is None:
                return
            self._samples.append(seconds)
            if now >= self._report_due_at:
                self._report_due_at = now + _REPORT_INTERVAL
                self._connection.send(m.ComputeTime(statistics.median(self._samples)))
        self._timer = None
        if now >= self._due_at:
            self._due_at, self._timer = now + _GAP, _Timer()


class _Timer:
    """On a GPU the script runs ahead of its kernels, so events time them. Nothing waits for those."""

    def __init__(self) -> None:
        self.is_stopped = False
        # On a GPU that holds nothing of the script's, an event would open a context.
        device = devices.in_use()[0] if torch.cuda.is_initialized() else None
        uses_gpu = device is not None and torch.cuda.memory_reserved(device) > 0
        self._stream = torch.cuda.current_stream(device) if uses_gpu else None
        self._stamps = [self._stamp()]

    def stop(self) -> None:
        if not (self.is_stopped or (self._stream is not None and torch.cuda.is_current_stream_capturing())):
            self._stamps.append(self._stamp())
            self.is_stopped = True

    def seconds(self) -> float | None:
        """None until the GPU has come that far."""
        start, end = self._stamps
        if self._stream is None:
            return float(end - start)
        return start.elapsed_time(end) / 1000 if end.query() else None

    def _stamp(self) -> Any:
        if self._stream is None:
            return time.monotonic()
        return self._stream.record_event(torch.cuda.Event(enable_timing=True))
