"""Writes an archive: named trees in shared memory, where tensors and arrays lie as raw bytes.

Only the shape of a tree, and leaves that are neither, are pickled.
"""

import io
import pickle
from typing import Any

import msgspec
import torch

from torchpass_hpc.parallel import dtensor
from torchpass_hpc.state import fingerprints, shares, staging, tensors
from torchpass_hpc.state.block import Block, Span
from torchpass_hpc.state.residents import Residents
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
        self.head.size = archive_header.HEADER.size
        self.residents = Residents()
        self.addresses: set[int] = set()
        """Of the tensors written so far."""
        self.shares: list[Share] = []
        self.keys: list[str] = []
        self._sections: dict[str, Section] = {}
        self._slices: dict[object, list[Share]] = {}
        self._copies: list[staging.Copy] = []
        self._samples: dict[str, tuple[bytes, torch.Tensor]] = {}

    def add(self, name: str, tree: object) -> None:
        """`tree` may change once it has been flushed."""
        skeleton = io.BytesIO()
        arrays: list[Span] = []
        pickler = _Pickler(
            skeleton, 5, buffer_callback=lambda array: arrays.append(self.head.append(array.raw()))
        )
        pickler.writer, pickler.written = self, {}
        pickler.dump(tree)
        self._sections[name] = Section(self.head.append(skeleton.getbuffer()), arrays)

    def place(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        """Returns what a reader needs to find it."""
        resident, dense = self.residents.find(tensor), tensors.dense(tensor)
        self.addresses.add(tensor.data_ptr())
        slices = []
        if resident and resident.replicas:
            topic = (resident.replicas, resident.kind, dense.device)
            slices = self._slices[topic] = self._slices.get(topic) or self._sharing.slices(*topic)
        share = shares.lightest(slices) if slices else None
        if share and not share.contents and len(self.shares) < MAX_DESCRIPTORS - 1:
            self.shares.append(share)
        number = next((number for number, each in enumerate(self.shares, 1) if each is share), 0)
        offset = share.add(dense) if share and number else self.head.claim(dense.nbytes)
        if not number:
            self._copy(dense, self.head, offset)
        home = resident.name if resident and resident.kind != "gradients" else None
        return number, offset, dense.dtype, tuple(dense.shape), dense.stride(), str(tensor.device), home

    def flush(self) -> None:
        """Copies what is replicated, and starts to copy what is on a GPU."""
        on_gpus: dict[torch.device, list[Share]] = {}
        for share in (share for share in self.shares if share.contents):
            if share.is_mine:
                block = self._blocks[share.name] = self._blocks.get(share.name) or Block()
                block.size = share.size
                for offset, dense in share.contents:
                    self._copy(dense, block, offset)
            first = share.contents[0][1]
            if staging.is_on_gpu(first):
                on_gpus.setdefault(first.device, []).append(share)
            else:
                self._note(share, fingerprints.sample(dense for _, dense in share.contents))
        for device in {*on_gpus, *(copy.source.device for copy in self._copies)}:
            sampled = on_gpus.get(device, [])
            copies = [copy for copy in self._copies if copy.source.device == device]
            started = staging.Staging(device, copies, [[each for _, each in s.contents] for s in sampled])
            self._stagings.append(started)
            for share, sample in zip(sampled, started.samples, strict=True):
                self._note(share, sample)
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
        self.keys = [shares.key_of(share.name, *self._samples[share.name]) for share in self.shares]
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

    def _note(self, share: Share, sample: torch.Tensor) -> None:
        self._samples[share.name] = (shares.layout_of(share), sample)
        share.contents = []

    def _wait(self) -> None:
        stagings, self._stagings = self._stagings, []
        for each in stagings:
            each.wait()


class _Pickler(pickle.Pickler):
    """Parameters, sparse tensors and subclasses reduce to plain tensors, which then come through here."""

    writer: Writer
    written: dict[object, tuple[torch.Tensor, tuple[Any, ...]]]

    def reducer_override(self, value: Any) -> Any:
        return dtensor.reduce(value)

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        if not tensors.is_plain(value):
            return None
        # Tied weights are two objects in a state_dict.
        tracked = value.requires_grad and value.is_leaf
        same = (tensors.identity(value), tracked) if value.numel() else id(value)
        if same not in self.written:
            self.written[same] = (value, (len(self.written), tracked, *self.writer.place(value)))
        return self.written[same][1]
