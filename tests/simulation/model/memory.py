"""A node's snapshots. See agent/snapshots/cache.py."""

from simulation.model.worker import mark
from torchpass_launcher.agent.snapshots.cache import BlobInfo
from torchpass_launcher.protocol import messages as p

_BUFFERS = 3


class SnapshotCache:
    def __init__(self, follows_source):
        self.follows_source = follows_source
        self.complete = None
        self.records = set()
        self.snapshots = {}
        self.needs = {}
        """By rank and step, for a small snapshot: its slice's key, and the bits that the rank had."""
        self.slices = {}
        """Their bits, by step and key."""
        self.pinned = None

    def keep(self, rank, step, origin, need=None):
        self.needs[rank, step] = need
        held = self.snapshots.setdefault(rank, {})
        held[step] = origin
        if len(held) > _BUFFERS and not self.follows_source:
            del held[min(held.keys() - {step, self.pinned})]

    def has(self, want):
        if want.boundary is None:
            return want.rank in self.records
        if want.slice_key:
            return (want.boundary[1], want.slice_key) in self.slices
        return want.boundary[1] in self.snapshots.get(want.rank, ())

    def origin(self, rank, step, slices=None):
        """A stored snapshot has the `slices` of any node."""
        assert self.has(p.BlobKey(rank, (0, step))), f"rank {rank} is to resume from a snapshot that it lacks"
        if need := self.needs[rank, step]:
            bits = (slices or self.slices).get((step, need[0]))
            assert bits == need[1], f"rank {rank} gets weights that are not its own"
        return self.snapshots[rank][step]

    def take(self, want, donor):
        if want.boundary is None:
            self.records.add(want.rank)
        elif want.slice_key:
            place = (want.boundary[1], want.slice_key)
            self.slices[place] = donor.slices[place]
        else:
            step = want.boundary[1]
            self.keep(want.rank, step, donor.snapshots[want.rank][step], donor.needs[want.rank, step])

    def take_copy(self, rank, step, source):
        self.take(p.BlobKey(rank, (0, step)), source)
        if (need := source.needs[rank, step]) and source.has(want := p.BlobKey(rank, (0, step), need[0])):
            self.take(want, source)

    def forget(self, rank, step):
        self.snapshots.get(rank, {}).pop(step, None)

    def drop_unneeded(self, rank, source):
        needed = (*source.snapshots.get(rank, ()), source.complete)
        self.snapshots[rank] = {
            step: each for step, each in self.snapshots.get(rank, {}).items() if step in needed
        }

    def keep_only(self, boundary, own_ranks, earlier=None):
        steps = [each[1] for each in (earlier, boundary) if each]
        self.records &= set(own_ranks)
        self.slices = {place: bits for place, bits in self.slices.items() if place[0] in steps}
        self.complete = steps[0] if steps else None
        self.snapshots = {
            rank: {step: held[step] for step in steps if step in held}
            for rank, held in self.snapshots.items()
        }

    def drop_copies(self, own_ranks):
        self.records &= set(own_ranks)
        self.snapshots = {rank: held for rank, held in self.snapshots.items() if rank in own_ranks}

    def holdings(self):
        records = [BlobInfo(rank, None, 1) for rank in sorted(self.records)]
        return (
            *records,
            *(self._info(rank, step) for rank, steps in self.snapshots.items() for step in steps),
        )

    def _info(self, rank, step):
        keys = (self.needs[rank, step] or ())[:1]
        return BlobInfo(
            rank, mark(step), 1000, keys, {key: 2000 for key in keys if (step, key) in self.slices}
        )
