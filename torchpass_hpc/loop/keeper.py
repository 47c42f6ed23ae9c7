"""Takes this rank's snapshots, into three blocks of memory in turn, and hands them to the agent.

Before its first backward pass a step waits until its snapshot is on a second node. So whoever finishes a step
knows that all ranks can return to its start, and the two snapshots before it are no longer needed.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

import psutil
import torch

from torchpass_hpc.loop.agent_link import AgentLink, shorten
from torchpass_hpc.loop.coverage import Coverage
from torchpass_hpc.loop.gate import Gate
from torchpass_hpc.state.archive import Writer
from torchpass_hpc.wire import messages as m

_BUFFERS = 3
_MAX_BACKOFF = 64
_REVIEW_SECONDS = 20.0
_TOLERABLE_WAIT = 0.1


class Keeper:
    def __init__(self, link: AgentLink, gate: Gate, coverage: Coverage) -> None:
        self.every = link.welcome.snapshot_every
        self._link = link
        self._gate = gate
        self._coverage = coverage
        self._held: dict[m.Boundary, Writer] = {}
        self._free: list[Writer] = []
        self._failures = 0
        self._to_skip = 0
        self._waited = 0.0
        self._since = time.monotonic()
        if self.every:
            self._wait_before_backward()

    def is_due(self, finished: int, is_first: bool) -> bool:
        if not self.every or not (is_first or finished % self.every == 0):
            return False
        self._to_skip -= 1
        return self._to_skip < 0

    def begin(self, fill: Callable[[Writer], None]) -> Writer:
        self.wait()
        if len(self._held) + len(self._free) >= _BUFFERS and not self._free:
            oldest = next(iter(self._held))
            self._link.send(m.Reusing(oldest))
            self._free.append(self._held.pop(oldest))
        if not self._free:
            self._free.append(Writer())
        self._free[-1].restart()
        fill(self._free[-1])
        return self._free[-1]

    def finish(self, mark: m.Mark) -> None:
        """Hands over what `begin` has filled."""
        writer = self._free.pop()
        self._gate.unacknowledged = mark.boundary
        self._coverage.set_snapshots(self.every > 0)
        self._link.hand_over(writer, mark)
        if self.every:
            self._held[mark.boundary], self._failures = writer, 0
        else:
            writer.close()

    def keep_only(self, boundary: m.Boundary) -> None:
        """A generation begins there, and the agent has let go of all other snapshots."""
        self._free += [self._held.pop(other) for other in list(self._held) if other != boundary]
        self._waited, self._since = 0.0, time.monotonic()

    def fail(self, reason: str) -> None:
        """It may work later, but each try costs time."""
        self._failures += 1
        self._to_skip = min(2**self._failures, _MAX_BACKOFF) - 2
        self._coverage.set_snapshots(False)
        if self._failures > 1:  # Before the first step, a save function may lack the loop's variables.
            self._link.send(m.Notice(shorten(f"no snapshot, so a failure means a cold restart: {reason}")))

    def stop(self, reason: str) -> None:
        if self.every:
            self.every = 0
            self._coverage.set_snapshots(False)
            self._link.send(m.Notice(f"{reason}. Going on as with --snapshot-every 0", topic="no snapshots"))
            for boundary in self._held:
                self._link.send(m.Reusing(boundary))
            for writer in (*self._held.values(), *self._free):
                writer.close()
            self._held, self._free = {}, []

    def check_room(self, size: int) -> None:
        welcome = self._link.welcome
        own = psutil.Process().memory_info()
        needed = welcome.copies * size + own.rss - own.shared
        if needed > welcome.memory_limit:
            self.stop(
                f"snapshots do not fit in memory: a rank needs {needed / 2**20:.0f} MiB with them, and has "
                f"{welcome.memory_limit / 2**20:.0f} MiB. Ask for more with --mem"
            )
        elif self.every:
            # Fresh pages are slow, so they are touched here and not in three later steps.
            self._free += [Writer() for _ in range(_BUFFERS - len(self._held) - len(self._free))]
            for writer in self._free:
                writer.reserve(size)

    def wait(self) -> None:
        if self._gate.unacknowledged is None:
            return
        began = time.monotonic()
        self._gate.wait_for_acknowledgement()
        now = time.monotonic()
        self._waited += now - began
        if now - self._since > _REVIEW_SECONDS:
            self._review(self._waited / (now - self._since), now - began)
            self._waited, self._since = 0.0, now

    def _review(self, share: float, last_wait: float) -> None:
        # One long wait is a network that was down, not one that is slow.
        if self.every and share > _TOLERABLE_WAIT and last_wait < self._waited / 2:
            fitting = int(self.every * share / (1 - share) / (_TOLERABLE_WAIT / 2)) + 1
            text = (
                f"sending snapshots does not keep up with the steps, and costs {share:.0%} of the time. "
                f"--snapshot-every {fitting} would fit, and redo up to {fitting} steps after a failure"
            )
            self._link.send(m.Notice(text, topic="slow snapshots"))

    def _wait_before_backward(self) -> None:
        backward = torch.autograd.backward

        @functools.wraps(backward)
        def wait_then_backward(*args: Any, **kwargs: Any) -> None:
            if not torch.compiler.is_compiling():
                self.wait()
            backward(*args, **kwargs)

        torch.autograd.backward = wait_then_backward
