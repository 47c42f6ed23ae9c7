"""Files of Weights & Biases' records: its own `.wandb` files, and the journal of what a run has published."""

import io
import os
import struct
from collections.abc import Iterator
from typing import BinaryIO

from torchpass_hpc.wire import messages as m

_ENTRY = struct.Struct("<qqI")
"""The boundary of the step, and the record's length."""
_BLOCK = 32768
_CHUNK = struct.Struct("<IHB")
_FILE_HEADER = 7
_WHOLE, _FIRST, _LAST = 1, 2, 4


def entry(boundary: m.Boundary, record: bytes) -> bytes:
    return _ENTRY.pack(*boundary, len(record)) + record


def write(path: str, offset: int, entries: bytes) -> None:
    """May be done again after a failure. Closing the file each time takes it to a network disk at once."""
    if not offset:
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
    with (
        io.FileIO(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "w") as raw,
        io.BufferedWriter(raw) as file,
    ):
        file.seek(offset)
        file.write(entries)


def read_journal(path: str) -> tuple[list[tuple[m.Boundary, bytes]], int]:
    """Its entries and its length, once an entry that a killed process left half written has been cut off."""
    with io.FileIO(path) as file:
        content = file.readall()
    entries, offset = [], 0
    while (start := offset + _ENTRY.size) <= len(content):
        loop, turn, length = _ENTRY.unpack_from(content, offset)
        if not length or start + length > len(content):
            break
        entries.append(((loop, turn), content[start : (offset := start + length)]))
    if offset < len(content):
        os.truncate(path, offset)
    return entries, offset


def read_run_file(file: BinaryIO) -> Iterator[bytes]:
    """The records of a `.wandb` file, which has LevelDB's log format, up to the first that is cut short."""
    offset, record = _FILE_HEADER, b""
    while block := file.read(_BLOCK):
        while (start := offset + _CHUNK.size) <= len(block):
            _, length, kind = _CHUNK.unpack_from(block, offset)
            if not kind or (offset := start + length) > len(block):
                break
            record = block[start:offset] if kind in (_WHOLE, _FIRST) else record + block[start:offset]
            if kind in (_WHOLE, _LAST):
                yield record
        offset = 0
