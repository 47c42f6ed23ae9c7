"""Reads an archive."""

import io
import os
import pickle
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import torch
import xxhash

from torchpass_hpc import stored
from torchpass_hpc.refusal import Refusal
from torchpass_hpc.snapshot.layout import LiveTensors, ReplicaSlice, key_of
from torchpass_hpc.snapshot.staging import Span
from torchpass_hpc.snapshot.writer import CACHED_BYTES, Section, stored_tensor
from torchpass_hpc.values import fingerprints, known_sums, tensors
from torchpass_hpc.wire.archive_header import HEADER, is_readable, read_needs, slice_of

_FIRST_ELEMENTS = 1024


class SnapshotReader:
    """Loads the sections of one snapshot. It owns the descriptors, until `close`."""

    def __init__(self, descriptors: Sequence[int]) -> None:
        """The rank-local part's, and then its slices' in the order of its needs."""
        self._descriptors = descriptors
        magic, version, offset, size, *_ = HEADER.unpack(self._read(0, HEADER.size))
        if not is_readable(magic, version):
            raise Refusal("the state was written by another version of torchpass; install one on all nodes")
        self._sections = msgspec.msgpack.decode(self._read(offset, size), type=dict[str, Section])
        self._tables: dict[Span, list[tuple[Any, ...]]] = {}
        self._sums: dict[tuple[int, int], int] = {}
        """Of the tensors that have been read or found intact, by their places."""

    def names(self) -> list[str]:
        return list(self._sections)

    def load(self, name: str, live_tensors: LiveTensors | None = None) -> Any:
        """A tree that shares no memory with the archive.

        A tensor that was one of the `live_tensors` is read straight into it, so a GPU needs no room for two.
        """
        return self._unpickle(name, _Unpickler, live_tensors)

    def outline(self, name: str) -> Any:
        """The tree, with an `UnreadTensor` in the place of each tensor."""
        return self._unpickle(name, _OutlineUnpickler, None)

    def _unpickle(self, name: str, kind: "type[_Unpickler]", live_tensors: LiveTensors | None) -> Any:
        section = self._sections[name]
        arrays = [self._read(*span) for span in section.arrays]
        unpickler = kind(io.BytesIO(self._read(*section.skeleton)), buffers=arrays)
        unpickler.reader, unpickler.live_tensors, unpickler.loaded = self, live_tensors or LiveTensors(), {}
        unpickler.section, unpickler.compared = section, set()
        return unpickler.load()

    def get(self, name: str, default: Any = None) -> Any:
        """For a section that some archives lack."""
        return self.load(name) if name in self._sections else default

    def table(self, span: Span) -> list[tuple[Any, ...]]:
        if span not in self._tables:
            self._tables[span] = pickle.loads(self._read(*span))
        return self._tables[span]

    def read_into(self, target: memoryview, offset: int, buffer: int = 0) -> None:
        while target:
            count = os.preadv(self._descriptors[buffer], [target], offset)
            if not count:
                raise Refusal("the snapshot is cut short")
            offset += count
            target = target[count:]

    def is_in(self, home: torch.Tensor, offset: int, buffer: int) -> bool:
        """Whether it holds that tensor already, as when the search follows the registered parts."""
        return known_sums.get(home) == self._sums.get((buffer, offset), -1)

    def begins_like(self, home: torch.Tensor, offset: int, buffer: int) -> bool:
        first = tensors.to_bytes(home.flatten()[:_FIRST_ELEMENTS].cpu())
        return first == self._read(offset, len(first), buffer)

    def note_if_intact(self, homes: Mapping[int, torch.Tensor], buffer: int) -> None:
        """`homes` are all of a slice's, by their offsets. If they still have its key, none need be read."""
        key = read_needs(self._descriptors[0])[buffer - 1]
        extents = array("q", (offset + home.nbytes for offset, home in homes.items()))
        replica_slice = ReplicaSlice(slice_of(key), is_mine=False, is_elsewhere=False, extents=extents)
        if key_of(replica_slice, fingerprints.sample(homes.values()).cpu()) == key:
            for offset, home in homes.items():
                if known_sums.can_keep(home):
                    self._note(home, offset, buffer, known_sums.compute(home))

    def read_tensor(self, target: torch.Tensor, offset: int, buffer: int) -> None:
        """Notes its sum, if a restore has use for that."""
        on_host = target if target.is_cpu else torch.empty_like(target, device="cpu")
        memory, checksum = tensors.memory(on_host), None
        if target.is_cpu and known_sums.can_keep(target):
            running = xxhash.xxh3_64()
            for start in range(0, len(memory), CACHED_BYTES):
                self.read_into(chunk := memory[start : start + CACHED_BYTES], offset + start, buffer)
                running.update(chunk)
            checksum = running.intdigest()
        else:
            self.read_into(memory, offset, buffer)
        if not target.is_cpu:
            target.copy_(on_host)
            checksum = known_sums.compute(target) if known_sums.can_keep(target) else None
        self._note(target, offset, buffer, checksum)

    def close(self) -> None:
        for descriptor in self._descriptors:
            os.close(descriptor)

    def _note(self, tensor: torch.Tensor, offset: int, buffer: int, checksum: int | None) -> None:
        known_sums.note(tensor, checksum)
        if checksum is not None:
            self._sums[buffer, offset] = checksum

    def _read(self, offset: int, size: int, buffer: int = 0) -> bytearray:
        data = bytearray(size)
        self.read_into(memoryview(data), offset, buffer)
        return data


class _Unpickler(stored.Unpickler):
    reader: SnapshotReader
    section: Section
    live_tensors: LiveTensors
    loaded: dict[int, torch.Tensor]
    compared: set[int]
    """The slices that have been compared with the live tensors."""

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._stored_tensor if found is stored_tensor else found

    def _stored_tensor(self, index: int) -> torch.Tensor:
        assert self.section.table
        entry = self.reader.table(self.section.table)[index]
        number, tracked, buffer, offset, dtype, shape, strides, device, name = entry
        if number not in self.loaded:
            home = self.live_tensors.take(name, (dtype, shape, strides, device))
            offset += 0 if buffer else self.section.start
            tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device) if home is None else home
            if home is None or not self._is_in(home, offset, buffer):
                self.reader.read_tensor(tensor, offset, buffer)
            self.loaded[number] = tensor.requires_grad_(tracked)
        return self.loaded[number]

    def _is_in(self, home: torch.Tensor, offset: int, buffer: int) -> bool:
        """A survivor's replicated tensors may be as the snapshot has found them."""
        reader = self.reader
        if reader.is_in(home, offset, buffer):
            return True
        is_open = buffer and buffer not in self.compared and known_sums.can_keep(home)
        if is_open and reader.begins_like(home, offset, buffer):
            self.compared.add(buffer)
            if homes := self._homes_of(buffer):
                reader.note_if_intact(homes, buffer)
        return reader.is_in(home, offset, buffer)

    def _homes_of(self, wanted: int) -> dict[int, torch.Tensor]:
        """Of one slice's tensors, by their offsets. Empty unless each has one."""
        assert self.section.table
        homes = {}
        for _, _, buffer, offset, *layout, name in self.reader.table(self.section.table):
            if buffer == wanted:
                if (home := self.live_tensors.find(name, tuple(layout))) is None:
                    return {}
                homes[offset] = home
        return homes


@dataclass(eq=False)
class UnreadTensor:
    """Good while its reader is open."""

    reader: SnapshotReader
    entry: tuple[Any, ...]
    start: int

    def read(self) -> torch.Tensor:
        """On the CPU, whichever device it was on."""
        _, _, buffer, offset, dtype, shape, strides, *_ = self.entry
        tensor = torch.empty_strided(shape, strides, dtype=dtype)
        self.reader.read_into(tensors.memory(tensor), offset + (0 if buffer else self.start), buffer)
        return tensor


class _OutlineUnpickler(_Unpickler):
    def _stored_tensor(self, index: int) -> Any:
        assert self.section.table
        return UnreadTensor(self.reader, self.reader.table(self.section.table)[index], self.section.start)
