"""Atomic writes: a reader sees the old file or the new one, and never a part of either."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def temporary_in(directory: Path) -> Iterator[Path]:
    """A free name, for a file that the block renames or links once it is whole."""
    draft = directory / f".draft-{secrets.token_hex(8)}"
    try:
        yield draft
    finally:
        with suppress(OSError):
            draft.unlink()


@contextmanager
def writing(
    path: Path, mode: int | None = None, is_exclusive: bool = False, is_durable: bool = False
) -> Iterator[BinaryIO]:
    """The file appears when the block ends. With `is_exclusive`, one that exists raises FileExistsError."""
    with temporary_in(path.parent) as draft:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode or 0o666), "wb") as file:
            if mode and mode & 0o077:  # It is meant for others, whatever the umask.
                os.fchmod(file.fileno(), mode)
            yield file
            if is_durable:
                file.flush()
                os.fsync(file.fileno())
        (_link if is_exclusive else os.replace)(draft, path)
    if is_durable:
        sync_directory(path.parent)


def _link(draft: Path, path: Path) -> None:
    """A link is exclusive even over NFS, but a request that is sent twice there finds its own link."""
    try:
        os.link(draft, path)
    except FileExistsError:
        if draft.stat().st_nlink == 1:
            raise


def replace_file(path: Path, content: bytes, mode: int | None = None) -> None:
    with writing(path, mode) as file:
        file.write(content)


def sync_directory(directory: Path) -> None:
    # Not every filesystem can sync a directory, and a site's may be closed to reading.
    with suppress(OSError):
        descriptor = os.open(directory, os.O_DIRECTORY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
