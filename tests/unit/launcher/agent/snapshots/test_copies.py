"""What goes to a backup peer, on how many streams, and what it keeps."""

import asyncio
import os
import random
from contextlib import asynccontextmanager

import pytest

from support.loopback import SECRET, server
from torchpass_hpc.wire import shared_memory
from torchpass_hpc.wire.messages import SnapshotId
from torchpass_launcher import background
from torchpass_launcher.agent.snapshots.cache import SnapshotCache
from torchpass_launcher.agent.snapshots.replica_checker import ReplicaChecker
from torchpass_launcher.agent.snapshots.replication import (
    ExtraStream,
    ReplicaOffer,
    Replicator,
)
from torchpass_launcher.network import transfer
from torchpass_launcher.network.transfer import SharedBuffer
from torchpass_launcher.protocol import messages as p

LARGE = 3 * transfer._WORTH_A_STREAM + 1


def buffer(content):
    shared_memory.write(descriptor := shared_memory.create(), memoryview(content), 0)
    return SharedBuffer(descriptor, len(content))


def content_of(piece):
    return os.pread(piece.descriptor, piece.size, 0)


class Node:
    def __init__(self):
        self.cache, self.acknowledged, self.unheard = SnapshotCache(SECRET), asyncio.Queue(), []
        self.cache.follows_source = True
        acknowledge = lambda _, boundary: self.acknowledged.put_nowait(boundary)  # noqa: E731
        self.replicator = Replicator(
            SECRET, self.cache, ReplicaChecker(self.cache), 10, acknowledge, pytest.fail, 4, self.hear_workers
        )
        self.sessions = 0

    def hear_workers(self):
        while self.unheard:
            self.unheard.pop()()

    def take(self, step, content):
        self.cache.keep(0, SnapshotId((0, step), step, step), piece := buffer(content))
        self.replicator.offer(0, (0, step))
        return piece

    async def serve(self, connection):
        opening = await connection.receive(ReplicaOffer | ExtraStream)
        if isinstance(opening, ExtraStream):
            self.replicator.add_stream(connection, opening)
            return
        try:
            await self.replicator.take_in(connection, opening)
        finally:
            self.sessions += 1


@asynccontextmanager
async def pair():
    source, peer = Node(), Node()
    async with server(peer.serve) as address:
        for node in (source, peer):
            node.replicator.begin(1, [], None)
        source.replicator.set_backup_peer((address,))
        yield source, peer
        source.replicator.halt()


@pytest.fixture
def received(monkeypatch):
    """For each stream of a large piece: its number, how many there are, and its thread's niceness."""
    streams, receive = [], transfer._receive

    def note(sock, piece, number, count, checksum):
        streams.append((number, count, os.nice(0)))
        receive(sock, piece, number, count, checksum)

    monkeypatch.setattr(transfer, "_receive", note)
    monkeypatch.setattr(transfer, "_WORTH_A_COPYS_STREAM", transfer._WORTH_A_STREAM)
    return streams


@pytest.mark.parametrize("is_awaited", [False, True])
def test_a_large_copy_goes_on_several_streams_that_yield_to_training_unless_it_waits(received, is_awaited):
    async def main():
        async with pair() as (source, peer):
            source.cache.follows_source = peer.cache.follows_source = not is_awaited
            for step in range(2):
                source.take(step, content := random.Random(step).randbytes(LARGE))
                await source.acknowledged.get()
                assert content_of(peer.cache.held(0, (0, step)).piece) == content

    asyncio.run(main())
    niceness = os.nice(0) if is_awaited else min(19, os.nice(0) + transfer._NICENESS)
    assert sorted(received) == sorted([(number, 3, niceness) for number in range(3)] * 2)


@pytest.mark.parametrize("size", [1000, 1 << 20, LARGE])
def test_a_snapshot_that_is_overwritten_before_the_agent_has_heard_of_it_is_not_kept(received, size):
    async def main():
        async with pair() as (source, peer):

            def evict():
                source.cache.forget(0, (0, 1))
                source.replicator.withdraw(0, (0, 1))

            source.take(0, b"first")
            await source.acknowledged.get()
            piece = source.take(1, bytes(size))
            source.unheard.append(evict)
            shared_memory.write(piece.descriptor, memoryview(b"the next snapshot"), size // 2)
            assert await background.until(lambda: peer.sessions, 60)
            assert not source.unheard and not peer.cache.held(0, (0, 1))
            assert peer.cache.held(0, (0, 0))

    asyncio.run(main())


def test_a_record_is_sent_again_only_if_it_is_another(received):
    async def main():
        async with pair() as (source, peer):
            counts = []
            for generation, fill in enumerate((b"a", b"a", b"b"), 2):
                source.cache.keep_record(0, buffer(fill * (1 << 20)))
                for node, ranks in ((peer, []), (source, [0])):
                    node.cache.keep_only((0, generation), ranks)
                    node.replicator.begin(generation, [], (0, generation))
                assert not peer.cache.find(p.BlobKey(0, None))
                source.take(generation, b"state")
                await source.acknowledged.get()
                assert content_of(peer.cache.find(p.BlobKey(0, None))) == fill * (1 << 20)
                counts.append(len(received))
            return counts

    assert asyncio.run(main()) == [1, 1, 2]


def test_a_warm_up_is_copied_as_it_changes_and_stays_with_the_ranks_snapshots():
    async def main():
        async with pair() as (source, peer):

            def holds(content):
                return 0 in peer.cache.warm_ups and content_of(peer.cache.warm_ups[0]) == content

            source.cache.warm_ups[0] = buffer(b"first graph")
            source.take(0, b"state")
            assert await background.until(lambda: holds(b"first graph"), 60)
            source.cache.warm_ups[0] = buffer(b"both graphs")
            source.replicator.offer_warm_up(0)
            assert await background.until(lambda: holds(b"both graphs"), 60)
            assert not peer.cache.find(p.BlobKey(0, None))

            peer.cache.keep_only((0, 0), [1])
            assert holds(b"both graphs")
            peer.cache.keep_only((0, 5), [1])
            assert not peer.cache.warm_ups

    asyncio.run(main())


def test_warm_ups_count_as_memory_and_are_given_up_with_the_records():
    cache = SnapshotCache(SECRET)
    cache.keep_record(0, buffer(bytes(1)))
    cache.warm_ups = {0: buffer(bytes(20)), 1: buffer(bytes(300))}
    assert cache.sizes([0]) == (21, 0, 300)
    cache.drop_copies([0])
    assert cache.sizes([0]) == (21, 0, 0)
    cache.drop_records()
    assert cache.sizes([0]) == (0, 0, 0)
