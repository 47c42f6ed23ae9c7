"""What the original's set-up found among the files, and how a replacement's is given the same."""

import itertools
import os
import shutil
import struct
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchpass_hpc.guard.library import Flag, Library

_ALWAYS = 2**31 - 1
_MOST_LOOKS = 4
_LARGE_BYTES, _LARGE_COUNT = 256 << 20, 2000
_INTERPRETER = 3
_STATIC_AND_HARMLESS = ("ldconfig", "wandb-core")
"""The first lists libraries for `ctypes.util`, and the second keeps to its own folder."""

Record = dict[str, Any]


def summarise(notes: Iterable[tuple[str, str, str]]) -> Record:
    missed: Counter[str] = Counter()
    found, created, listed = set(), set(), dict[str, list[Any]]()
    for kind, path, names in notes:
        if kind == "M" and path not in found:
            missed[path] += 1
        elif kind in "FC":
            found.add(path)
            created |= {path} if kind == "C" else set()
        elif kind == "L" and listed.setdefault(path, [names, 0])[0] == names:
            listed[path][1] += 1
    for path in found - created:  # The set-up has waited for it, and a replacement need not wait as long.
        if missed[path] > _MOST_LOOKS:
            missed[path] = 1
    return {
        "ended": time.time(),
        "missed": {path: count if path in found else _ALWAYS for path, count in missed.items()},
        "created": sorted(created),
        "listed": listed,
    }


def apply(record: Record, library: Library) -> None:
    """Before the guard goes up."""
    is_left = _LargeProducts(record).__contains__
    for path, count in record["missed"].items():
        if not is_left(path):
            library.entry(path).misses = count
    for path in itertools.filterfalse(is_left, record["created"]):
        library.set(path, Flag.CREATED)
    for folder, (names, count) in record["listed"].items():
        with suppress(OSError):
            then, now = set(names.split("/")[1:]), set(os.listdir(folder))
            # If a checkpoint that the original resumed from has gone, a later one must show.
            if then - {"__pycache__"} <= now and not is_left(folder):
                library.entry(folder).listings = count
                for path in itertools.filterfalse(is_left, (f"{folder}/{name}" for name in now - then)):
                    library.set(path, Flag.UNLISTED)


def show_products(record: Record, library: Library) -> None:
    """The script knows that it is a replacement, so it may count on what the original's set-up has made."""
    for path, count in record["missed"].items():
        if count != _ALWAYS:
            library.entry(path).misses = 0
    for path in record["created"]:
        library.entry(path).flags &= ~Flag.CREATED.value
        library.entry(path).flags &= ~Flag.UNLISTED.value


def static_program(notes: Iterable[tuple[str, str, str]]) -> str:
    """One that the set-up has run, and that no preloaded library reaches."""
    programs = {shutil.which(path) for kind, path, _ in notes if kind == "X"}
    named = (each for each in programs if each and os.path.basename(each) not in _STATIC_AND_HARMLESS)
    return next(filter(_is_static, sorted(named)), "")


def _is_static(program: str) -> bool:
    with suppress(OSError, struct.error), open(program, "rb") as file:
        if (header := file.read(64)).startswith(b"\x7fELF\x02"):
            start, size, count = struct.unpack_from("<Q14xHH", header, 32)
            kinds = (os.pread(file.fileno(), 4, start + size * each) for each in range(count))
            return _INTERPRETER not in (int.from_bytes(each, "little") for each in kinds)
    return False


class _LargeProducts:
    """A cache or a copy of the data that training has not touched. It would be dear to make it again."""

    def __init__(self, record: Record) -> None:
        self._ended, created = record["ended"], set(record["created"])
        self._large: set[str] = set()
        for path in sorted(created, key=len):
            if not self._is_under_large(path) and self._is_large(path):
                self._large.add(path)
        self._folders = {os.path.dirname(each) for each in self._large}

    def __contains__(self, path: str) -> bool:
        """Also a file beside one, which may say that it is complete."""
        is_beside = os.path.dirname(path) in self._folders and os.path.isfile(path)
        return self._is_under_large(path) or (is_beside and os.path.getmtime(path) <= self._ended)

    def _is_under_large(self, path: str) -> bool:
        return bool(self._large) and not self._large.isdisjoint(map(str, (path, *Path(path).parents)))

    def _is_large(self, path: str) -> bool:
        with suppress(OSError):
            found = [os.lstat(each) for each in itertools.islice(_tree(path), _LARGE_COUNT)]
            is_large = len(found) == _LARGE_COUNT or sum(each.st_size for each in found) > _LARGE_BYTES
            return is_large and all(each.st_mtime <= self._ended for each in found)
        return False


def _tree(path: str) -> Iterator[str]:
    yield path
    for folder, folders, files in os.walk(path):
        yield from (f"{folder}/{name}" for name in (*folders, *files))
