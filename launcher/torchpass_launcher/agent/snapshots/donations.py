"""Has a node's parked ranks write the slices of a small snapshot, and holds those until all agree."""

from collections.abc import Callable, Collection, Mapping, Sequence

from torchpass_hpc.wire import messages as m
from torchpass_hpc.wire.archive_header import slice_of
from torchpass_launcher.agent.snapshots.cache import SnapshotCache
from torchpass_launcher.coordinator import replica_votes
from torchpass_launcher.network.transfer import SharedBuffer
from torchpass_launcher.protocol import messages as p


def share_out(
    needs: Mapping[int, Sequence[str]], usual: Mapping[int, Collection[str]]
) -> dict[int, list[str]]:
    """One rank for each key. A rank has memory ready for the slices that it `usual`ly copies."""
    shares: dict[int, list[str]] = {rank: [] for rank in needs}
    for key in dict.fromkeys(key for each in needs.values() for key in each):
        able = [rank for rank in needs if key in needs[rank]]
        shares[min(able, key=lambda rank: (slice_of(key) not in usual[rank], len(shares[rank])))].append(key)
    return shares


class Donations:
    """Called on the agent's event loop."""

    def __init__(
        self,
        cache: SnapshotCache,
        tell_rank: Callable[[int, m.Donate], None],
        report: Callable[[p.Donated], None],
    ) -> None:
        self._cache, self._tell_rank, self._report = cache, tell_rank, report
        self._order: p.CollectSlices | None = None
        self._awaited: set[int] = set()
        self._slices: dict[int, dict[str, SharedBuffer]] = {}
        self._fingerprints: list[m.Fingerprints] = []

    def begin(self, order: p.CollectSlices) -> None:
        self.drop()
        held = {rank: self._cache.held(rank, order.boundary) for rank in order.donors}
        needs = {rank: each.needs for rank, each in held.items() if each}
        usual = {
            rank: {slice_of(key) for each in self._cache.all_of(rank) for key in each.slices}
            for rank in needs
        }
        self._order, self._awaited = order, set(needs)
        for rank, keys in share_out(needs, usual).items():
            self._tell_rank(rank, m.Donate(order.attempt, tuple(keys)))
        self._answer()

    def take(self, rank: int, donated: m.SlicesDonated, descriptors: list[int]) -> None:
        slices = dict(
            zip(donated.sizes, map(SharedBuffer, descriptors, donated.sizes.values()), strict=False)
        )
        if self._order and self._order.attempt == donated.attempt and rank in self._awaited:
            self._awaited.remove(rank)
            self._slices[rank] = slices
            self._fingerprints.append(donated.fingerprints)
            self._answer()

    def settle(self, order: p.SettleDonation) -> None:
        if order.is_accepted and self._order and self._order.attempt == order.attempt:
            for rank, slices in self._slices.items():
                if held := self._cache.held(rank, self._order.boundary):
                    held.slices.update(slices)
        self.drop()

    def drop(self) -> None:
        self._order, self._slices, self._fingerprints = None, {}, []

    def _answer(self) -> None:
        if self._order and not self._awaited:
            self._report(p.Donated(self._order.attempt, replica_votes.merge(self._fingerprints)))
