"""The files that this process has open for writing: their buffers, offsets and mappings."""

import ctypes
import fcntl
import gc
import io
import mmap
import os
import sys
import weakref
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchpass_hpc.guard.disks import Disks
from torchpass_hpc.guard.library import Flag, Library
from torchpass_hpc.setup import descriptors

_LAYERS = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO)
"""From the top."""
_MAP_FIXED = 0x10
_DELETED = " (deleted)"
_SQLITE_FILES = ("-wal", "-shm", "-journal")
_SQLITE_LOCKS = {"-shm": (1, 128), "": (510, 0x40000002)}
"""The length and start of the ranges that say that a connection is using a write-ahead log."""


class OpenFiles:
    """Used on the script's thread."""

    def __init__(self, library: Library, disks: Disks) -> None:
        self._library, self._disks = library, disks
        self._served: list[int] = []
        self._opens = -1
        self._objects: dict[int, list[weakref.ref[Any]]] = {}
        self._native: set[tuple[int, str]] = set()
        self._paths: dict[int, str] = {}

    def flush(self) -> dict[str, int]:
        """Returns the offset in each file that is not opened for appending."""
        if self._opens != self._library.shared.opens:
            self._opens = self._library.shared.opens
            self._survey()
        offsets = {}
        for descriptor in self._objects:
            for file in self._files(descriptor):
                with suppress(OSError, ValueError):
                    file.flush()
            if self._files(descriptor) and not _appends(descriptor):
                offsets[self._paths[descriptor]] = os.lseek(descriptor, 0, os.SEEK_CUR)
        for descriptor in self._served:
            self._library.native.tp_start_sending(descriptor)
        return offsets

    def note_paths(self) -> None:
        """Before a rollback, or a takeover."""
        self._opens = -1
        self.flush()

    def return_to(self, offsets: dict[str, int], with_repeats: Collection[str]) -> None:
        """After a rollback, which may have put an earlier file in the place of one that is open."""
        for descriptor, path in self._paths.items():
            if not (files := self._files(descriptor)):
                with suppress(OSError):
                    if (
                        descriptors.is_scripts(descriptor)
                        and not os.fstat(descriptor).st_nlink
                        and os.path.exists(path)
                    ):
                        switch(descriptor, path)
                continue
            with suppress(OSError, ValueError):
                if not os.fstat(descriptor).st_nlink:
                    switch(descriptor, path)
                end = files[0].seek(0, os.SEEK_END)
                if path not in with_repeats and offsets.get(path, end) < end:
                    files[0].seek(offsets[path])
        self._opens = -1

    def _files(self, descriptor: int) -> list[Any]:
        alive = (each() for each in self._objects.get(descriptor, ()))
        return [each for each in alive if each is not None and _descriptor_of(each) == descriptor]

    def _survey(self) -> None:
        paths = {}
        for descriptor in self._library.written_descriptors():
            with suppress(OSError):
                paths[descriptor] = path_of(descriptor)
        unknown = {
            each for each in paths if not self._files(each) and (each, paths[each]) not in self._native
        }
        self._objects = {each: self._objects[each] for each in paths if self._files(each)}
        # A file that has just been opened is among the youngest objects, of which there are few.
        young: list[Any] = []
        for generation in range(3):
            if not unknown:
                break
            young += (each for each in gc.get_objects(generation) if issubclass(type(each), _LAYERS))
            for descriptor in list(unknown):
                if found := layers_of(descriptor, young):
                    self._objects[descriptor] = found
                    unknown.remove(descriptor)
        with_objects = {paths[each] for each in self._objects}
        for descriptor in unknown:
            self._native.add((descriptor, path := paths[descriptor]))
            if not (
                path in with_objects or descriptors.is_scripts(descriptor) or _is_database(descriptor, path)
            ):
                self._library.set(path, Flag.NATIVE)
        self._paths = paths
        self._served = [each for each, path in paths.items() if self._disks.is_served(path)]


def layers_of(descriptor: int, among: list[Any] | None = None) -> list[weakref.ref[Any]]:
    """Python's objects for it, from the top."""
    if among is None:
        among = [each for each in gc.get_objects() if issubclass(type(each), _LAYERS)]
    layers = (each for kind in _LAYERS for each in among if isinstance(each, kind))
    return [weakref.ref(each) for each in layers if _descriptor_of(each) == descriptor]


def flush_all() -> None:
    """The standard streams may be among the objects that the fork server has frozen."""
    for each in (*gc.get_objects(), sys.stdout, sys.stderr):
        if issubclass(type(each), _LAYERS):
            with suppress(Exception):
                each.flush() if each.writable() else None


def switch(descriptor: int, path: str) -> None:
    """Makes the descriptor lead to the end of the file that has that path now."""
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
    other = os.open(path, flags | os.O_CREAT, 0o666)
    os.lseek(other, 0, os.SEEK_END)
    os.dup2(other, descriptor, inheritable=os.get_inheritable(descriptor))
    os.close(other)


def follow_links() -> None:
    """A file that is open for writing may have given way to a link, or its folder may."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            is_written = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
            is_deleted = os.readlink(f"/proc/self/fd/{descriptor}").endswith(_DELETED)
            if is_written and is_deleted and os.path.realpath(path := path_of(descriptor)) != path:
                switch(descriptor, path)


def unlink_unless_behind_link(path: str) -> None:
    with suppress(OSError):
        folder = os.open(os.path.dirname(path), os.O_PATH)
        try:
            if path_of(folder) == os.path.dirname(path):
                os.unlink(os.path.basename(path), dir_fd=folder)
        finally:
            os.close(folder)


def map_real_files(library: Library, private_folder: str, mapped_privately: Collection[str]) -> None:
    """At the takeover: memory that a private copy has stood behind shows the job's file from now on."""
    remap = library.native.mmap
    remap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
    for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines():
        addresses, rights, offset, _, _, *named = line.split(maxsplit=5)
        name = "".join(named).removesuffix(_DELETED)
        is_copy = name.startswith(f"{private_folder}/") and rights[3] == "s"
        if not is_copy and not (name in mapped_privately and rights == "rw-p"):
            continue
        start, end = (int(each, 16) for each in addresses.split("-"))
        path, is_written = name.removeprefix(private_folder), rights[1] == "w"
        with suppress(FileNotFoundError), open(path, "r+b" if is_written else "rb") as file:
            if path.endswith("-shm") and os.path.getsize(path) < (needed := int(offset, 16) + end - start):
                file.truncate(needed)
            protection = mmap.PROT_READ | (mmap.PROT_WRITE if is_written else 0)
            remap(
                start, end - start, protection, mmap.MAP_SHARED | _MAP_FIXED, file.fileno(), int(offset, 16)
            )


def lock_databases(library: Library) -> None:
    """A process loses its locks when it closes any descriptor of the file, as takeovers and rollbacks do."""
    descriptors = {path_of(each): each for each in library.written_descriptors()}
    for base in (each.removesuffix("-shm") for each in descriptors if each.endswith("-shm")):
        for ending, (length, start) in _SQLITE_LOCKS.items():
            with suppress(OSError, KeyError):
                fcntl.lockf(descriptors[base + ending], fcntl.LOCK_SH | fcntl.LOCK_NB, length, start)


def path_of(descriptor: int) -> str:
    return os.readlink(f"/proc/self/fd/{descriptor}").removesuffix(_DELETED)


def _appends(descriptor: int) -> bool:
    return bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_APPEND)


def _descriptor_of(file: Any) -> int | None:
    try:
        return None if file.closed else int(file.fileno())
    except (OSError, ValueError, AttributeError):
        return None


def _is_database(descriptor: int, path: str) -> bool:
    """SQLite looks at its file anew in each transaction. One that is still empty has no header."""
    with suppress(OSError):
        return path.endswith(_SQLITE_FILES) or b"SQLite format 3".startswith(os.pread(descriptor, 15, 0))
    return False
