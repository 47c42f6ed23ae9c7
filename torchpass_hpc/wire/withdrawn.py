"""Files that a rollback has removed, such as checkpoints, until the replay has made them again.

If the job ends before that, its agents put them back. A run that goes on from the snapshot takes them away.

setup/v1/withdrawn/RANK-TIME.msgpack   one rollback's files, each with the place of its copy
withdrawn/RANK-TIME/PATH               a copy, unless it is large and lies on another file system
"""

import os
import shutil
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

Version = tuple[int, int] | None


class File(msgspec.Struct):
    path: bytes
    copy: bytes
    may_replace: Version
    """What the rollback has left under that name, if the copy is known to be a whole and later version."""


class Rollback(msgspec.Struct):
    step: int
    """The last in which a file was changed."""
    host: str
    """Empty unless the files are on that host's own disk."""
    files: list[File]
    folders: list[bytes]
    """Those of the files' that are gone, the innermost first."""
    holders: list[bytes]
    """The folders that hold the copies."""


def version(path: str | bytes) -> Version:
    with suppress(OSError):
        return (found := os.lstat(path)).st_size, found.st_mtime_ns
    return None


def write(setup: Path, rank: str, rollback: Rollback) -> None:
    _folder(setup).mkdir(0o700, parents=True, exist_ok=True)
    (_folder(setup) / f"{rank}-{time.time_ns()}.msgpack").write_bytes(msgspec.msgpack.encode(rollback))


def read(setup: Path, rank: str = "*") -> Iterator[tuple[Path, Rollback]]:
    for path in sorted(_folder(setup).glob(f"{rank}-*.msgpack")):
        with suppress(OSError, msgspec.DecodeError):
            yield path, msgspec.msgpack.decode(path.read_bytes(), type=Rollback)


def drop(note: Path, rollback: Rollback) -> None:
    note.unlink(missing_ok=True)
    for holder in rollback.holders:
        shutil.rmtree(holder, ignore_errors=True)
        with suppress(OSError):
            os.rmdir(os.path.dirname(holder))


def put_back(setup: Path, hosts: tuple[str, ...]) -> tuple[int, list[str]]:
    """Returns how many files are back, and the folders with those that are not."""
    done, left, seen = 0, set[bytes](), set[bytes]()
    rollbacks = (each for _, each in read(setup) if each.host in hosts)
    for rollback in sorted(rollbacks, key=lambda each: -each.step):
        for file in (each for each in rollback.files if each.path not in seen and version(each.copy)):
            seen.add(file.path)
            try:
                if (present := version(file.path)) not in (None, file.may_replace):
                    raise FileExistsError
                if present:
                    _duplicate(file.path, _older(file))
                os.makedirs(os.path.dirname(file.path), exist_ok=True)
                _duplicate(file.copy, file.path)
                done += 1
            except OSError:
                left.update(each for each in rollback.holders if file.copy.startswith(each))
    return done, sorted(map(os.fsdecode, left))


def take_away(rollback: Rollback) -> None:
    """Undoes `put_back`, where nobody has changed the file since. Several ranks may do so at once."""
    files = [each for each in rollback.files if version(each.copy) == (version(each.path) or ())]
    for file in files:
        with suppress(OSError):
            _duplicate(_older(file), file.path) if version(_older(file)) else os.unlink(file.path)
    for folder in rollback.folders if files else ():
        with suppress(OSError):
            os.rmdir(folder)


def _folder(setup: Path) -> Path:
    return setup / "v1" / "withdrawn"


def _older(file: File) -> bytes:
    return file.copy + b".torchpass-older"


def _duplicate(source: bytes, target: bytes) -> None:
    """With its time, and in one go. A large file lies on the target's file system, and is only linked."""
    partial = b"%s.torchpass-%s" % (target, os.urandom(4).hex().encode())
    found = os.lstat(source)
    try:
        if stat.S_ISREG(found.st_mode) and found.st_dev == os.stat(os.path.dirname(target)).st_dev:
            os.link(source, partial)
        else:
            shutil.copy2(os.fsdecode(source), os.fsdecode(partial), follow_symlinks=False)
        os.replace(partial, target)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(partial)
