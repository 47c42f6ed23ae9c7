"""Keeps the digests of a rank's steps in 2 MB of the agent's memory, however many steps there are.

The first steps after each of the latest snapshots have an area of their own. Later steps go into rings: one
has every step, the next every 16th, and so on. So the further back they lie, the fewer are kept.
"""

import os
import struct
from collections.abc import Sequence
from contextlib import suppress
from itertools import starmap
from typing import NamedTuple

from torchpass_hpc.wire import messages as m

TOTALS = {
    "a random state": "random state at the start",
    "a learning rate": "learning rate at the start",
    "a batch": "the batch",
    "an input of the model": "the model's input",
}
"""The running checksums, each with what the names of its entries contain."""

_AREAS = _RINGS = 4
_SLOTS, _SLOT_BYTES = 512, 512
_THINNING = 16
_HEAD = struct.Struct("<Iqqq?H" + "qq" * len(TOTALS))
"""The run, the position, the boundary, whether it is detailed, how many entries follow, and the totals."""
_ENTRY = struct.Struct("<IQ")


class StepDigest(NamedTuple):
    boundary: m.Boundary
    is_detailed: bool
    totals: Sequence[int]
    """For each of `TOTALS`, a count and a checksum of the entries of all earlier steps."""
    entries: dict[int, int]
    """By the checksum of a name, that of the values."""


class DigestSlots:
    """A position counts the job's steps, in all loops."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._run = 1
        """Grows each time that the job goes back. A step's latest digest is the one that counts."""
        self._area = self._snapshot = 0

    def note_snapshot(self, position: int) -> None:
        self._area, self._snapshot = (self._area + 1) % _AREAS, position

    def since_snapshot(self, position: int) -> int:
        return position - self._snapshot

    def write(self, position: int, digest: StepDigest) -> None:
        if (since := position - self._snapshot) < _SLOTS:
            slot = self._area * _SLOTS + since
        else:
            ring = sum(position % _THINNING**each == 0 for each in range(1, _RINGS))
            slot = (_AREAS + ring) * _SLOTS + position // _THINNING**ring % _SLOTS
        entries = list(starmap(_ENTRY.pack, digest.entries.items()))
        del entries[(_SLOT_BYTES - _HEAD.size) // _ENTRY.size :]
        head = _HEAD.pack(
            self._run, position, *digest.boundary, digest.is_detailed, len(entries), *digest.totals
        )
        with suppress(OSError):
            os.pwrite(self._descriptor, head + b"".join(entries), slot * _SLOT_BYTES)

    def go_back_to(self, position: int) -> dict[int, StepDigest]:
        """The digests from there on. None if the first is missing: the kernels would be unproven."""
        size = (_AREAS + _RINGS) * _SLOTS * _SLOT_BYTES
        memory = os.pread(self._descriptor, size, 0).ljust(size, b"\0")
        heads = [(_HEAD.unpack_from(memory, at), at + _HEAD.size) for at in range(0, size, _SLOT_BYTES)]
        self._area = max(range(_AREAS), key=lambda area: heads[area * _SLOTS][0][:2])
        self._run = 1 + max(head[0] for head, _ in heads)
        self.note_snapshot(position)
        found = {}
        for (_, at, loop, index, is_detailed, count, *totals), start in sorted(heads):
            if count and at >= position:
                entries = dict(_ENTRY.iter_unpack(memory[start : start + count * _ENTRY.size]))
                found[at] = StepDigest((loop, index), is_detailed, totals, entries)
        if found and position not in found:
            self.clear()
            return {}
        return found

    def clear(self) -> None:
        os.ftruncate(self._descriptor, 0)
