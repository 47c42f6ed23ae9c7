"""Writes an archive: named trees in shared memory, where tensors and arrays lie as raw bytes.

Only the shape of a tree, and leaves that are neither, are pickled.
"""

import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import torch
import xxhash

from torchpass_hpc.refusal import Refusal
from torchpass_hpc.snapshot import known, layout, staging
from torchpass_hpc.snapshot.layout import LiveTensors, ReplicaSlice, SlicePlan, Slot, TensorLayout, specs_of
from torchpass_hpc.snapshot.staging import SharedBuffer, Span
from torchpass_hpc.stored import stored_as
from torchpass_hpc.values import dtensor, fingerprints, tensors, torch_internals
from torchpass_hpc.wire import archive_header

CACHED_BYTES = 1 << 18
"""A chunk and its copy both fit in a core's own cache."""
_OVERWRITTEN = (
    "saving one object writes to a tensor that another has given to be saved; "
    "let `__getstate__` or `__reduce__` return a clone"
)


class Section(msgspec.Struct):
    skeleton: Span
    arrays: list[Span]
    table: Span | None = None
    """Of its tensors, once they are flushed."""
    start: int = 0
    """Where the table's offsets in the rank-local part count from."""
    numbers: list[Span] = []
    """From there too: the values of tensors. Between nodes, all else is signed as if it were a pickle."""


class SnapshotWriter:
    """`add` the trees, `flush`, and once `is_done`, `finish`. Then `restart`, to use the memory again."""

    def __init__(self, slice_plan: SlicePlan | None = None, local: SharedBuffer | None = None) -> None:
        self.local = local or SharedBuffer()
        self.overlaps = True
        """Whether parameters and optimizer state may still be on their way off a GPU as the step runs."""
        self._slice_plan = slice_plan or SlicePlan()
        self._buffers: dict[str, SharedBuffer] = {}
        self._for_others: set[str] = set()
        """The buffers that a donation has added, for the slices of a rank that has failed."""
        self._stagings: list[staging.Staging] = []
        self._layout: TensorLayout | None = None
        self._specs = dtensor.PackedSpecs()
        self.restart()

    def restart(self) -> None:
        self._wait()
        while self._for_others:
            self._buffers.pop(self._for_others.pop()).close()
        for buffer in (self.local, *self._buffers.values()):
            buffer.map_written()
        self.local.size = archive_header.HEADER.size
        self.live_tensors = LiveTensors()
        """For the first flush."""
        self.replica_slices: dict[ReplicaSlice, bytes | torch.Tensor] = {}
        """Each with a digest of its contents. A GPU gives fingerprints instead, and fills them in later."""
        self.keys: tuple[str, ...] = ()
        """Of those slices, once it is finished."""
        self._sections: dict[str, Section] = {}
        self._unflushed: list[Section] = []
        self._found: list[torch.Tensor] = []
        self._writes: list[int] = []
        self._known = known.Places()
        self._specs.forget_unused()

    def add(self, name: str, tree: object) -> None:
        """`tree` may change once it has been flushed."""
        skeleton = io.BytesIO()
        arrays: list[Span] = []
        pickler = _Pickler(
            skeleton, 5, buffer_callback=lambda array: arrays.append(self.local.append(array.raw()))
        )
        pickler.found, pickler.writes, pickler.specs = self._found, self._writes, self._specs
        pickler.known = self._known
        pickler.dump(tree)
        self._sections[name] = Section(self.local.append(skeleton.getbuffer()), arrays)
        self._unflushed.append(self._sections[name])

    def addresses(self) -> set[int]:
        """Of the tensors added since the last flush."""
        return set(map(torch.Tensor.data_ptr, self._found))

    def flush(self) -> None:
        """Copies the tensors that are on the CPU, and starts to copy those on a GPU."""
        found, writes, sections, live_tensors = self._found, self._writes, self._unflushed, self.live_tensors
        self._found, self._writes, self._unflushed, self.live_tensors = [], [], [], LiveTensors()
        places, self._known = self._known, known.Places()
        if not found:
            return
        if not places.are_intact(found, writes):
            raise Refusal(_OVERWRITTEN)
        specs = places.summary(found, live_tensors)
        if not (self._layout and self._layout.fits(specs, self._slice_plan)):
            found = places.detached(found)
            self._layout = TensorLayout(found, specs_of(found, live_tensors), self._slice_plan, specs)
        table = self.local.append(memoryview(self._layout.table))
        start = self.local.claim(self._layout.own_size)
        for section in sections:
            section.table, section.start, section.numbers = table, start, self._layout.numbers
        self._copy(found, self._layout, start)

    def is_done(self) -> bool:
        return all(each.is_done() for each in self._stagings)

    def is_intact(self) -> bool:
        return all(each.is_intact() for each in self._stagings)

    @property
    def size(self) -> int:
        return self.local.size + sum(each.size for each in self.replica_slices if each.is_mine)

    @property
    def is_staged(self) -> bool:
        return bool(self._stagings)

    def hold_back(self) -> None:
        for each in self._stagings:
            each.hold_back()

    def finish(self) -> dict[str, SharedBuffer]:
        """Returns the slices that this rank has copied, by their keys."""
        if self._found:
            self.flush()
            self._wait()
        keys = self.keys = tuple(layout.key_of(*each) for each in self.replica_slices.items())
        contents = self.local.append(memoryview(msgspec.msgpack.encode(self._sections)))
        needs = self.local.append(memoryview(msgspec.msgpack.encode(keys)))
        header = archive_header.HEADER.pack(archive_header.MAGIC, archive_header.VERSION, *contents, *needs)
        self.local.write(memoryview(header), 0)
        return {
            key: self._buffers[replica_slice.name]
            for key, replica_slice in zip(keys, self.replica_slices, strict=True)
            if replica_slice.is_mine
        }

    def write_slice(
        self, replica_slice: ReplicaSlice, found: Mapping[int, torch.Tensor], slots: list[Slot]
    ) -> tuple[SharedBuffer | None, bytes]:
        """For another writer's archive. Returns its buffer, if it is this rank's to copy, and its digest."""
        if replica_slice.is_mine and replica_slice.name not in self._buffers:
            self._for_others.add(replica_slice.name)
        buffer = self._buffer_of(replica_slice)
        if not staging.is_on_gpu(found[slots[0].number]):
            return buffer, _digest(found, slots, into=buffer)
        if buffer:
            _digest(found, slots, into=buffer)
        return buffer, tensors.to_bytes(
            fingerprints.sample(tensors.dense(found[each.number]) for each in slots).cpu()
        )

    def touch_like(self, other: "SnapshotWriter") -> None:
        self.local.touch(other.local.size)
        for name, buffer in other._buffers.items():
            self._buffers[name] = self._buffers.get(name) or SharedBuffer()
            self._buffers[name].touch(buffer.size)

    def close(self) -> None:
        self._wait()
        for buffer in (self.local, *self._buffers.values()):
            buffer.close()

    def _copy(self, found: list[torch.Tensor], layout: TensorLayout, start: int) -> None:
        copies: list[staging.Copy] = []
        sampled: dict[ReplicaSlice, list[torch.Tensor]] = {}

        def stage(slot: Slot, dense: torch.Tensor, buffer: SharedBuffer, start: int = 0) -> None:
            copies.append(
                staging.Copy(dense, buffer, start + slot.offset, self.overlaps and slot.optimizer_only)
            )

        for slot in layout.own:
            tensor = found[slot.number]
            if not slot.is_raw and slot.size and staging.is_on_gpu(tensor):
                stage(slot, tensors.dense(tensor), self.local, start)
            else:
                on_host = _on_host(tensor, slot)
                self.local.write(tensors.memory_at(on_host.data_ptr(), slot.size), start + slot.offset)
        self._copy_slices(found, layout, sampled, stage)
        self._start(copies, sampled)

    def _copy_slices(
        self,
        found: list[torch.Tensor],
        layout: TensorLayout,
        sampled: dict[ReplicaSlice, list[torch.Tensor]],
        stage: Callable[[Slot, torch.Tensor, SharedBuffer], None],
    ) -> None:
        for replica_slice, slots in layout.replica_slices.items():
            buffer = self._buffer_of(replica_slice)
            if not staging.is_on_gpu(found[slots[0].number]):
                self.replica_slices[replica_slice] = _digest(found, slots, into=buffer)
                continue
            self.replica_slices[replica_slice] = b""
            sampled[replica_slice] = [tensors.dense(found[slot.number]) for slot in slots]
            for slot, dense in zip(slots, sampled[replica_slice], strict=True):
                if buffer:
                    stage(slot, dense, buffer)

    def _buffer_of(self, replica_slice: ReplicaSlice) -> SharedBuffer | None:
        if not replica_slice.is_mine:
            return None
        buffer = self._buffers[replica_slice.name] = self._buffers.get(replica_slice.name) or SharedBuffer()
        buffer.size = replica_slice.size
        return buffer

    def _start(self, copies: list[staging.Copy], sampled: dict[ReplicaSlice, list[torch.Tensor]]) -> None:
        for device in {*(each[0].device for each in sampled.values()), *(c.source.device for c in copies)}:
            here = {key: each for key, each in sampled.items() if each[0].device == device}
            started = staging.Staging(
                device, [copy for copy in copies if copy.source.device == device], list(here.values())
            )
            self._stagings.append(started)
            self.replica_slices.update(zip(here, started.samples, strict=True))

    def _wait(self) -> None:
        stagings, self._stagings = self._stagings, []
        for each in stagings:
            each.wait()


class _Pickler(pickle.Pickler):
    """Parameters, sparse tensors and subclasses reduce to plain tensors, which then come through here.

    `persistent_id` would be called for every number and string too.
    """

    found: list[torch.Tensor]
    writes: list[int]
    specs: dtensor.PackedSpecs
    known: known.Places

    def reducer_override(self, value: Any) -> Any:
        if type(value) in known.TYPES:
            return self.known.reduce(value, self.found, self.writes, stored_tensor)
        if not tensors.is_plain(value):
            return dtensor.reduce(value, self.specs)
        self.found.append(value)
        self.writes.append(torch_internals.writes_to(value))
        return stored_tensor, (len(self.found) - 1,)


def _on_host(tensor: torch.Tensor, slot: Slot) -> torch.Tensor:
    return tensor if slot.is_raw else tensors.dense(tensor).cpu()


def _digest(
    found: list[torch.Tensor] | Mapping[int, torch.Tensor], slots: list[Slot], into: SharedBuffer | None
) -> bytes:
    """Copies as it goes, so that each byte comes from memory once, and then from the cache."""
    digest = xxhash.xxh3_128()
    for slot in slots:
        on_host = _on_host(found[slot.number], slot)
        address = on_host.data_ptr()
        if not into:
            digest.update(tensors.memory_at(address, slot.size))
            continue
        for start in range(0, slot.size, CACHED_BYTES):
            chunk = tensors.memory_at(address + start, min(CACHED_BYTES, slot.size - start))
            digest.update(chunk)
            into.write(chunk, slot.offset + start)
    return digest.digest()


@stored_as("tensor")
def stored_tensor(index: int) -> torch.Tensor:
    """Stands in a pickle where a tensor was. A reader puts its own function in this one's place."""
    raise pickle.UnpicklingError("a tensor of an archive cannot be read without the archive")
