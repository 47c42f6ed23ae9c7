"""A transfer that breaks lets go of its memory at once. The collector may not come by for days."""

import asyncio
import gc
import weakref
from contextlib import closing

import pytest

from support.loopback import SECRET, server
from torchpass_hpc.garbage import gc_paused
from torchpass_hpc.wire import shared_memory
from torchpass_hpc.wire.messages import Refused, SnapshotId
from torchpass_launcher.agent.snapshots.cache import SnapshotCache
from torchpass_launcher.agent.snapshots.replica_checker import ReplicaChecker
from torchpass_launcher.agent.snapshots.replication import (
    ReplicaOffer,
    Replicator,
    SlicesWanted,
)
from torchpass_launcher.network import transfer
from torchpass_launcher.network.connection import dial
from torchpass_launcher.network.transfer import SharedBuffer
from torchpass_launcher.protocol import messages as p

SIZES = {"small": 1000, "on a thread": 1 << 20, "in streams": 16 << 20}


@pytest.fixture
def pieces(monkeypatch):
    """Weak references to those that a receiver makes."""
    made = []

    def make(*arguments):
        made.append(weakref.ref(piece := SharedBuffer(*arguments)))
        return piece

    monkeypatch.setattr(transfer, "SharedBuffer", make)
    gc.collect()
    with gc_paused():
        yield made


def new_memory():
    return SnapshotCache(SECRET, 4)


@pytest.mark.parametrize("size", SIZES.values(), ids=SIZES)
def test_a_fetch_that_is_cut_short(pieces, size):
    async def promise_and_leave(connection):
        await connection.receive(p.BlobKey)
        connection.send(transfer.PieceHeader(size))

    async def main():
        async with server(promise_and_leave) as address:
            source = p.Source(p.BlobKey(0, (0, 1)), SnapshotId((0, 1), 1, 1), (address,))
            return await new_memory().fetch(p.Fetch(1, (source,)))

    assert isinstance(asyncio.run(main()), Refused)
    assert [piece() for piece in pieces] == [None]


@pytest.mark.parametrize("size", [SIZES["small"], SIZES["on a thread"]], ids=["small", "on a thread"])
@pytest.mark.parametrize("is_whole", [False, True], ids=["in a copy", "between copies"])
def test_a_ward_that_hangs_up(pieces, size, is_whole):
    async def main():
        memory, has_ended = new_memory(), asyncio.Event()
        replicator = Replicator(SECRET, memory, ReplicaChecker(memory), 10, print, print)
        replicator.begin(1, [], None)

        async def guard(connection):
            try:
                await replicator.take_in(connection, await connection.receive(ReplicaOffer))
            finally:
                has_ended.set()

        async with server(guard) as address:
            with closing(await dial([address], SECRET)) as sender:
                sender.send(ReplicaOffer(1, 0, None, ("digest",)))
                await sender.receive(SlicesWanted)
                if is_whole:
                    record = SharedBuffer(shared_memory.create(), size)
                    record.touch()
                    await transfer.send(sender, record)
                    await sender.read_signed(1)
                    memory.keep_only(None, ())
                else:
                    sender.send(transfer.PieceHeader(size))
            await has_ended.wait()

    asyncio.run(main())
    assert [piece() for piece in pieces] == [None]
