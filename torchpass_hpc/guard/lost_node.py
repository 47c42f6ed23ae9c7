"""A lost node takes with it what it had not yet sent to the file server.

So a snapshot, which is on a second node, holds the ends of the files that were written last. See
native/recent.c.
"""

import ctypes
import os
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torchpass_hpc.guard.library import RECENT_BYTES, Library

_ENTRY = struct.Struct("Q5q")

_buffer = ctypes.create_string_buffer(RECENT_BYTES)


class _End(NamedTuple):
    path: str
    tail: bytes
    inode: int
    size: int
    may_be_cached: int
    is_own_log: int


def file_ends(library: Library) -> bytes:
    return ctypes.string_at(_buffer, library.native.tp_list_recent(_buffer))


def paths(ends: bytes) -> list[str]:
    return [each.path for each in _entries(ends)]


def later_lines(ends: bytes, is_left: Callable[[str], bool]) -> dict[str, tuple[int, int]] | None:
    """Where the text stands that the rank has appended since. None if its files show any other change."""
    found = {}
    for each in (each for each in _entries(ends) if not is_left(each.path)):
        try:
            with open(each.path, "rb") as file:
                status = os.fstat(file.fileno())
                tail = os.pread(file.fileno(), len(each.tail), each.size - len(each.tail))
        except OSError:
            return None
        is_same = status.st_ino == each.inode and each.tail.startswith(tail)
        if not is_same or not (each.is_own_log or status.st_size == each.size):
            return None
        if status.st_size > each.size:
            found[each.path] = (each.size, status.st_size)
    return found


def repair(ends: bytes, is_left: Callable[[str], bool]) -> str:
    """Writes what is missing. Returns why a file cannot be made whole, if so."""
    for path, tail, inode, end, may_be_cached, _ in _entries(ends):
        try:
            if may_be_cached and not is_left(path) and (lacking := _repair(path, inode, end, tail)):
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


def _entries(ends: bytes) -> Iterator[_End]:
    place = 0
    while place < len(ends):
        *numbers, path_size, tail_size = _ENTRY.unpack_from(ends, place)
        middle = place + _ENTRY.size + path_size
        yield _End(
            os.fsdecode(ends[middle - path_size : middle]), ends[middle : middle + tail_size], *numbers
        )
        place = middle + tail_size
