"""Samples how long this rank computes by itself: from a step's start to its first backward pass.

Whole steps take equally long on all ranks, since the fast ones wait for the slow in their collectives.
"""

import statistics
import time
from collections import deque
from typing import Any

import torch

from torchpass_hpc.comms import devices
from torchpass_hpc.hooks import call_before
from torchpass_hpc.loop.agent_link import AgentLink
from torchpass_hpc.wire import messages as m

_GAP = 0.25
"""Between two samples, so that short steps pay for few."""
_REPORT_INTERVAL = 1.0
"""Each report wakes the agent, which may take this rank's core."""
_SAMPLES = 9


class Pace:
    def __init__(self, link: AgentLink) -> None:
        self._link = link
        self._samples: deque[float] = deque(maxlen=_SAMPLES)
        self._timer: _Timer | None = None
        self._due_at = self._report_due_at = 0.0
        call_before(torch.autograd, "backward", lambda: self._timer.stop() if self._timer else None)

    def begin_step(self) -> None:
        now = time.monotonic()
        if self._timer and self._timer.is_stopped:
            if (seconds := self._timer.seconds()) is None:
                return
            self._samples.append(seconds)
            if now >= self._report_due_at:
                self._report_due_at = now + _REPORT_INTERVAL
                self._link.send(m.Pace(statistics.median(self._samples)))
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
