"""Reads an archive."""

import io
import os
import pickle
from collections.abc import Sequence
from typing import Any

import msgspec
import torch
import xxhash

from torchpass_hpc import stored
from torchpass_hpc.refusal import Refusal
from torchpass_hpc.snapshot.layout import LiveTensors
from torchpass_hpc.snapshot.staging import Span
from torchpass_hpc.snapshot.writer import CACHED_BYTES, Section, stored_tensor
from torchpass_hpc.values import known_sums, tensors
from torchpass_hpc.wire.archive_header import HEADER, is_readable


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
        """Of the tensors that have been read, by their places."""

    def names(self) -> list[str]:
        return list(self._sections)

    def load(self, name: str, live_tensors: LiveTensors | None = None) -> Any:
        """A tree that shares no memory with the archive.

        A tensor that was one of the `live_tensors` is read straight into it, so a GPU needs no room for two.
        """
        section = self._sections[name]
        arrays = [self._read(*span) for span in section.arrays]
        unpickler = _Unpickler(io.BytesIO(self._read(*section.skeleton)), buffers=arrays)
        unpickler.reader, unpickler.live_tensors, unpickler.loaded = self, live_tensors or LiveTensors(), {}
        unpickler.section = section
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

    def read_tensor(self, target: torch.Tensor, offset: int, buffer: int) -> int | None:
        """Returns its sum, if a restore has use for that."""
        memory = tensors.memory(target)
        if not known_sums.can_keep(target):
            self.read_into(memory, offset, buffer)
            return None
        checksum = xxhash.xxh3_64()
        for start in range(0, len(memory), CACHED_BYTES):
            self.read_into(chunk := memory[start : start + CACHED_BYTES], offset + start, buffer)
            checksum.update(chunk)
        self._sums[buffer, offset] = checksum.intdigest()
        return checksum.intdigest()

    def close(self) -> None:
        for descriptor in self._descriptors:
            os.close(descriptor)

    def _read(self, offset: int, size: int) -> bytearray:
        data = bytearray(size)
        self.read_into(memoryview(data), offset)
        return data


class _Unpickler(stored.Unpickler):
    reader: SnapshotReader
    section: Section
    live_tensors: LiveTensors
    loaded: dict[int, torch.Tensor]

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
            if home is not None and self.reader.is_in(home, offset, buffer):
                tensor = home
            elif home is not None and home.is_cpu:
                known_sums.note(tensor := home, self.reader.read_tensor(home, offset, buffer))
            else:
                on_host = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
                checksum = self.reader.read_tensor(on_host, offset, buffer)
                tensor = on_host.to(device) if home is None else home.copy_(on_host)
                known_sums.note(tensor, checksum)
            self.loaded[number] = tensor.requires_grad_(tracked)
        return self.loaded[number]
