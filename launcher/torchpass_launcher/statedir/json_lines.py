"""Reads the record's files, which a crash may have cut off anywhere."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from torchpass_launcher.console import LineWriter

Decoded = TypeVar("Decoded")

_LINE_START = b'{"version":'


def lines_of(path: Path) -> Iterator[bytes]:
    """Of a line that was cut off and then appended to, only what was appended."""
    try:
        with open(path, "rb") as file:
            for line in file:
                start = line.rfind(_LINE_START)
                yield line[start:] if start > 0 else line
    except FileNotFoundError:
        return


class Decoder(Generic[Decoded]):
    def __init__(self, kind: type[Decoded]) -> None:
        self._kind = kind
        self._fast = msgspec.json.Decoder(kind)

    def decode(self, text: bytes) -> Decoded | None:
        """None if it is damaged."""
        try:
            return self._fast.decode(text)
        except (ValueError, msgspec.DecodeError, RecursionError):
            pass
        try:  # A path that is not UTF-8 is stored as lone surrogates, which msgspec refuses.
            return msgspec.convert(json.loads(text.decode(errors="replace")), self._kind)
        except (ValueError, msgspec.DecodeError, RecursionError):
            return None


class RecordFile(LineWriter):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.then(self._end_cut_line)

    def _end_cut_line(self) -> None:
        """An earlier writer may have died in the middle of one."""
        with suppress(OSError), open(self._target, "rb") as file:
            file.seek(-1, os.SEEK_END)
            if file.read() != b"\n":
                self._write(bytearray(b"\n"))
