"""What a rank's processes have read and drawn, kept in the launch's folder for those that follow them.

    v1/texts/DIGEST             a file's content
    v1/ranks/RANK/N-PID.jsonl   the entries of the rank's Nth process, each `[key, value]`

Each process writes a file of its own, since appends from two nodes can overwrite each other. The folder may
be missing or unwritable, which costs only what would have been found in it.
"""

import hashlib
import json
import os
import shutil
from contextlib import suppress
from io import FileIO
from typing import Any

_FORMAT = "v1"


def digest(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=16).hexdigest()


class Journal:
    """One process's view. `earlier` has its predecessors' entries, of which the oldest for a key counts."""

    def __init__(self, folder: str, rank: str) -> None:
        self.folder, self.rank = folder, rank
        self.earlier: dict[str, Any] = {}
        self._texts = os.path.join(folder, _FORMAT, "texts")
        self._processes = os.path.join(folder, _FORMAT, "ranks", rank)
        self._own = ""

    def clear(self) -> bool:
        """For a start from the top. Returns whether the rank has been started before."""
        was_started = bool(self._names())
        if was_started:
            shutil.rmtree(self._processes, ignore_errors=True)
        return was_started

    def start_writing(self) -> None:
        if self.folder:
            with suppress(OSError):
                os.makedirs(self._texts, 0o700, exist_ok=True)
                os.makedirs(self._processes, 0o700, exist_ok=True)
                self._own = f"{len(self._names()):06}-{os.getpid()}.jsonl"

    def read(self) -> None:
        """May be called again, since the original goes on writing until it is replaced."""
        for name in self._names():
            if name != self._own:
                for line in _content(os.path.join(self._processes, name)).splitlines():
                    with suppress(ValueError, TypeError):  # Its writer was killed in mid-line.
                        key, value = json.loads(line)
                        self.earlier.setdefault(key, value)

    def add(self, key: str, value: Any) -> None:
        if self._own and key not in self.earlier:
            with suppress(OSError):
                _append(os.path.join(self._processes, self._own), json.dumps([key, value]).encode() + b"\n")

    def add_text(self, key: str, content: bytes) -> None:
        if self._own and key not in self.earlier:
            path = os.path.join(self._texts, name := digest(content))
            with suppress(OSError):
                if not os.path.exists(path):
                    _append(partial := f"{path}.{os.urandom(8).hex()}", content)
                    os.replace(partial, path)
                self.add(key, name)

    def text(self, key: str) -> bytes | None:
        """None if no predecessor has stored one, or if it has been damaged."""
        if not isinstance(name := self.earlier.get(key), str):
            return None
        content = _content(os.path.join(self._texts, name))
        return content if digest(content) == name else None

    def _names(self) -> list[str]:
        try:
            return sorted(os.listdir(self._processes)) if self.folder else []
        except OSError:
            return []


def read_file(path: str) -> bytes:
    with FileIO(path) as file:
        return file.readall()


def _content(path: str) -> bytes:
    try:
        return read_file(path)
    except OSError:
        return b""


def _append(path: str, content: bytes) -> None:
    with FileIO(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "a") as file:
        while content:
            content = content[file.write(content) :]
