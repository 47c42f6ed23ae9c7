"""Checks that replicas are equal. Placements say which should be; their fingerprints can only veto that."""

import hashlib
from collections.abc import Collection, Sequence

from torchpass_hpc.wire import messages as m
from torchpass_hpc.wire.archive_header import set_of, slice_of
from torchpass_launcher.agent.snapshots.cache import CachedSnapshot, SnapshotCache


class ReplicaChecker:
    def __init__(self, memory: SnapshotCache) -> None:
        self.ranks: Collection[int] = ()
        """This node's own."""
        self.vetoed: set[str] = set()
        """The replica sets in which they differ from each other."""
        self._memory = memory
        self._replica_signatures: dict[int, str] = {}
        self._doubted: set[tuple[int, str]] = set()

    @property
    def replica_signature(self) -> str | None:
        if not self.ranks or any(rank not in self._replica_signatures for rank in self.ranks):
            return None
        replica_signatures = [self._replica_signatures[rank] for rank in self.ranks]
        return (
            hashlib.sha256(repr(replica_signatures).encode()).hexdigest()[:16]
            if any(replica_signatures)
            else ""
        )

    def take_own(self, rank: int, replica_signature: str, boundary: m.Boundary) -> set[str]:
        """Returns the sets that are vetoed from now on."""
        self._replica_signatures[rank] = replica_signature
        if not self._have_all(boundary):
            return set()
        vetoed = set(map(set_of, self._memory.lacking(self.ranks, boundary))) - self.vetoed
        self.vetoed |= vetoed
        return vetoed

    def is_known(self) -> bool:
        """Whether each of this node's ranks has shown what it holds."""
        return all(self._memory.all_of(rank) for rank in self.ranks)

    def choose(self, rank: int, copy: CachedSnapshot, offered: Sequence[str]) -> list[str]:
        """Which of a source node's shares to take. This node may be behind, so earlier ones count too."""
        own = {
            slice_of(key) for each in self.ranks for held in self._memory.all_of(each) for key in held.needs
        }
        copy.declined = tuple(key for key in offered if slice_of(key) in own)
        for held in self._memory.all_of(rank):
            if self._have_all(held.mark.boundary):
                here = self._memory.shares_at(held.mark.boundary, self.ranks)
                self._doubted |= {(rank, slice_of(key)) for key in held.declined if key not in here}
        copy.declined = tuple(key for key in copy.declined if (rank, slice_of(key)) not in self._doubted)
        return [key for key in offered if key not in copy.declined]

    def _have_all(self, boundary: m.Boundary) -> bool:
        return all(self._memory.held(rank, boundary) for rank in self.ranks)
