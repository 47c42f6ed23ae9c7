"""A small snapshot: the rank-local part of an archive, which names its slices and does not copy them."""

import ctypes
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import torch
import xxhash

from torchpass_hpc.snapshot.layout import ReplicaSlice, SlicePlan, Slot, TensorLayout
from torchpass_hpc.snapshot.staging import SharedBuffer, Span
from torchpass_hpc.snapshot.writer import SnapshotWriter
from torchpass_hpc.values import tensors, write_marks

_NOBODY = -1
_SAMPLE = 32


@dataclass
class NamedSlice:
    """What a donation needs to write it after all."""

    replica_slice: ReplicaSlice
    slots: list[Slot]
    found: dict[int, torch.Tensor]
    """By the slots' numbers."""


class _NotingBuffer(SharedBuffer):
    def __init__(self) -> None:
        super().__init__()
        self.sources: list[int] = []

    def append(self, data: memoryview) -> Span:
        if data and not data.readonly:
            self.sources.append(ctypes.addressof(ctypes.c_char.from_buffer(data)))
        return super().append(data)


class SmallWriter(SnapshotWriter):
    """Set `name_of` before each use."""

    local: _NotingBuffer
    name_of: Callable[[str, list[int]], bytes]
    """From a slice's place, and the addresses of its tensors."""

    def __init__(self, slice_plan: SlicePlan) -> None:
        super().__init__(SlicePlan(_NOBODY, slice_plan.neighbours), _NotingBuffer())
        self.overlaps = False
        self._searched: TensorLayout | None = None
        self._borrowed: list[int] = []

    def restart(self) -> None:
        super().restart()
        self.local.sources.clear()
        self.named: list[NamedSlice] = []

    def foreign_addresses(self) -> list[int]:
        """Of the arrays that it holds, and of tensors on memory that torch does not own."""
        return self.local.sources + self._borrowed

    def checksum(self) -> int:
        return xxhash.xxh3_64_intdigest(os.pread(self.local.descriptor, self.local.size, 0))

    def _copy(self, found: list[torch.Tensor], layout: TensorLayout, start: int) -> None:
        if layout is not self._searched:
            self._searched = layout
            self._borrowed = [each.data_ptr() for each in found if write_marks.is_shared(each)]
        super()._copy(found, layout, start)

    def _copy_slices(self, found: list[torch.Tensor], layout: TensorLayout, *_: object) -> None:
        for replica_slice, slots in layout.replica_slices.items():
            own = {slot.number: found[slot.number] for slot in slots}
            addresses = list(map(torch.Tensor.data_ptr, own.values()))
            # A few bytes of each cost next to nothing, and show replicas that part for an unforeseen reason.
            samples = b"".join(
                tensors.memory_at(address, min(slot.size, _SAMPLE))
                for slot, address in zip(slots, addresses, strict=True)
                if slot.is_raw
            )
            self.replica_slices[replica_slice] = self.name_of(replica_slice.name, addresses) + samples
            self.named.append(NamedSlice(replica_slice, slots, own))


def donate(
    named: dict[str, NamedSlice], wanted: Collection[str], writer: SnapshotWriter, check: Callable[[], None]
) -> tuple[dict[str, SharedBuffer], dict[str, str]]:
    """Copies the wanted slices into the writer's buffers. Also returns a fingerprint of each of all."""
    buffers, fingerprints = {}, {}
    for key, each in named.items():
        check()
        for device in {tensor.device for tensor in each.found.values() if tensor.is_cuda}:
            torch.cuda.synchronize(device)
        replica_slice = replace(each.replica_slice, is_mine=key in wanted)
        buffer, digest = writer.write_slice(replica_slice, each.found, each.slots)
        fingerprints[key] = digest.hex()
        if buffer:
            buffers[key] = buffer
    return buffers, fingerprints
