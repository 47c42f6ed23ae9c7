"""A small snapshot: the rank-local part of an archive, which fingerprints its slices and does not copy them.

Nothing but the bits themselves shows every write, such as one through a raw pointer. So a donor reads its
tensors again, and gives only slices that still have their keys.
"""

import os
import weakref
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import torch
import xxhash

from torchpass_hpc.refusal import Refusal
from torchpass_hpc.snapshot.layout import ReplicaSlice, SlicePlan, Slot, TensorLayout, key_of
from torchpass_hpc.snapshot.staging import SharedBuffer
from torchpass_hpc.snapshot.writer import SnapshotWriter
from torchpass_hpc.wire.messages import MAX_SMALL_SNAPSHOT

TOO_LARGE = f"a rank has more than {MAX_SMALL_SNAPSHOT >> 20} MiB of state that no other has"
_CHANGED = "the weights are no longer as the small snapshot has found them"
_NOBODY = -1


class LiveSlice:
    """Where a slice's bytes lie. It keeps only gradients alive, which the next step would drop."""

    def __init__(self, replica_slice: ReplicaSlice, slots: list[Slot], found: list[torch.Tensor]) -> None:
        self.replica_slice, self.slots = replica_slice, slots
        own = [found[slot.number] for slot in slots]
        storages = [each.untyped_storage() for each in own]
        self.gradients = storages if replica_slice.name.startswith("gradients") else []
        self._storages = list(map(weakref.ref, storages))
        self._starts = [int(each.storage_offset()) * each.element_size() for each in own]

    def tensors(self) -> dict[int, torch.Tensor]:
        """The bytes that are there now, by the slots' numbers."""
        found = {}
        for slot, reference, start in zip(self.slots, self._storages, self._starts, strict=True):
            storage = reference()
            if storage is None or storage.nbytes() < start + slot.size:
                raise Refusal(_CHANGED)
            empty = torch.empty(0, dtype=torch.uint8, device=storage.device)
            found[slot.number] = empty.set_(storage, start, (slot.size,), (1,))
        return found


class SmallWriter(SnapshotWriter):
    def __init__(self, slice_plan: SlicePlan) -> None:
        super().__init__(SlicePlan(_NOBODY, slice_plan.neighbours))
        self.overlaps = False

    def restart(self) -> None:
        super().restart()
        self._live: dict[ReplicaSlice, LiveSlice] = {}

    def live_slices(self) -> dict[str, LiveSlice]:
        """By their keys, once it is finished."""
        return {key: self._live[each] for key, each in zip(self.keys, self.replica_slices, strict=True)}

    def checksum(self) -> int:
        return xxhash.xxh3_64_intdigest(os.pread(self.local.descriptor, self.local.size, 0))

    def _copy(self, found: list[torch.Tensor], layout: TensorLayout, start: int) -> None:
        if self.local.size > MAX_SMALL_SNAPSHOT:
            raise Refusal(TOO_LARGE)
        super()._copy(found, layout, start)
        for replica_slice, slots in layout.replica_slices.items():
            self._live[replica_slice] = LiveSlice(replica_slice, slots, found)


def donate(
    live: Mapping[str, LiveSlice], wanted: Collection[str], writer: SnapshotWriter, check: Callable[[], None]
) -> dict[str, SharedBuffer]:
    """Copies the wanted slices into the writer's buffers. Refuses if any of all has changed."""
    buffers = {}
    for key, each in live.items():
        check()
        found = each.tensors()
        for device in {tensor.device for tensor in found.values() if tensor.is_cuda}:
            torch.cuda.synchronize(device)
        replica_slice = replace(each.replica_slice, is_mine=key in wanted)
        buffer, digest = writer.write_slice(replica_slice, found, each.slots)
        if key_of(replica_slice, digest) != key:
            raise Refusal(_CHANGED)
        if buffer:
            buffers[key] = buffer
    return buffers
