"""A proxy on loopback lets the handshake pass, and then alters what follows. Nothing of that is accepted."""

import asyncio
import os
from contextlib import asynccontextmanager, closing, suppress

import pytest
import torch

from support.loopback import SECRET, server
from torchpass_hpc.snapshot.writer import SnapshotWriter
from torchpass_hpc.wire import framing
from torchpass_hpc.wire import messages as m
from torchpass_hpc.wire.archive_header import spans_of_numbers
from torchpass_hpc.wire.framing import WireError
from torchpass_launcher.agent.snapshots.small import SmallCopy, SmallSnapshots
from torchpass_launcher.network import addresses, transfer
from torchpass_launcher.network.connection import ConnectionPoller, dial
from torchpass_launcher.network.transfer import SharedBuffer
from torchpass_launcher.protocol.messages import BlobKey

NOTICES = [m.Notice(text) for text in ("one", "two", "six")]
FRAME = len(framing.frame(NOTICES[0])) + framing.SIGNATURE_BYTES
PROOF = framing.NONCE_BYTES + framing.PROOF_BYTES


@asynccontextmanager
async def proxy(target, then):
    """After the handshake, it awaits `then(client, server)`. Each is a reader and a writer."""

    async def session(*client):
        own = await asyncio.open_connection(target.host, target.port)
        with closing(client[1]), closing(own[1]), suppress(ConnectionError):
            client[1].write(await own[0].readexactly(len(framing.GREETING) + framing.NONCE_BYTES))
            own[1].write(await client[0].readexactly(PROOF))
            client[1].write(await own[0].readexactly(framing.PROOF_BYTES))
            await then(client, own)

    async with await asyncio.start_server(session, addresses.LOOPBACK) as listener:
        yield m.Address(*listener.sockets[0].getsockname())


def altering(change, upstream=lambda data: data):
    """Passes the client's bytes on as they come, and the server's once it has said all."""

    async def then(client, own):
        async def forward():
            while data := await client[0].read(1 << 16):
                own[1].write(upstream(data))

        forwarding = asyncio.create_task(forward())
        client[1].write(change(await own[0].read()))
        await client[1].drain()
        forwarding.cancel()

    return then


def flipped(data, place):
    return data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]


async def say_notices(connection):
    for notice in NOTICES:
        connection.send(notice)


async def receive_all(connection, heard):
    while True:
        heard.append(await connection.receive(m.Notice))


async def poll_all(connection, heard):
    await ConnectionPoller().listen(connection, m.Notice, heard.append)


def heard_through(then, listen=receive_all, speak=say_notices):
    """What a client has accepted, and why it has stopped."""

    async def main():
        async with server(speak) as target, proxy(target, then) as address:
            with closing(await dial([address], SECRET)) as connection:
                await say_notices(connection) if speak is not say_notices else None
                await listen(connection, heard)

    heard = []
    with pytest.raises(WireError) as error:
        asyncio.run(main())
    return heard, str(error.value)


@pytest.mark.parametrize("listen", [receive_all, poll_all])
@pytest.mark.parametrize(
    ("change", "accepted"),
    [
        (lambda data: data.replace(b"two", b"ten"), 1),
        (lambda data: data[:FRAME] + data, 1),
        (lambda data: data[:FRAME] + data[2 * FRAME :], 1),
        (lambda data: data[FRAME : 2 * FRAME] + data[:FRAME], 0),
        (lambda data: data + framing.frame(NOTICES[0]) + bytes(framing.SIGNATURE_BYTES), 3),
    ],
    ids=["altered", "repeated", "left out", "reordered", "added"],
)
def test_a_message_is_refused(listen, change, accepted):
    assert heard_through(altering(bytes), listen) == (NOTICES, "the connection was closed")
    heard, error = heard_through(altering(change), listen)
    assert heard == NOTICES[:accepted] and "signature" in error


def test_no_bit_of_a_frame_can_be_changed():
    for place in range(FRAME):
        assert heard_through(altering(lambda data, place=place: flipped(data, place)))[0] == []


def test_a_message_of_another_connection_is_refused():
    recorded = []
    replay = altering(lambda data: recorded.append(data) or recorded[0])
    assert heard_through(replay)[0] == NOTICES
    heard, error = heard_through(replay)
    assert heard == [] and "signature" in error


def test_a_message_that_is_sent_back_is_refused():
    async def reflect(client, _):
        client[1].write(await client[0].readexactly(3 * FRAME))

    heard, error = heard_through(reflect, speak=lambda connection: connection.read(1))
    assert heard == [] and "signature" in error


def snapshot(count):
    writer = SnapshotWriter()
    weights, extra = torch.full([count], 7, dtype=torch.int32), torch.tensor(list(b"extra state")).byte()
    writer.add("state", {"a pickled name": [weights, weights + 1, extra, weights + 2]})
    writer.finish()
    piece = SharedBuffer(os.dup(writer.local.descriptor), writer.local.size)
    writer.close()
    return piece, os.pread(piece.descriptor, piece.size, 0)


def fetch_through(then, piece, streams=1):
    async def give(connection):
        await connection.receive(BlobKey)
        await transfer.send(connection, piece)

    async def main():
        async with server(give) as target, proxy(target, then) as address:
            return (await transfer.fetch([address], SECRET, BlobKey(0, None), streams))[0]

    fetched = asyncio.run(main())
    return os.pread(fetched.descriptor, fetched.size, 0)


@pytest.mark.parametrize("count", [100, 300_000], ids=["small", "streamed"])
@pytest.mark.parametrize("target", [b"a pickled name", b"extra state", b"\7\0\0\0\7", b"size", None])
def test_a_piece_that_is_altered_or_cut_short_is_refused(count, target):
    piece, content = snapshot(count)
    assert fetch_through(altering(bytes), piece) == content
    with pytest.raises(WireError, match="does not match" if target else "closed"):
        fetch_through(
            altering(lambda data: flipped(data, data.index(target)) if target else data[:-1]), piece
        )


def test_pickles_and_tensors_of_bytes_do_not_rely_on_the_quick_checksum(mocker):
    piece, content = snapshot(300_000)
    assert 0 < piece.size - sum(size for _, size in spans_of_numbers(piece.descriptor, piece.size)) < 2000
    mocker.patch("xxhash.xxh3_64").return_value.digest.return_value = b"collides"

    def alter(target):
        return fetch_through(altering(lambda data: flipped(data, data.index(target))), piece)

    assert alter(b"\7\0\0\0\7") != content
    for target in (b"a pickled name", b"extra state", b"skeleton"):
        with pytest.raises(WireError, match="checksum"):
            alter(target)


def test_the_portions_of_two_streams_cannot_be_exchanged():
    piece, content = snapshot(3 * transfer._WORTH_A_STREAM // 16)

    def exchanging(exchanges):
        async def pump(reader, writer, change):
            with closing(writer), suppress(ConnectionError):
                while data := await reader.read(1 << 20):
                    writer.write(change(data))

        def change(data):
            return flipped(data, 0) if exchanges and len(data) == transfer._PORTION.size else data

        return lambda client, own: asyncio.gather(
            pump(client[0], own[1], change), pump(own[0], client[1], bytes)
        )

    assert fetch_through(exchanging(False), piece, streams=2) == content
    with pytest.raises(WireError):
        fetch_through(exchanging(True), piece, streams=2)


@pytest.mark.parametrize("text", [b"rank-local", b"rank-LOCAL"])
def test_a_small_snapshot_that_is_altered_is_not_held(text):
    async def main():
        source, peer = SmallSnapshots(SECRET, 1, print), SmallSnapshots(SECRET, 1, print)
        source.begin(1, [0]), peer.begin(1, [1])
        ended = asyncio.get_running_loop().create_future()

        async def take(connection):
            try:
                await peer.take_in(connection, await connection.receive(SmallCopy))
            except WireError as error:
                ended.set_result(str(error))

        async def alter(client, own):
            data = await client[0].readuntil(b"rank-local") + await client[0].readexactly(16)
            own[1].write(data.replace(b"rank-local", text))

        async with server(take) as target, proxy(target, alter) as address:
            os.write(descriptor := os.memfd_create("small"), b"rank-local")
            source.set_backup_peer((address,))
            source.take_own(0, m.SmallReady(size=10, mark=m.SnapshotId((0, 1), 1, 1), checksum=0), descriptor)
            return await ended, len(peer._held)

    error, held = asyncio.run(main())
    assert ("signature" in error, held) == ((False, 1) if text == b"rank-local" else (True, 0))
