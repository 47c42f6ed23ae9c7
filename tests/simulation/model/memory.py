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
        self.pinned = None

    def keep(self, rank, step, origin):
        held = self.snapshots.setdefault(rank, {})
        held[step] = origin
        if len(held) > _BUFFERS and not self.follows_source:
            del held[min(held.keys() - {step, self.pinned})]

    def has(self, want):
        if want.boundary is None:
            return want.rank in self.records
        return want.boundary[1] in self.snapshots.get(want.rank, ())

    def origin(self, rank, step):
        assert self.has(p.BlobKey(rank, (0, step))), f"rank {rank} is to resume from a snapshot that it lacks"
        return self.snapshots[rank][step]

    def take(self, want, donor):
        if want.boundary is None:
            self.records.add(want.rank)
        else:
            self.keep(want.rank, want.boundary[1], donor.origin(want.rank, want.boundary[1]))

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
        held = [BlobInfo(rank, mark(step), 1000) for rank, steps in self.snapshots.items() for step in steps]
        return (*records, *held)
