"""Copies a snapshot off a GPU: into pinned memory, on a side stream, while the next step runs.

The step is held back only for what a forward pass may change. Parameters and optimizer state should stay as
they are until the optimizer steps. No flag shows every write, so they are sampled before and after the copy.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from torchpass_hpc.snapshot.buffer import SharedBuffer
from torchpass_hpc.values import fingerprints


def is_on_gpu(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda


@dataclass
class Copy:
    source: torch.Tensor
    buffer: SharedBuffer
    offset: int
    optimizer_only: bool

    def start(self) -> None:
        source = self.source
        target = self.buffer.pinned()[self.offset : self.offset + source.nbytes].view(source.dtype)
        target.copy_(source.as_strided((source.numel(),), (1,)), non_blocking=True)


class Staging:
    """One GPU's part of one snapshot. It keeps the sources alive, so their memory is not reused meanwhile."""

    def __init__(
        self, device: torch.device, copies: Sequence[Copy], sampled: Sequence[Sequence[torch.Tensor]]
    ) -> None:
        self._copies = copies
        self._main, side = torch.cuda.current_stream(device), _side_stream(device)
        in_background = [copy for copy in copies if copy.optimizer_only]
        sources = [copy.source for copy in in_background]
        self._on_gpu = [fingerprints.sample(each) for each in (*sampled, sources) if each]
        for copy in copies:
            copy.buffer.pinned()
        side.wait_stream(self._main)
        with torch.cuda.stream(side):
            for copy in copies:
                if not copy.optimizer_only:
                    copy.start()
            self._main.wait_event(side.record_event())
            for copy in in_background:
                copy.start()
            self._on_gpu += [fingerprints.sample(sources)] if sources else []
            on_host = [each.to("cpu", non_blocking=True) for each in self._on_gpu]
            self._done = side.record_event()
        self.samples, self._before_and_after = on_host[: len(sampled)], on_host[len(sampled) :]

    def is_done(self) -> bool:
        if is_done := bool(self._done.query()):
            self._copies, self._on_gpu = [], []
        return is_done

    def is_intact(self) -> bool:
        """Once it is done: whether the step left the sources alone."""
        return not self._before_and_after or torch.equal(*self._before_and_after)

    def hold_back(self) -> None:
        """What the script queues from now on waits for the copy. The CPU does not."""
        self._main.wait_event(self._done)

    def wait(self) -> None:
        self._done.synchronize()


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
