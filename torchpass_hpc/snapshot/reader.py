"""Reads an archive."""

import io
import os
import pickle
from collections.abc import Sequence
from typing import Any

import msgspec
import torch

from torchpass_hpc import stored
from torchpass_hpc.refusal import Refusal
from torchpass_hpc.snapshot.layout import LiveTensors
from torchpass_hpc.snapshot.staging import Span
from torchpass_hpc.snapshot.writer import Section, stored_tensor
from torchpass_hpc.values import tensors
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
            is_direct = home is not None and home.is_cpu
            tensor = home if is_direct else torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
            assert tensor is not None
            self.reader.read_into(
                tensors.memory(tensor), offset + (0 if buffer else self.section.start), buffer
            )
            if not is_direct:
                tensor = tensor.to(device) if home is None else home.copy_(tensor)
            self.loaded[number] = tensor.requires_grad_(tracked)
        return self.loaded[number]
