"""Shared memory that is filled again and again, by the CPU or by a GPU."""

import os
from contextlib import suppress

import torch

from torchpass_hpc.refusal import Refusal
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

    def pinned(self) -> torch.Tensor:
        """The claimed bytes, locked so that a GPU can write to them while the CPU goes on."""
        if self._pinned is None or len(self._pinned) < self.size:
            self._unpin()
            size = self.size + _HEADROOM
            memory = torch.frombuffer(shared_memory.touch(self.descriptor, size), dtype=torch.uint8)
            if error := int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), size, _PORTABLE)):
                with suppress(RuntimeError):  # Or the script's next kernel would be given this error.
                    torch.zeros(1, device="cuda").add_(1)
                raise Refusal(f"{size / 2**20:.0f} MiB cannot be pinned (CUDA status {error})")
            self._pinned = memory
        return self._pinned

    def close(self) -> None:
        if self.descriptor >= 0:
            self._unpin()
            os.close(self.descriptor)
            self.descriptor, self._mapped = -1, _NOTHING

    def _unpin(self) -> None:
        if self._pinned is not None:
            torch.cuda.cudart().cudaHostUnregister(self._pinned.data_ptr())
            self._pinned = None
