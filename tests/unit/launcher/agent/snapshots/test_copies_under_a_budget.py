"""Neither a torn small snapshot nor a declined slice passes for a copy."""

import os

import xxhash

from torchpass_hpc.wire import messages as m
from torchpass_hpc.wire import shared_memory
from torchpass_launcher.agent.snapshots.cache import SnapshotCache
from torchpass_launcher.agent.snapshots.replica_checker import ReplicaChecker
from torchpass_launcher.agent.snapshots.small import SmallSnapshots
from torchpass_launcher.network.transfer import SharedBuffer


def mark(step):
    return m.SnapshotId((0, step), step, step)


def memory(content):
    os.pwrite(descriptor := shared_memory.create(), content, 0)
    return descriptor


def test_the_last_two_small_snapshots_enter_the_cache_unless_they_were_overwritten():
    small, cache = SmallSnapshots(b"", 1, print), SnapshotCache(b"")
    small.begin(1, [0])
    for step, (taken, read) in enumerate([(b"one", b"one"), (b"two", b"two"), (b"six", b"sit")]):
        small.take_own(0, m.SmallReady(mark(step), 3, xxhash.xxh3_64_intdigest(taken)), memory(read))
    small.enter(cache)
    (held,) = cache.all_of(0)
    assert (held.mark, os.pread(held.piece.descriptor, 9, 0)) == (mark(1), b"two")


def test_a_peer_declines_only_a_slice_whose_bits_its_own_ranks_have():
    cache = SnapshotCache(b"")
    checker = ReplicaChecker(cache)
    checker.ranks = [0]

    def take(step, *keys):
        held = cache.keep(0, mark(step), SharedBuffer(memory(b"x"), 1))
        held.needs, held.slices = keys, dict.fromkeys(keys, held.piece)

    take(1, "weights:0of1#a", "moments:0of1#a")
    offered = ["weights:0of1#b", "moments:0of1#b"]
    assert not checker.can_choose((0, 5), offered) and checker.choose_exactly((0, 5), offered) == offered
    take(5, "weights:0of1#other", "moments:0of1#b")
    assert checker.can_choose((0, 5), offered) and checker.choose_exactly((0, 5), offered) == offered[:1]
