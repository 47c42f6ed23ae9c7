"""The little that an agent reads of an archive.

A snapshot is a *head* with the rank-local state, and *slices* of state that other ranks have too.
A slice's key is `<replica set>:<slice>#<fingerprint>`, so any slice with that key will do.
"""

import os
import struct

import msgspec

Span = tuple[int, int]
"""An offset and a size."""

VERSION = 7
_OLDEST = 3
MAGIC = b"torchpas"
HEADER = struct.Struct("<8sIQQQQ")
"""The magic and the version, then the offset and size of the table of contents, and of the needs."""


def is_readable(magic: bytes, version: int) -> bool:
    return magic == MAGIC and _OLDEST <= version <= VERSION


def read_needs(descriptor: int) -> tuple[str, ...]:
    """The keys of a head's slices. None for another version's, which the worker then refuses by name."""
    magic, version, _, _, offset, size = HEADER.unpack(
        os.pread(descriptor, HEADER.size, 0).ljust(HEADER.size)
    )
    if not is_readable(magic, version):
        return ()
    return msgspec.msgpack.decode(os.pread(descriptor, size, offset), type=tuple[str, ...])


class _Section(msgspec.Struct):
    start: int = 0
    numbers: tuple[Span, ...] = ()


def spans_of_numbers(descriptor: int, size: int) -> list[Span]:
    """Where a piece holds only the values of tensors, and so no pickle. A slice holds nothing else."""
    magic, _, offset, length, *_ = HEADER.unpack(os.pread(descriptor, HEADER.size, 0).ljust(HEADER.size))
    if magic != MAGIC:
        return [(0, size)]
    if offset + length > size:
        return []
    try:
        sections = msgspec.msgpack.decode(os.pread(descriptor, length, offset), type=dict[str, _Section])
    except (msgspec.DecodeError, UnicodeDecodeError):  # Its worker is overwriting it, and will say so.
        return []
    return sorted(
        {(each.start + start, count) for each in sections.values() for start, count in each.numbers}
    )


def slice_of(key: str) -> str:
    return key.partition("#")[0]


def set_of(key: str) -> str:
    return key.partition(":")[0]


def replicas_named_in(key: str) -> str:
    """A replica set's name is `<kind of state>-<kind of device>-<its ranks>`."""
    return set_of(key).split("-", 2)[2]
