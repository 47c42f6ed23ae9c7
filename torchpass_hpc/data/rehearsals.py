"""Tells beforehand whether a new worker would be refused for what a persistent worker keeps."""

from collections.abc import Callable
from contextlib import suppress

import torch

from torchpass_hpc.data.forked_check import ForkedCheck
from torchpass_hpc.data.worker_reports import LoaderWorkerState

_BEHIND = 2
_BACKOFF = 4


class Rehearsals:
    """A copy of the worker misses a batch, and then makes a new worker's checks on the next.

    That happens as soon as something keeps changing, and ever more rarely for as long as it does.
    """

    def __init__(self, check: Callable[[LoaderWorkerState], str]) -> None:
        self.refusal = ""
        self._check = check
        self._copy: ForkedCheck | None = None
        self._fetches = self._forked_at = 0
        # Under the other strategy, the copy's batches would leave files in /dev/shm.
        self._is_over = torch.multiprocessing.get_sharing_strategy() != "file_descriptor"

    @property
    def is_pending(self) -> bool:
        return self._copy is not None

    def after_fetch(self, state: LoaderWorkerState, has_written: bool) -> None:
        self._fetches += 1
        if self._copy is None:
            is_due = not self._forked_at or (has_written and self._fetches >= _BACKOFF * self._forked_at)
            if is_due and not self._is_over:
                self._forked_at = self._fetches
                with suppress(OSError):  # There is no room for another process.
                    self._copy = ForkedCheck(self._check)
        elif self._copy.is_done():
            self.finish(state)
        elif not self._copy.has_begun and self._fetches >= self._forked_at + _BEHIND:
            self._copy.begin(state)

    def finish(self, state: LoaderWorkerState) -> None:
        """Waits for the one that is pending. If it could not run, no other is tried."""
        if copy := self._copy:
            if not copy.has_begun:
                copy.begin(state)
            self._copy, result = None, copy.result()
            self.refusal, self._is_over = result or "", result != ""
