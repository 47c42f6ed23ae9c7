"""What a rollback has left in place, and the steps that run again must not do a second time."""

import itertools
import os
from contextlib import suppress
from typing import Any

from torchpass_hpc.guard.library import NO_SNAPSHOT, Flag, Library

Line = tuple[str, int, int, bool]
"""A path, where the text stands there, and whether only the very same text counts as a repeat."""


class Repeats:
    """A snapshot may be taken before the replay has got that far, so it holds what is still expected."""

    def __init__(self, library: Library) -> None:
        self.texts: dict[str, tuple[bytes, bool]] = {}
        self._library = library
        self._lines: list[Line] = []
        self._names: list[str] = []
        self._until = (NO_SNAPSHOT, 0)

    def expect(self, lines: list[Line], names: list[str], until: tuple[int, int]) -> list[str]:
        """Until that snapshot and that step are behind. Returns the files that have too many such lines."""
        library, self._names, self._until = self._library, names, until
        self._lines = sorted({each[:2]: each for each in lines}.values())
        if library.shared.repeats:
            library.clear_all(Flag.REPEATED)
        forgotten, self.texts = list(self.texts), _read(self._lines)
        for path in names:
            library.set(path, Flag.REPEATED)
        library.shared.repeats = bool(self.texts or names)
        return library.set_repeats(self.texts, forgotten)

    def mark(self, snapshot: int) -> None:
        shared = self._library.shared
        if shared.repeats and snapshot > self._until[0] and not 0 < shared.step <= self._until[1]:
            self.expect([], [], (NO_SNAPSHOT, 0))

    def capture(self) -> dict[str, Any] | None:
        if not self._library.shared.repeats:
            return None
        lines, done = [], {path: self._library.repeated_bytes(path) for path in self.texts}
        for path, start, end, is_exact in (each for each in self._lines if each[0] in done):
            if done[path] < end - start:
                lines.append((path, start + max(done[path], 0), end, is_exact))
            done[path] -= end - start
        names = [each for each in self._names if Flag.REPEATED in self._library.flags(each)]
        return {"lines": lines, "names": names, "until": self._until[0], "step": self._until[1]}


def _read(lines: list[Line]) -> dict[str, tuple[bytes, bool]]:
    texts = {}
    for path, group in itertools.groupby(lines, lambda each: each[0]):
        own = [each[1:] for each in group]
        with suppress(OSError), open(path, "rb") as file:
            text = b"".join(os.pread(file.fileno(), end - start, start) for start, end, _ in own)
            is_exact = any(each[2] for each in own)
            if not (is_exact and b"\0" in text):  # A native writer counts on all of its bytes being there.
                texts[path] = (text, is_exact)
    return texts
