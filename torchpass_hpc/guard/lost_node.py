"""A lost node takes with it what it had not yet sent to the file server.

So a snapshot, which is on a second node, holds the ends of the files that were written last. See
native/recent.c.
"""

import ctypes
import os
import struct
from collections.abc import Callable, Iterator

from torchpass_hpc.guard.library import RECENT_BYTES, Library

_ENTRY = struct.Struct("Q3q")

_buffer = ctypes.create_string_buffer(RECENT_BYTES)


def file_ends(library: Library) -> bytes:
    return ctypes.string_at(_buffer, library.native.tp_list_recent(_buffer))


def repair(ends: bytes, is_left: Callable[[str], bool]) -> str:
    """Writes what is missing. Returns why a file cannot be made whole, if so."""
    for path, inode, end, tail in _entries(ends):
        try:
            if not is_left(path) and (lacking := _repair(path, inode, end, tail)):
                return f"{path} lacks {lacking} bytes from before the snapshot, which were lost with a node"
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            return f"{path} may lack its last bytes, which were lost with a node ({error.strerror})"
    return ""


def _repair(path: str, inode: int, end: int, tail: bytes) -> int:
    """Leaves alone a file that another process has replaced or rewritten."""
    with open(path, "rb") as file:
        status, start = os.fstat(file.fileno()), end - len(tail)
        found = os.pread(file.fileno(), len(tail), start)
    if status.st_ino != inode or found == tail:
        return 0
    if status.st_size < start:
        return end - status.st_size
    # Where later text has arrived first, there is a hole.
    if tail.startswith(found if b"\0" in tail else found.rstrip(b"\0")):
        with open(path, "r+b") as file:
            file.seek(start)
            file.write(tail)
    return 0


def _entries(ends: bytes) -> Iterator[tuple[str, int, int, bytes]]:
    place = 0
    while place < len(ends):
        inode, end, path_size, tail_size = _ENTRY.unpack_from(ends, place)
        middle = place + _ENTRY.size + path_size
        yield os.fsdecode(ends[middle - path_size : middle]), inode, end, ends[middle : middle + tail_size]
        place = middle + tail_size
