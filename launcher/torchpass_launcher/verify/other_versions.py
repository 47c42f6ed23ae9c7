"""Keeps the versions of files that another process may have written during a run.

See originals.c and stamps.c in guard/native, which keep such a version before the run itself destroys it.
"""

import os
import shutil
import struct
from contextlib import suppress
from pathlib import Path

import xxhash

from torchpass_launcher.files import temporary_in
from torchpass_launcher.wording import printable

Stamp = tuple[int, ...]
"""A file's inode, size and time."""

INDEX_NAME = "paths.txt"

_STAMP = struct.Struct("=Qqq")


def stamp_of(status: os.stat_result) -> Stamp:
    return status.st_ino, status.st_size, status.st_mtime_ns


def read_stamps(folder: Path) -> set[Stamp]:
    """Of the files as the run's own changes have left them."""
    contents = (each.read_bytes() for each in folder.glob("*.stamp"))
    return {_STAMP.unpack(each) for each in contents if len(each) == _STAMP.size}


def add(folder: Path, path: Path, source: Path, may_move: bool) -> None:
    """`source` has a version of the file at `path`."""
    key = xxhash.xxh3_64_hexdigest(ascii((path, stamp_of(source.lstat()))).encode())
    entry = folder / f"{key}.other"
    with suppress(FileExistsError):
        entry.with_suffix(".path").symlink_to(path)
    with suppress(OSError):  # As from another disk.
        if may_move:
            source.rename(entry)
    if not entry.exists():
        with temporary_in(folder) as draft:
            shutil.copy2(source, draft)
            draft.replace(entry)


def entries(folder: Path) -> list[Path]:
    return list(folder.glob("*.other"))


def move_out(folder: Path, target: Path) -> list[str]:
    """Into a folder for the user, the oldest first. Returns the paths of which they are versions."""
    paths = set()
    for number, entry in enumerate(sorted(entries(folder), key=os.path.getmtime), 1):
        path = entry.with_suffix(".path").readlink()
        shown = printable(os.fsencode(path).decode(errors="backslashreplace"))
        name = f"{number}-{entry.stem[-4:]}-{path.name[-50:]}"
        target.mkdir(0o700, parents=True, exist_ok=True)
        with open(target / INDEX_NAME, "ab") as index:
            index.write(os.fsencode(name) + f"\t{shown}\n".encode())
        entry.rename(target / name)
        paths.add(shown)
    return sorted(paths)
