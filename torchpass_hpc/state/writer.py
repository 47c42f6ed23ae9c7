"""Writes an archive: named trees in shared memory, where tensors and arrays lie as raw bytes.

Only the shape of a tree, and leaves that are neither, are pickled.
"""

import io
import pickle
from typing import Any

import msgspec
import torch
import xxhash

from torchpass_hpc.parallel import dtensor
from torchpass_hpc.refusal import Refusal
from torchpass_hpc.state import shares, staging, tensors
from torchpass_hpc.state.arrangement import Arrangement, Slot, forms_of
from torchpass_hpc.state.block import Block, Span
from torchpass_hpc.state.residents import Residents
from torchpass_hpc.state.shares import Share, Sharing
from torchpass_hpc.stored import stored_as
from torchpass_hpc.wire import archive_header

_CACHED_BYTES = 1 << 18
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
    """Where the table's offsets in the head count from."""


class Writer:
    """`add` the trees, `flush`, and once `is_done`, `finish`. Then `restart`, to use the memory again."""

    def __init__(self, sharing: Sharing | None = None) -> None:
        self.head = Block()
        self.overlaps = True
        """Whether parameters and optimizer state may still be on their way off a GPU as the step runs."""
        self._sharing = sharing or Sharing()
        self._blocks: dict[str, Block] = {}
        self._stagings: list[staging.Staging] = []
        self._arrangement: Arrangement | None = None
        self._specs = dtensor.PackedSpecs()
        self.restart()

    def restart(self) -> None:
        self._wait()
        for block in (self.head, *self._blocks.values()):
            block.map_written()
        self.head.size = archive_header.HEADER.size
        self.residents = Residents()
        """For the first flush."""
        self.addresses: set[int] = set()
        """Of the tensors added so far."""
        self.shares: dict[Share, bytes | torch.Tensor] = {}
        """Each with a digest of its contents. A GPU gives fingerprints instead, and fills them in later."""
        self._sections: dict[str, Section] = {}
        self._unflushed: list[Section] = []
        self._found: list[torch.Tensor] = []
        self._writes: list[int] = []
        self._specs.forget_unused()

    def add(self, name: str, tree: object) -> None:
        """`tree` may change once it has been flushed."""
        skeleton, known = io.BytesIO(), len(self._found)
        arrays: list[Span] = []
        pickler = _Pickler(
            skeleton, 5, buffer_callback=lambda array: arrays.append(self.head.append(array.raw()))
        )
        pickler.found, pickler.writes, pickler.specs = self._found, self._writes, self._specs
        pickler.dump(tree)
        self.addresses.update(map(torch.Tensor.data_ptr, self._found[known:]))
        self._sections[name] = Section(self.head.append(skeleton.getbuffer()), arrays)
        self._unflushed.append(self._sections[name])

    def flush(self) -> None:
        """Copies the tensors that are on the CPU, and starts to copy those on a GPU."""
        found, writes, sections, residents = self._found, self._writes, self._unflushed, self.residents
        self._found, self._writes, self._unflushed, self.residents = [], [], [], Residents()
        if not found:
            return
        if writes != list(map(tensors.writes_to, found)):
            raise Refusal(_OVERWRITTEN)
        forms = forms_of(found, residents)
        if not (self._arrangement and self._arrangement.fits(forms, self._sharing)):
            self._arrangement = Arrangement(found, forms, self._sharing)
        table = self.head.append(memoryview(self._arrangement.table))
        start = self.head.claim(self._arrangement.own_size)
        for section in sections:
            section.table, section.start = table, start
        self._copy(found, self._arrangement, start)

    def is_done(self) -> bool:
        return all(each.is_done() for each in self._stagings)

    def is_intact(self) -> bool:
        return all(each.is_intact() for each in self._stagings)

    @property
    def size(self) -> int:
        return self.head.size + sum(share.size for share in self.shares if share.is_mine)

    @property
    def is_staged(self) -> bool:
        return bool(self._stagings)

    def hold_back(self) -> None:
        for each in self._stagings:
            each.hold_back()

    def finish(self) -> dict[str, Block]:
        """Returns the shares that this rank has copied, by their keys."""
        if self._found:
            self.flush()
            self._wait()
        keys = [shares.key_of(share, sample) for share, sample in self.shares.items()]
        contents = self.head.append(memoryview(msgspec.msgpack.encode(self._sections)))
        needs = self.head.append(memoryview(msgspec.msgpack.encode(keys)))
        header = archive_header.HEADER.pack(archive_header.MAGIC, archive_header.VERSION, *contents, *needs)
        self.head.write(memoryview(header), 0)
        return {
            key: self._blocks[share.name]
            for key, share in zip(keys, self.shares, strict=True)
            if share.is_mine
        }

    def touch_like(self, other: "Writer") -> None:
        self.head.touch(other.head.size)
        for name, block in other._blocks.items():
            self._blocks[name] = self._blocks.get(name) or Block()
            self._blocks[name].touch(block.size)

    def close(self) -> None:
        self._wait()
        for block in (self.head, *self._blocks.values()):
            block.close()

    def _copy(self, found: list[torch.Tensor], arrangement: Arrangement, start: int) -> None:
        copies: list[staging.Copy] = []
        sampled: dict[Share, list[torch.Tensor]] = {}

        def stage(slot: Slot, dense: torch.Tensor, block: Block, start: int = 0) -> None:
            copies.append(staging.Copy(dense, block, start + slot.offset, self.overlaps and slot.is_steady))

        for slot in arrangement.own:
            tensor = found[slot.number]
            if not slot.is_raw and slot.size and staging.is_on_gpu(tensor):
                stage(slot, tensors.dense(tensor), self.head, start)
            else:
                on_host = _on_host(tensor, slot)
                self.head.write(tensors.memory_at(on_host.data_ptr(), slot.size), start + slot.offset)
        for share, slots in arrangement.shares.items():
            block = self._block_of(share)
            if not staging.is_on_gpu(found[slots[0].number]):
                self.shares[share] = _digest(found, slots, into=block)
                continue
            self.shares[share], sampled[share] = b"", [tensors.dense(found[slot.number]) for slot in slots]
            for slot, dense in zip(slots, sampled[share], strict=True):
                if block:
                    stage(slot, dense, block)
        self._start(copies, sampled)

    def _block_of(self, share: Share) -> Block | None:
        if not share.is_mine:
            return None
        block = self._blocks[share.name] = self._blocks.get(share.name) or Block()
        block.size = share.size
        return block

    def _start(self, copies: list[staging.Copy], sampled: dict[Share, list[torch.Tensor]]) -> None:
        for device in {*(each[0].device for each in sampled.values()), *(c.source.device for c in copies)}:
            here = {share: each for share, each in sampled.items() if each[0].device == device}
            started = staging.Staging(
                device, [copy for copy in copies if copy.source.device == device], list(here.values())
            )
            self._stagings.append(started)
            self.shares.update(zip(here, started.samples, strict=True))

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

    def reducer_override(self, value: Any) -> Any:
        if not tensors.is_plain(value):
            return dtensor.reduce(value, self.specs)
        self.found.append(value)
        self.writes.append(tensors.writes_to(value))
        return stored_tensor, (len(self.found) - 1,)


def _on_host(tensor: torch.Tensor, slot: Slot) -> torch.Tensor:
    return tensor if slot.is_raw else tensors.dense(tensor).cpu()


def _digest(found: list[torch.Tensor], slots: list[Slot], into: Block | None) -> bytes:
    """Copies as it goes, so that each byte comes from memory once, and then from the cache."""
    digest = xxhash.xxh3_128()
    for slot in slots:
        on_host = _on_host(found[slot.number], slot)
        address = on_host.data_ptr()
        for start in range(0, slot.size, _CACHED_BYTES):
            chunk = tensors.memory_at(address + start, min(_CACHED_BYTES, slot.size - start))
            digest.update(chunk)
            if into:
                into.write(chunk, slot.offset + start)
    return digest.digest()


@stored_as("tensor")
def stored_tensor(index: int) -> torch.Tensor:
    """Stands in a pickle where a tensor was. A reader puts its own function in this one's place."""
    raise pickle.UnpicklingError("a tensor of an archive cannot be read without the archive")
