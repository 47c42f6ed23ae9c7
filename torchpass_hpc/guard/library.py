"""The preloaded C library, and the memory that it shares among a rank's processes. See native/guard.h."""

import ctypes
import enum
import fcntl
import os
from collections.abc import Iterator
from ctypes import c_char, c_int32, c_int64, c_uint32, c_uint64
from typing import Any

from torchpass_hpc.wire import shared_memory
from torchpass_hpc.wire.guard_library import VARIABLE

NO_SNAPSHOT = -1
RECENT_BYTES = 32 * (9 * 8 + 4096 + (1 << 14))

_MAGIC = 0x7470677561726431
_PATH, _ENTRIES, _NOTES = c_char * 4096, 1 << 18, 1 << 24
_HIGH_DESCRIPTOR = 800


class Flag(enum.IntFlag):
    UNGUARDED = 1 << 0
    OWN = 1 << 1
    GONE = 1 << 2
    PRIVATE = 1 << 3
    ALIAS = 1 << 4
    CREATED = 1 << 6
    REMOVED = 1 << 7
    UNLISTED = 1 << 8
    UNDONE = 1 << 10
    REPEATED = 1 << 11
    EXPLAINED = 1 << 12
    NATIVE = 1 << 13
    APPENDED = 1 << 14
    NEW_DISK = 1 << 15
    MOUNT = 1 << 16
    UNKEPT = 1 << 19


class Mode(enum.IntFlag):
    RECORDING = 1
    UP = 2
    HIDING = 4
    NOTING_READS = 8


class Entry(ctypes.Structure):
    _fields_ = (
        *(("key", c_uint64), ("flags", c_uint32)),
        *((name, c_int32) for name in ("misses", "listings", "repeated")),
    )


class Shared(ctypes.Structure):
    _fields_ = (
        ("magic", c_uint64),
        *((name, c_int64) for name in ("snapshot", "gap", "latest", "step", "unnoted_from", "unnoted_until")),
        *((name, c_uint32) for name in ("mode", "generation", "segment", "noted", "opens", "trashed")),
        *((name, c_uint32) for name in ("repeats", "journalled", "posted", "answered")),
        *(("is_served", c_uint32), ("is_recent_locked", c_uint32), ("does_more", c_int64)),
        *(("failure", c_int64), ("device", c_uint64), ("streams", c_uint64 * 4), ("machine", c_uint64)),
        *((name, _PATH) for name in ("private_folder", "journal", "trash", "library", "originals")),
        *((name, c_char * 64) for name in ("address", "spool", "writer", "trash_name")),
        ("node", c_char * 256),
        *(("recent", c_char * RECENT_BYTES), ("entries", Entry * _ENTRIES), ("notes", c_char * _NOTES)),
    )


def is_preloaded() -> bool:
    return hasattr(ctypes.CDLL(None), "tp_attach")


class Library:
    """This process's view of the guard's shared memory, which it makes unless a parent has."""

    def __init__(self) -> None:
        self.native = ctypes.CDLL(None, use_errno=True)
        self.native.tp_attach.restype = ctypes.c_void_p
        self.native.tp_entry.restype = ctypes.POINTER(Entry)
        self.native.tp_age.restype = c_int64
        self.native.tp_mark.argtypes = self.native.tp_set_born.argtypes = (c_int64,)
        self.native.tp_announce.argtypes = (ctypes.c_void_p, c_int64)
        self.native.tp_is_mapped.argtypes = (ctypes.c_void_p,)
        self.native.tp_is_mapped.restype = self.native.tp_send.restype = ctypes.c_bool
        # A program that the launcher has started may have started this one.
        memory = self.native.tp_attach(os.environb.get(VARIABLE.encode(), b""))
        self.is_inherited = bool(memory)
        self.shared = Shared.from_address(memory or self._create())
        self._notes = ctypes.addressof(self.shared) + Shared.notes.offset
        self._repeats_end = _NOTES // 2 + 2 * 4096

    def entry(self, path: str) -> Any:
        """One that leads nowhere if the table is full."""
        found = self.native.tp_entry(os.fsencode(path), True)
        return found.contents if found else Entry()

    def flags(self, path: str) -> Flag:
        found = self.native.tp_entry(os.fsencode(path), False)
        return Flag(found.contents.flags if found else 0)

    def set(self, path: str, flags: Flag) -> None:
        self.entry(path).flags |= flags

    def clear_all(self, flags: Flag) -> None:
        self.native.tp_clear_flags(int(flags))

    def notes(self, start: int = 0) -> Iterator[tuple[str, str, str]]:
        """What the library has noted since `shared.noted` was `start`: a letter, a path and more."""
        fields = os.fsdecode(ctypes.string_at(self._notes + start, self.shared.noted - start)).split("\0")
        for first, more in zip(fields[::2], fields[1::2], strict=False):
            if first:
                yield first[0], first[1:], more

    def set_repeats(self, texts: dict[str, tuple[bytes, bool]], forgotten: list[str]) -> list[str]:
        """By path: lines that are there already, and whether only the very same text counts as a repeat.

        Returns the paths for which there is no room.
        """
        for path in forgotten:
            self.entry(path).repeated = 0
        place = self._repeats_end
        for path, (text, is_exact) in texts.items():
            block = bytes((c_uint32 * 3)(len(text), 0, is_exact)) + text
            if place + len(block) <= _NOTES:
                ctypes.memmove(self._notes + place, block, len(block))
                self.entry(path).repeated = place
                place += len(block) + -len(block) % 4
        return [path for path in texts if not self.entry(path).repeated]

    def repeated_bytes(self, path: str) -> int:
        """How much of that text the steps have come past."""
        place = self.entry(path).repeated
        return c_uint32.from_address(self._notes + place + 4).value if place else 0

    def written_descriptors(self) -> list[int]:
        found = (ctypes.c_int * 4096)()
        self.native.tp_list_written(found)
        return found[1 : 1 + found[0]]

    def _create(self) -> int:
        first = shared_memory.create()
        os.ftruncate(first, ctypes.sizeof(Shared))
        os.pwrite(first, bytes(c_uint64(_MAGIC)) + bytes(c_int64(NO_SNAPSHOT)) * 2, 0)
        # Out of the way of the numbers that a shell script names.
        self.descriptor = fcntl.fcntl(
            first, fcntl.F_DUPFD_CLOEXEC, min(_HIGH_DESCRIPTOR, os.sysconf("SC_OPEN_MAX") // 2)
        )
        os.close(first)
        address = f"/proc/{os.getpid()}/fd/{self.descriptor}".encode()
        memory: int = self.native.tp_attach(address)
        Shared.from_address(memory).address = address
        return memory
