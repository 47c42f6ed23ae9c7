"""Reads the record's files, which a crash may have cut off anywhere."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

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
