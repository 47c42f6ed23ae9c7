"""When each of this node's snapshots was taken, and on which GPUs: an error casts doubt on the later ones."""

import math
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass

from torchpass_hpc.wire import messages as m

_REMEMBERED = 16
"""More than a node holds for a rank."""


@dataclass(frozen=True)
class _Taken:
    boundary: m.Boundary
    at: float
    gpus: Collection[str] | None
    """None for all of the node's."""


class SnapshotHistory:
    def __init__(self) -> None:
        self._ranks: dict[int, deque[_Taken]] = {}

    def note(self, rank: int, boundary: m.Boundary, now: float, gpus: Collection[str] | None) -> None:
        self._ranks.setdefault(rank, deque(maxlen=_REMEMBERED)).append(_Taken(boundary, now, gpus))

    def begin(self, boundary: m.Boundary | None, ranks: Collection[int]) -> None:
        """A generation begins there. A node that has given up its ranks still answers for what it saved."""
        earlier, self._ranks = self._ranks, {}
        if boundary is None:
            return
        for rank in ranks or earlier:
            taken = [each for each in earlier.get(rank, ()) if each.boundary <= boundary]
            if ranks and all(each.boundary != boundary for each in taken):
                taken = [_Taken(boundary, -math.inf, ())]  # It has come from elsewhere.
            self._ranks[rank] = deque(taken, _REMEMBERED)

    def has_used(self, gpu: str, since: float) -> bool:
        return any(_is_in_doubt(each, gpu, since) for taken in self._ranks.values() for each in taken)

    def trusted(self, gpu: str, since: float, ranks: Collection[int]) -> m.Boundary | None:
        """The latest boundary before anything that the GPU has computed since then."""
        latest = []
        for rank in {*ranks, *self._ranks}:
            taken = self._ranks.get(rank, ())
            doubted = [each.boundary for each in taken if _is_in_doubt(each, gpu, since)]
            before = [each.boundary for each in taken if not doubted or each.boundary < min(doubted)]
            if not before:
                return None
            latest.append(max(before))
        return min(latest, default=None)


def _is_in_doubt(taken: _Taken, gpu: str, since: float) -> bool:
    return taken.at > since and (taken.gpus is None or gpu in taken.gpus)
