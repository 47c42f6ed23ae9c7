"""Decides which slices this node's own ranks can supply, so that they need not be copied to it."""

import hashlib
from collections.abc import Collection, Sequence

from torchpass_hpc.wire import messages as m
from torchpass_hpc.wire.archive_header import set_of, slice_of
from torchpass_launcher.agent.snapshots.cache import CachedSnapshot, SnapshotCache


class ReplicaChecker:
    """Checks that replicas are equal. Placements say which should be; fingerprints can only veto that."""

    def __init__(self, cache: SnapshotCache) -> None:
        self.ranks: Collection[int] = ()
        """This node's own."""
        self.vetoed: set[str] = set()
        """The replica sets in which they differ from each other."""
        self.expects_more = True
        """False while they have reported on a round of snapshots, and no other has begun."""
        self._cache = cache
        self._replica_signatures: dict[int, str] = {}
        self._doubted: set[tuple[int, str]] = set()

    @property
    def replica_signature(self) -> str | None:
        if not self.ranks or any(rank not in self._replica_signatures for rank in self.ranks):
            return None
        own = [self._replica_signatures[rank] for rank in self.ranks]
        return hashlib.sha256(repr(own).encode()).hexdigest()[:16] if any(own) else ""

    def take_own(self, rank: int, replica_signature: str, boundary: m.Boundary) -> set[str]:
        """Returns the sets that are vetoed from now on."""
        self._replica_signatures[rank] = replica_signature
        if not self._have_all(boundary):
            return set()
        vetoed = set(map(set_of, self._cache.lacking(self.ranks, boundary))) - self.vetoed
        self.vetoed |= vetoed
        return vetoed

    def is_known(self) -> bool:
        """Whether each of this node's ranks has shown what it holds."""
        return all(self._cache.all_of(rank) for rank in self.ranks)

    def can_choose(self, boundary: m.Boundary, offered: Sequence[str]) -> bool:
        """Whether it is known which of those slices this node's ranks have at that boundary."""
        is_alike = not self._own_slices().isdisjoint(map(slice_of, offered))
        return not (is_alike and self.expects_more) or self._have_all(boundary)

    def choose_exactly(self, boundary: m.Boundary, offered: Sequence[str]) -> list[str]:
        """Where no step waits for the answer, a slice is declined only for one with the same bits."""
        if not (self.expects_more or self._have_all(boundary)):  # The job cannot use that snapshot.
            own = self._own_slices()
            return [key for key in offered if slice_of(key) not in own]
        here = self._cache.slices_at(boundary, self.ranks)
        return [key for key in offered if key not in here]

    def choose(self, rank: int, copy: CachedSnapshot, offered: Sequence[str]) -> list[str]:
        """Which of a source node's slices to take. This node may be behind, so earlier ones count too."""
        own = self._own_slices()
        copy.declined = tuple(key for key in offered if slice_of(key) in own)
        for held in self._cache.all_of(rank):
            if self._have_all(held.mark.boundary):
                here = self._cache.slices_at(held.mark.boundary, self.ranks)
                self._doubted |= {(rank, slice_of(key)) for key in held.declined if key not in here}
        copy.declined = tuple(key for key in copy.declined if (rank, slice_of(key)) not in self._doubted)
        return [key for key in offered if key not in copy.declined]

    def _own_slices(self) -> set[str]:
        return {
            slice_of(key) for each in self.ranks for held in self._cache.all_of(each) for key in held.needs
        }

    def _have_all(self, boundary: m.Boundary) -> bool:
        return all(self._cache.held(rank, boundary) for rank in self.ranks)
