"""Named trees in one block of shared memory. Tensors and arrays lie there as raw bytes.

Only the shape of a tree, and leaves that are neither, are pickled. The block starts with a header that
locates a table of contents at its end.
"""

import io
import os
import pickle
import struct
from contextlib import suppress
from typing import Any

import msgspec
import torch

from torchpass_hpc.refusal import Refusal
from torchpass_hpc.state import tensors
from torchpass_hpc.wire import shared_memory

VERSION = 1
_HEADER = struct.Struct("<8sIQQ")
_MAGIC = b"torchpas"

Span = tuple[int, int]


class _Section(msgspec.Struct):
    skeleton: Span
    arrays: list[Span]


class Writer:
    def __init__(self) -> None:
        self.descriptor = shared_memory.create()
        self.restart()

    def restart(self) -> None:
        """Writes over the same memory. Fresh pages cost several times as much as the copy itself."""
        self._end = _HEADER.size
        self._sections: dict[str, _Section] = {}
        self.addresses: set[int] = set()
        """Of the tensors written so far."""

    def reserve(self, size: int) -> None:
        with suppress(OSError):  # Writing will report it.
            os.posix_fallocate(self.descriptor, 0, size)

    def add(self, name: str, tree: object) -> None:
        """Copies at once, so `tree` may change afterwards."""
        skeleton = io.BytesIO()
        arrays: list[Span] = []
        pickler = _Pickler(skeleton, 5, buffer_callback=lambda array: arrays.append(self.append(array.raw())))
        pickler.writer, pickler.written = self, {}
        pickler.dump(tree)
        self._sections[name] = _Section(self.append(skeleton.getbuffer()), arrays)

    def finish(self) -> int:
        """Returns the size in bytes."""
        contents = self.append(memoryview(msgspec.msgpack.encode(self._sections)))
        os.pwrite(self.descriptor, _HEADER.pack(_MAGIC, VERSION, *contents), 0)
        return self._end

    def append(self, data: memoryview) -> Span:
        span = (self._end, len(data))
        while data:
            written = os.pwrite(self.descriptor, data, self._end)
            self._end += written
            data = data[written:]
        return span

    def close(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)
            self.descriptor = -1


class Reader:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        magic, version, *contents = _HEADER.unpack(self._read(0, _HEADER.size))
        if (magic, version) != (_MAGIC, VERSION):
            raise Refusal("the state was written by another version of torchpass; install one on all nodes")
        self._sections = msgspec.msgpack.decode(self._read(*contents), type=dict[str, _Section])

    def names(self) -> list[str]:
        return list(self._sections)

    def load(self, name: str) -> Any:
        """A tree that shares no memory with the archive, or with an earlier load."""
        section = self._sections[name]
        arrays = [self._read(*span) for span in section.arrays]
        unpickler = _Unpickler(io.BytesIO(self._read(*section.skeleton)), buffers=arrays)
        unpickler.reader, unpickler.loaded = self, {}
        return unpickler.load()

    def read_into(self, target: memoryview, offset: int) -> None:
        while target:
            count = os.preadv(self._descriptor, [target], offset)
            if not count:
                raise Refusal("the snapshot is cut short")
            offset += count
            target = target[count:]

    def close(self) -> None:
        os.close(self._descriptor)

    def _read(self, offset: int, size: int) -> bytearray:
        data = bytearray(size)
        self.read_into(memoryview(data), offset)
        return data


class _Pickler(pickle.Pickler):
    """Parameters, sparse tensors and subclasses reduce to plain tensors, which then come through here."""

    writer: Writer
    written: dict[int, tuple[torch.Tensor, tuple[Any, ...]]]

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        if not tensors.is_plain(value):
            return None
        if id(value) not in self.written:
            dense = tensors.dense_on_cpu(value)
            offset, _ = self.writer.append(tensors.memory(dense))
            self.writer.addresses.add(value.data_ptr())
            tracked = value.requires_grad and value.is_leaf
            layout = (dense.dtype, tuple(dense.shape), dense.stride(), str(value.device), tracked)
            self.written[id(value)] = (value, (len(self.written), offset, *layout))
        return self.written[id(value)][1]


class _Unpickler(pickle.Unpickler):
    reader: Reader
    loaded: dict[int, torch.Tensor]

    def persistent_load(self, reference: Any) -> torch.Tensor:
        number, offset, dtype, shape, strides, device, tracked = reference
        if number not in self.loaded:
            tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
            self.reader.read_into(tensors.memory(tensor), offset)
            self.loaded[number] = tensor.to(device).requires_grad_(tracked)
        return self.loaded[number]
