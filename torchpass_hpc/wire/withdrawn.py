"""Files that a rollback has removed, such as checkpoints, until the replay has made them again.

If the job ends or starts over before that, its agents put them back. A run that goes on from the snapshot
takes them away. The write guard deletes the copies if a write finds the disk full.

setup/v1/withdrawn/RANK-TIME.msgpack   one rollback's files, each with the place of its copy
withdrawn/RANK-TIME/PATH               a copy, unless it is large and lies on another file system
withdrawn/RANK-TIME/PATH.cut           the lines that were cut from a log
"""

import os
import shutil
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from torchpass_hpc.wire import atomic

Version = tuple[int, int] | None


class File(msgspec.Struct):
    path: bytes
    copy: bytes
    """Empty if there was no room for one."""
    is_whole: bool
    may_replace: Version
    """What the rollback has left under that name, if the copy is simply a later version of that."""
    placed: Version = None
    """Once it has been put back."""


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


class Outcome(NamedTuple):
    done: int = 0
    folders: tuple[str, ...] = ()
    """They hold what has not been put back."""
    lost: tuple[str, ...] = ()
    cut_lines: tuple[str, ...] = ()


def version(path: str | bytes) -> Version:
    with suppress(OSError):
        return (found := os.lstat(path)).st_size, found.st_mtime_ns
    return None


def write(setup: Path, rank: str, rollback: Rollback) -> None:
    _folder(setup).mkdir(0o700, parents=True, exist_ok=True)
    _save(_folder(setup) / f"{rank}-{time.time_ns()}.msgpack", rollback)


def read(setup: Path, rank: str = "*") -> Iterator[tuple[Path, Rollback]]:
    for path in sorted(_folder(setup).glob(f"{rank}-*.msgpack")):
        with suppress(OSError, msgspec.DecodeError):
            yield path, msgspec.msgpack.decode(path.read_bytes(), type=Rollback)


def drop(note: Path, rollback: Rollback) -> None:
    try:
        note.unlink()
    except FileNotFoundError:  # The copies are to stay.
        return
    for holder in rollback.holders:
        shutil.rmtree(holder, ignore_errors=True)
        with suppress(OSError):
            os.rmdir(os.path.dirname(holder))


def forget(note: Path, rollback: Rollback) -> None:
    """The copies stay if any is the only one."""
    if all(version(each.copy) in (None, version(each.path)) for each in rollback.files):
        drop(note, rollback)
    note.unlink(missing_ok=True)


def put_back(setup: Path, hosts: tuple[str, ...]) -> Outcome:
    done, (left, seen, lost, cut) = 0, (set[bytes]() for _ in range(4))
    own = (each for each in read(setup) if each[1].host in hosts)
    for note, rollback in sorted(own, key=lambda each: -each[1].step):
        files = [
            each
            for each in rollback.files
            if each.path not in seen and not each.placed and version(each.copy)
        ]
        gone = (each for each in rollback.files if each.path not in seen and not version(each.copy))
        lost.update(each.path for each in gone if version(each.path) in (None, each.may_replace))
        seen.update(each.path for each in rollback.files)
        for file in files:
            if file.is_whole and version(file.path) in (None, file.may_replace):
                file.placed = version(file.copy)
        _save(note, rollback)  # First, since Slurm may kill the agent at any moment.
        for file in files:
            if file.placed and _place(file):
                done += 1
            elif file.copy.endswith(file.path + b".cut"):
                cut.add(file.copy)
            else:
                left.update(each for each in rollback.holders if file.copy.startswith(each))
    return Outcome(done, *(tuple(sorted(map(os.fsdecode, each))) for each in (left, lost, cut)))


def take_away(note: Path, rollback: Rollback, only_replaced: bool) -> list[bytes]:
    """Undoes `put_back`, where nobody has changed the file since. Returns those files."""
    placed = [each for each in rollback.files if each.placed]
    files = [each for each in placed if each.placed == version(each.path)]
    for file in files:
        with suppress(OSError):
            if version(_older(file)):
                _duplicate(_older(file), file.path)
                os.unlink(_older(file))
            elif not only_replaced:
                os.unlink(file.path)
    for folder in rollback.folders if files else ():
        with suppress(OSError):
            os.rmdir(folder)
    for file in placed:
        file.placed = None
    if placed:
        _save(note, rollback)
    return [each.path for each in files]


def _place(file: File) -> bool:
    with suppress(OSError):
        if version(file.path):
            _duplicate(file.path, _older(file))
        os.makedirs(os.path.dirname(file.path), exist_ok=True)
        _duplicate(file.copy, file.path)
        return True
    return False


def _save(note: Path, rollback: Rollback) -> None:
    atomic.write(note, msgspec.msgpack.encode(rollback))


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
