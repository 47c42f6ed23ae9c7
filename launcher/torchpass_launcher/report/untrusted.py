"""Opens what a job's owner has written, for a reader who may be root.

Each call walks its path anew, one name at a time, so nothing can be swapped between the check and the use.
"""

import ctypes
import errno
import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from torchpass_launcher import wording
from torchpass_launcher.statedir import event_log

DEADLINE = 30.0
"""Seconds for one file of another user's."""

_LONGEST_LINE = 2**22
_LARGEST_OWN, _LARGEST_OF_OTHERS = 2**30, 2**26
_MOST_LINKS = 40
_NAME_ONLY = os.O_PATH | os.O_NOFOLLOW


class Refused(OSError):
    def __init__(self, path: Path, why: str) -> None:
        super().__init__(0, why, str(path))


def is_root() -> bool:
    return os.geteuid() == 0


def real_path(directory: Path) -> Path:
    with _entered(directory) as (_, real):
        return real


def owner_of(directory: Path) -> int:
    with _entered(directory) as (descriptor, _):
        return _owner(descriptor)


def writer_of(directory: Path) -> int:
    """The user who decides what is in a state directory. It is root only if no part of it is a user's."""
    with _entered(directory) as (descriptor, _):
        parts = (_describe(name, descriptor) for name in (event_log.FILE_NAME, "runs", "."))
        return next((part.st_uid for part in parts if part and part.st_uid), 0)


def names_in(directory: Path) -> list[str]:
    with _entered(directory) as (descriptor, _), _closing(_open(".", os.O_RDONLY, descriptor)) as opened:
        return sorted(os.listdir(opened))


def describe(directory: Path, name: str) -> os.stat_result | None:
    """Of that name itself, even if it is a link. None if it is missing."""
    with _entered(directory) as (descriptor, _):
        return _describe(name, descriptor)


def lines_of(path: Path, largest: int | None = None) -> Iterator[bytes]:
    """No lines if it is missing. Of a line that is too long, only a piece that nothing can decode."""
    try:
        descriptor = _open_file(path)
    except FileNotFoundError:
        return
    with open(descriptor, "rb") as file:
        found = os.fstat(descriptor)
        is_own = found.st_uid == os.geteuid()
        largest = largest or (_LARGEST_OWN if is_own else _LARGEST_OF_OTHERS)
        deadline, is_skipping, size = time.monotonic() + DEADLINE, False, 0
        while line := file.readline(_LONGEST_LINE):
            size += len(line)
            if found.st_size > largest or size > largest:
                raise Refused(path, f"it is larger than {wording.size(largest)}")
            if not is_own and time.monotonic() > deadline:
                raise Refused(path, f"it takes more than {DEADLINE:g} s to read")
            is_too_long = len(line) == _LONGEST_LINE and not line.endswith(b"\n")
            if not is_skipping:
                yield b"...\n" if is_too_long else line
            is_skipping = is_too_long


def _open_file(path: Path) -> int:
    with _entered(path.parent) as (directory, _):
        try:
            # Without O_NONBLOCK, a FIFO would wait for a writer.
            descriptor = _open(path.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, directory)
        except OSError as error:
            if error.errno == errno.ELOOP:
                raise Refused(path, "it is a link, and a record's files are never links") from None
            raise OSError(error.errno, error.strerror, str(path)) from None
        found = os.fstat(descriptor)
        if not stat.S_ISREG(found.st_mode):
            why = "it is not a regular file"
        elif found.st_nlink > 1 and found.st_uid != os.fstat(directory).st_uid:
            why = "it is a hard link to another user's file"
        else:
            return descriptor
        os.close(descriptor)
        raise Refused(path, why)


@contextmanager
def _entered(path: Path) -> Iterator[tuple[int, Path]]:
    """The directory, and its real path. For root, a user's link may lead only to what that user owns."""
    pending = list(reversed(path.absolute().parts))
    here, real = os.open("/", _NAME_ONLY), Path("/")
    linkers: list[int] = []
    try:
        while pending:
            name = pending.pop()
            try:
                # O_DIRECTORY also sets off an automounter.
                entered = _open(name, _NAME_ONLY | os.O_DIRECTORY, here)
            except NotADirectoryError:
                with _closing(_open(name, _NAME_ONLY, here)) as link:
                    if not stat.S_ISLNK((found := os.fstat(link)).st_mode):
                        raise
                    pending += reversed(Path(os.readlink("", dir_fd=link)).parts)
                linkers.append(found.st_uid or os.fstat(here).st_uid)
                if len(linkers) > _MOST_LINKS:
                    raise Refused(path, "its links lead in a circle") from None
                continue
            os.close(here)
            here, real = entered, real.parent if name == ".." else real / name
        if is_root() and any(linkers) and set(linkers) - {0, os.fstat(here).st_uid, _owner(here)}:
            raise Refused(path, "a user's link in that path leads to what is not theirs. Give the real path")
        yield here, real
    finally:
        os.close(here)


def _owner(directory: int) -> int:
    """That of the events, since a group may share the directory."""
    return (_describe(event_log.FILE_NAME, directory) or os.fstat(directory)).st_uid


def _describe(name: str, directory: int) -> os.stat_result | None:
    with suppress(FileNotFoundError), _closing(_open(name, _NAME_ONLY, directory)) as descriptor:
        return os.fstat(descriptor)
    return None


def _open(name: str, flags: int, directory: int) -> int:
    """A file server that squashes root lets it in only as the directory's owner."""
    try:
        return os.open(name, flags, dir_fd=directory)
    except PermissionError:
        if not is_root():
            raise
    found, libc = os.fstat(directory), ctypes.CDLL(None)
    # Unlike seteuid, these hold for this thread alone.
    group, user = libc.setfsgid(found.st_gid), libc.setfsuid(found.st_uid)
    try:
        return os.open(name, flags, dir_fd=directory)
    finally:
        libc.setfsuid(user)
        libc.setfsgid(group)


@contextmanager
def _closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)
