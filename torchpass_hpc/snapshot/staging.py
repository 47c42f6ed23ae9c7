"""The shared memory that a snapshot is copied into. A GPU does that on a side stream, as the next step runs.

The step is held back only for what a forward pass may change. Parameters and optimizer state should stay as
they are until the optimizer steps. No flag shows every write, so they are sampled before and after the copy.
"""

import functools
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass

import torch

from torchpass_hpc.refusal import Refusal
from torchpass_hpc.values import fingerprints
from torchpass_hpc.wire import shared_memory

Span = tuple[int, int]

_ALIGNMENT = 64
_PORTABLE = 1
_HEADROOM = 1 << 20
_GROWTH = 1.01
_NOTHING = memoryview(bytearray())


def aligned(offset: int) -> int:
    return -(-offset // _ALIGNMENT) * _ALIGNMENT


class SharedBuffer:
    def __init__(self) -> None:
        self.descriptor = shared_memory.create()
        self.size = 0
        self._mapped = _NOTHING
        self._pinned: torch.Tensor | None = None
        self._pinned_by = torch.device("cpu")

    def claim(self, size: int) -> int:
        offset = aligned(self.size)
        self.size = offset + size
        return offset

    def append(self, data: memoryview) -> Span:
        offset = self.claim(len(data))
        self.write(data, offset)
        return offset, len(data)

    def write(self, data: memoryview, offset: int) -> None:
        end = offset + len(data)
        if end <= len(self._mapped):
            self._mapped[offset:end] = data
        else:
            shared_memory.write(self.descriptor, data, offset)

    def touch(self, size: int) -> None:
        """Fresh pages cost several times as much as the copy itself. What is there stays."""
        if size > len(self._mapped):
            with suppress(OSError):  # Writing will report it.
                self._mapped = shared_memory.touch(self.descriptor, size)

    def map_written(self) -> None:
        """Before it is filled again. A few bytes more than last time are not worth a new mapping."""
        if self.size > len(self._mapped) * _GROWTH:
            self.touch(self.size)

    def pinned(self, device: torch.device) -> torch.Tensor:
        """The claimed bytes, locked so that a GPU can write to them while the CPU goes on."""
        if self._pinned is None or len(self._pinned) < self.size:
            self._unpin()
            size = self.size + _HEADROOM
            memory = torch.frombuffer(shared_memory.touch(self.descriptor, size), dtype=torch.uint8)
            with _current(device):
                if error := int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), size, _PORTABLE)):
                    with suppress(RuntimeError):  # Or the script's next kernel would be given this error.
                        torch.zeros(1, device="cuda").add_(1)
                    raise Refusal(f"{size / 2**20:.0f} MiB cannot be pinned (CUDA status {error})")
            self._pinned, self._pinned_by = memory, device
        return self._pinned

    def close(self) -> None:
        if self.descriptor >= 0:
            self._unpin()
            os.close(self.descriptor)
            self.descriptor, self._mapped = -1, _NOTHING

    def _unpin(self) -> None:
        if self._pinned is not None:
            with _current(self._pinned_by):
                torch.cuda.cudart().cudaHostUnregister(self._pinned.data_ptr())
            self._pinned = None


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
        target = self.buffer.pinned(source.device)[self.offset : self.offset + source.nbytes].view(
            source.dtype
        )
        target.copy_(source.as_strided((source.numel(),), (1,)), non_blocking=True)


class Staging:
    """One GPU's part of one snapshot. It keeps alive the sources that are copied during the step."""

    def __init__(
        self, device: torch.device, copies: Sequence[Copy], sampled: Sequence[Sequence[torch.Tensor]]
    ) -> None:
        self._device = device
        self._main, side = torch.cuda.current_stream(device), _side_stream(device)
        self._copies = in_background = [copy for copy in copies if copy.optimizer_only]
        sources = [copy.source for copy in in_background]
        self._on_gpu = [fingerprints.sample(each) for each in (*sampled, sources) if each]
        for copy in copies:
            copy.buffer.pinned(device)
        side.wait_stream(self._main)
        with _current(device), torch.cuda.stream(side):
            for copy in copies:
                if not copy.optimizer_only:
                    copy.start()
                    _reuse_after(self._main, copy.source)
            self._main.wait_event(side.record_event())
            for copy in in_background:
                copy.start()
            self._on_gpu += [fingerprints.sample(sources)] if sources else []
            on_host = [each.to("cpu", non_blocking=True) for each in self._on_gpu]
            self._done = side.record_event()
        self.samples, self._before_and_after = on_host[: len(sampled)], on_host[len(sampled) :]

    def is_done(self) -> bool:
        with _current(self._device):
            is_done = bool(self._done.query())
        if is_done:
            self._copies, self._on_gpu = [], []
        return is_done

    def is_intact(self) -> bool:
        """Once it is done: whether the step left the sources alone."""
        return not self._before_and_after or torch.equal(*self._before_and_after)

    def hold_back(self) -> None:
        """What the script queues from now on waits for the copy. The CPU does not."""
        self._main.wait_event(self._done)

    def wait(self) -> None:
        with _current(self._device):
            self._done.synchronize()


def _current(device: torch.device) -> AbstractContextManager[None]:
    """A call into CUDA makes a context on the thread's current GPU, which is GPU 0 unless it has been set."""
    return torch.cuda.device(-1 if device.index is None else device.index)


def _reuse_after(main: torch.cuda.Stream, source: torch.Tensor) -> None:
    """The script may free it at once, as it does a gradient, since its stream waits for the copy.

    Memory from another stream, such as that of FSDP's gradients, must be told to wait too.
    """
    if source.is_cuda:
        source.record_stream(main)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
