"""Writes an archive: named trees in shared memory, where tensors and arrays lie as raw bytes.

Only the shape of a tree, and leaves that are neither, are pickled.
"""

import io
import pickle
from typing import Any

import msgspec
import torch

from torchpass_hpc.parallel import dtensor
from torchpass_hpc.state import shares, staging, tensors
from torchpass_hpc.state.block import Block, Span
from torchpass_hpc.state.residents import Resident, Residents
from torchpass_hpc.state.shares import Share, Sharing
from torchpass_hpc.wire import archive_header
from torchpass_hpc.wire.packets import MAX_DESCRIPTORS


class Section(msgspec.Struct):
    skeleton: Span
    arrays: list[Span]


class Writer:
    """`add` the trees, `flush`, and once `is_done`, `finish`. Then `restart`, to use the memory again."""

    def __init__(self, sharing: Sharing | None = None) -> None:
        self.head = Block()
        self.overlaps = True
        """Whether parameters and optimizer state may still be on their way off a GPU as the step runs."""
        self._sharing = sharing or Sharing()
        self._blocks: dict[str, Block] = {}
        self._stagings: list[staging.Staging] = []
        self.restart()

    def restart(self) -> None:
        self._wait()
        for block in (self.head, *self._blocks.values()):
            block.map_written()
        self.head.size = archive_header.HEADER.size
        self.residents = Residents()
        self.addresses: set[int] = set()
        """Of the tensors written so far."""
        self.shares: list[Share] = []
        self.keys: list[str] = []
        self._sections: dict[str, Section] = {}
        self._slices: dict[object, list[Share]] = {}
        self._copies: list[staging.Copy] = []

    def add(self, name: str, tree: object) -> None:
        """`tree` may change once it has been flushed."""
        skeleton = io.BytesIO()
        arrays: list[Span] = []
        pickler = _Pickler(
            skeleton, 5, buffer_callback=lambda array: arrays.append(self.head.append(array.raw()))
        )
        pickler.writer, pickler.written, pickler.specs = self, {}, {}
        pickler.dump(tree)
        self._sections[name] = Section(self.head.append(skeleton.getbuffer()), arrays)

    def place(self, tensor: torch.Tensor, device: str, is_dense: bool) -> tuple[Any, ...]:
        """Returns what a reader needs to find it."""
        resident = self.residents.find(tensor)
        dense = tensor if is_dense else tensors.dense(tensor)
        share = self._share_for(resident, device) if resident else None
        offset = share.add(dense) if share else self.head.claim(dense.nbytes)
        if not share:
            self._copy(dense, self.head, offset)
        home = resident.name if resident and resident.kind != "gradients" else None
        return (
            share.number if share else 0,
            offset,
            dense.dtype,
            (*dense.shape,),
            dense.stride(),
            device,
            home,
        )

    def flush(self) -> None:
        """Copies what is replicated, and starts to copy what is on a GPU."""
        on_gpus: dict[torch.device, list[Share]] = {}
        for share in (share for share in self.shares if share.contents):
            block, first = None, share.contents[0][1]
            if share.is_mine:
                block = self._blocks[share.name] = self._blocks.get(share.name) or Block()
                block.size = share.size
            if staging.is_on_gpu(first):
                on_gpus.setdefault(first.device, []).append(share)
                if block:
                    for offset, dense in share.contents:
                        self._copy(dense, block, offset)
            else:
                share.sample, share.contents = share.digest(into=block), []
        for device in {*on_gpus, *(copy.source.device for copy in self._copies)}:
            sampled = on_gpus.get(device, [])
            copies = [copy for copy in self._copies if copy.source.device == device]
            started = staging.Staging(device, copies, [[each for _, each in s.contents] for s in sampled])
            self._stagings.append(started)
            for share, sample in zip(sampled, started.samples, strict=True):
                share.sample, share.contents = sample, []
        self.residents, self._slices, self._copies = Residents(), {}, []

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
        if self._copies or self._slices:
            self.flush()
            self._wait()
        self.keys = [shares.key_of(share) for share in self.shares]
        contents = self.head.append(memoryview(msgspec.msgpack.encode(self._sections)))
        needs = self.head.append(memoryview(msgspec.msgpack.encode(self.keys)))
        header = archive_header.HEADER.pack(archive_header.MAGIC, archive_header.VERSION, *contents, *needs)
        self.head.write(memoryview(header), 0)
        return {
            key: self._blocks[share.name]
            for key, share in zip(self.keys, self.shares, strict=True)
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

    def _copy(self, dense: torch.Tensor, block: Block, offset: int) -> None:
        if staging.is_on_gpu(dense) and dense.nbytes:
            resident = self.residents.find(dense)
            is_steady = self.overlaps and resident is not None and resident.kind != "gradients"
            self._copies.append(staging.Copy(dense, block, offset, is_steady))
        else:
            on_host = dense.cpu()
            block.write(tensors.memory(on_host), offset)

    def _share_for(self, resident: Resident, device: str) -> Share | None:
        if not resident.replicas:
            return None
        topic = (resident.replicas, resident.kind, device)
        if not (slices := self._slices.get(topic)):
            slices = self._slices[topic] = self._sharing.slices(*topic)
        share = shares.lightest(slices)
        if not share.number and len(self.shares) < MAX_DESCRIPTORS - 1:
            self.shares.append(share)
            share.number = len(self.shares)
        return share if share.number else None

    def _wait(self) -> None:
        stagings, self._stagings = self._stagings, []
        for each in stagings:
            each.wait()


class _Pickler(pickle.Pickler):
    """Parameters, sparse tensors and subclasses reduce to plain tensors, which then come through here.

    `persistent_id` would be called for every number and string too.
    """

    writer: Writer
    written: dict[object, tuple[torch.Tensor, tuple[Any, ...]]]
    specs: dict[int, Any]

    def reducer_override(self, value: Any) -> Any:
        if not tensors.is_plain(value):
            return dtensor.reduce(value, self.specs)
        # Tied weights are two objects in a state_dict.
        has_grad, identity = value.requires_grad, tensors.identity(value)
        tracked = has_grad and value.is_leaf
        same = (identity, tracked) if value.nbytes else id(value)
        if not (known := self.written.get(same)):
            address, *_, is_conj, is_neg = identity
            self.writer.addresses.add(address)
            device = "cpu" if value.is_cpu else str(value.device)
            is_dense = device == "cpu" and value.is_contiguous() and not (has_grad or is_conj or is_neg)
            reference = (len(self.written), tracked, *self.writer.place(value, device, is_dense))
            known = self.written[same] = (value, reference)
        return stored_tensor, known[1]


def stored_tensor(*reference: Any) -> torch.Tensor:
    """Stands in a pickle where a tensor was. A reader puts its own function in this one's place."""
    raise pickle.UnpicklingError("a tensor of an archive cannot be read without the archive")
