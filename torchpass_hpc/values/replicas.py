"""Ranks that should hold the same bits of a tensor."""

import functools
import zlib
from collections.abc import Sequence


class Replicas:
    def __init__(self, ranks: tuple[int, ...]) -> None:
        self.name = abbreviate(ranks)
        self._ranks = frozenset(ranks)

    def __len__(self) -> int:
        return len(self._ranks)

    def among(self, ranks: range) -> list[int]:
        return [rank for rank in ranks if rank in self._ranks]


@functools.cache
def replicas(ranks: tuple[int, ...]) -> Replicas | None:
    return Replicas(tuple(sorted(ranks))) if len(ranks) > 1 else None


def abbreviate(ranks: Sequence[int]) -> str:
    return f"{ranks[0]}-{ranks[-1]}x{len(ranks)}-{zlib.crc32(repr(ranks).encode()):08x}"
