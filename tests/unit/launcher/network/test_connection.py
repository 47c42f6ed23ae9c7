"""Connections and transfers between nodes, over loopback."""

import asyncio
import functools
import os
import queue
import random
import socket
import threading
import weakref
from contextlib import closing, suppress

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from support.loopback import SECRET, server
from torchpass_hpc.wire import framing, shared_memory
from torchpass_hpc.wire.framing import WireError
from torchpass_hpc.wire.messages import Address, Notice, SnapshotId
from torchpass_launcher.agent.snapshots.cache import SnapshotCache
from torchpass_launcher.network import addresses, transfer
from torchpass_launcher.network.connection import dial
from torchpass_launcher.network.transfer import SharedBuffer
from torchpass_launcher.protocol.messages import BlobKey

WANT = BlobKey(3, (0, 7))
OPENING_BYTES = len(framing.GREETING) + framing.NONCE_BYTES
ANSWER_BYTES = framing.NONCE_BYTES + framing.PROOF_BYTES
untimed = settings(
    deadline=None, database=None, max_examples=40, suppress_health_check=[HealthCheck.too_slow]
)


async def echo(connection):
    while True:
        connection.send(await connection.receive(Notice))


async def assert_echoes(*ways):
    with closing(await dial(ways, SECRET)) as connection:
        connection.send(Notice("hello"))
        assert await connection.receive(Notice) == Notice("hello")


async def reply_of(address, answer_to):
    """What a server sends after its opening, to a client that answers with `answer_to(its nonce)`."""
    reader, writer = await asyncio.open_connection(address.host, address.port)
    with closing(writer):
        writer.write(answer_to((await reader.readexactly(OPENING_BYTES))[len(framing.GREETING) :]))
        writer.write_eof()
        with suppress(ConnectionResetError):
            return await reader.read()
        return b""


def test_dialling_passes_over_another_jobs_server():
    admitted = []

    async def admit(connection):
        admitted.append(connection)

    async def main():
        async with server(admit, b"another job") as stranger, server(echo) as ours:
            with pytest.raises(WireError, match=f"port {stranger.port}"):
                await dial([stranger], SECRET)
            await assert_echoes(stranger, ours)

    asyncio.run(main())
    assert admitted == []


@untimed
@given(st.binary(max_size=3 * ANSWER_BYTES))
@example(bytes(ANSWER_BYTES) + framing.frame(Notice("let me in")))
def test_garbage_gets_no_answer_and_the_server_goes_on(garbage):
    async def main():
        async with server(echo) as address:
            assert await reply_of(address, lambda _: garbage) == b""
            await assert_echoes(address)

    asyncio.run(main())


def test_a_client_that_says_nothing_is_hung_up_on_and_one_that_was_let_in_is_not(mocker):
    mocker.patch("torchpass_launcher.network.connection._HANDSHAKE_TIMEOUT", 1.0)

    async def main():
        async with server(echo) as address:
            with closing(await dial([address], SECRET)) as admitted:
                reader, writer = await asyncio.open_connection(address.host, address.port)
                with closing(writer):
                    assert len(await reader.read()) == OPENING_BYTES
                admitted.send(Notice("still here"))
                return await admitted.receive(Notice)

    assert asyncio.run(main()) == Notice("still here")


def test_a_proof_is_good_for_one_connection_only():
    answers = []

    def answer(nonce):
        ours = b"c" * framing.NONCE_BYTES
        answers.append(ours + framing.proof(SECRET, b"client", nonce, ours))
        return answers[0]

    async def main():
        async with server(echo) as address:
            return [len(await reply_of(address, answer)) for _ in range(2)]

    assert asyncio.run(main()) == [framing.PROOF_BYTES, 0]


@pytest.mark.parametrize(
    ("greeting", "named"), [(framing.GREETING, "secret"), (b"HTTP/1.1 400", "not torchpass")]
)
def test_a_server_must_prove_the_secret_too(greeting, named):
    async def reflect(reader, writer):
        with closing(writer), suppress(asyncio.IncompleteReadError, ConnectionResetError):
            writer.write(greeting + bytes(framing.NONCE_BYTES))
            writer.write((await reader.readexactly(ANSWER_BYTES))[framing.NONCE_BYTES :])

    async def main():
        async with await asyncio.start_server(reflect, addresses.LOOPBACK) as impostor:
            await dial([Address(*impostor.sockets[0].getsockname())], SECRET)

    with pytest.raises(WireError, match=named):
        asyncio.run(main())


@pytest.mark.parametrize(
    "data",
    [framing.LENGTH.pack(framing.MAX_FRAME + 1), framing.LENGTH.pack(1) + b"\xc1", framing.frame(WANT)],
    ids=["oversized", "malformed", "of another kind"],
)
def test_a_bad_frame_ends_its_own_connection_alone(data):
    async def main():
        async with server(echo) as address:
            with closing(await dial([address], SECRET)) as connection:
                connection.write_signed(data)
                with pytest.raises(WireError):
                    await connection.receive(Notice)
            await assert_echoes(address)

    asyncio.run(main())


@pytest.mark.parametrize(("count", "is_cut_off"), [(12, False), (200, True)])
def test_sending_never_waits_and_a_peer_that_falls_too_far_behind_is_cut_off(count, is_cut_off):
    notices = [Notice(f"{number:3}" * 300_000) for number in range(count)]
    received = []

    async def flood(connection):
        for notice in notices:
            connection.send(notice)
        await connection.read(1)

    async def main():
        async with server(flood) as address:
            with closing(await dial([address], SECRET)) as connection, suppress(WireError):
                while len(received) < count:
                    received.append(await connection.receive(Notice))

    asyncio.run(main())
    assert received == notices[: len(received)]
    assert (len(received) < count) == is_cut_off


def fetch_from(handle, streams=1):
    async def answer(connection):
        assert await connection.receive(BlobKey) == WANT
        await handle(connection)

    async def main():
        async with server(answer) as address:
            return await transfer.fetch([address], SECRET, WANT, streams)

    piece, host = asyncio.run(main())
    assert host == addresses.LOOPBACK
    return os.pread(piece.descriptor, piece.size + 1, 0)


@pytest.mark.parametrize("size", [1, transfer._CHUNK, 2 * transfer._CHUNK + 1])
def test_a_piece_arrives_whole(size):
    content = random.Random(size).randbytes(size)
    piece = SharedBuffer(shared_memory.create(), size)
    os.write(piece.descriptor, content)

    assert fetch_from(lambda connection: transfer.send(connection, piece)) == content


@pytest.mark.parametrize(("most", "used"), [(0, 1), (2, 2), (9, 3)])
def test_a_large_piece_comes_in_several_streams(most, used):
    content = random.Random(0).randbytes(3 * transfer._WORTH_A_STREAM + 1)
    piece, connections = SharedBuffer(shared_memory.create(), len(content)), []
    os.write(piece.descriptor, content)

    assert fetch_from(lambda each: connections.append(each) or transfer.send(each, piece), most) == content
    assert len(connections) == used


@pytest.mark.parametrize("sizes", [[200_000], [200_000, 300_000]])
def test_pieces_that_the_socket_cannot_take_at_once_arrive_whole_and_in_order(sizes):
    contents = [os.urandom(size) for size in sizes]

    async def send_all(connection):
        connection.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)  # As on a new real link.
        for content in contents:
            piece = SharedBuffer(shared_memory.create(), len(content))
            shared_memory.write(piece.descriptor, memoryview(content), 0)
            await transfer.send(connection, piece)

    async def receive_all():
        async with server(send_all) as address:
            with closing(await dial([address], SECRET)) as connection:
                return [await transfer.receive(connection) for _ in sizes]

    assert [os.pread(each.descriptor, each.size, 0) for each in asyncio.run(receive_all())] == contents


def test_a_reused_piece_takes_copies_of_any_size_and_is_mapped_as_it_grows():
    sizes = [300_000, 300_007, 3 * transfer._CHUNK, 3 * transfer._CHUNK + 5, 280_000]
    contents = [os.urandom(size) for size in sizes]

    async def send_all(connection):
        for content in contents:
            piece = SharedBuffer(shared_memory.create(), len(content))
            shared_memory.write(piece.descriptor, memoryview(content), 0)
            await transfer.send(connection, piece)
            await connection.read(1)

    async def receive_all():
        async with server(send_all) as address:
            with closing(await dial([address], SECRET)) as connection:
                piece = None
                for content in contents:
                    piece = await transfer.receive(connection, piece)
                    assert os.pread(piece.descriptor, piece.size, 0) == content
                    connection.write(b"!")
                assert connection.socket.getsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT) == 1
                return len(piece.mapped)

    assert asyncio.run(receive_all()) == sizes[2]


def test_memory_that_is_sent_again_is_mapped_once_and_other_memory_inherits_no_mapping(mocker):
    mapped, memory = mocker.spy(transfer.mmap, "mmap"), SnapshotCache(SECRET)
    first, second = shared_memory.create(), shared_memory.create()
    turns = [(first, 300_000, 1), (first, 300_007, 1), (second, 300_000, 2), (second, 900_000, 3)]
    for turn, (descriptor, size, mappings) in enumerate(turns):
        memory.forget(0, (0, turn - 1), comes_back=True)
        shared_memory.write(descriptor, memoryview(content := os.urandom(size)), 0)
        piece = memory.keep(
            0, SnapshotId((0, turn), turn, turn), SharedBuffer(os.dup(descriptor), size)
        ).piece
        assert fetch_from(functools.partial(transfer.send, piece=piece)) == content
        assert mapped.call_count == mappings


def test_a_large_piece_is_freed_by_another_thread_than_the_one_that_drops_it(mocker):
    piece, events, close = SharedBuffer(shared_memory.create(), 32 << 20), queue.SimpleQueue(), os.close
    piece.touch()
    descriptor = piece.descriptor

    def close_and_tell(closed):
        close(closed)
        if closed == descriptor:
            events.put(("closed", threading.get_ident()))

    weakref.finalize(piece.mapped.obj, lambda: events.put(("unmapped", threading.get_ident())))
    mocker.patch("os.close", close_and_tell)
    del piece
    threads = dict(events.get(timeout=60) for _ in range(2))
    assert threads["closed"] == threads["unmapped"] != threading.get_ident()


def test_a_read_gives_up_after_its_timeout():
    async def main():
        async with server(lambda connection: connection.read(1)) as address:
            with closing(await dial([address], SECRET)) as connection:
                await connection.read(1, 0.01)

    with pytest.raises(WireError, match="does not answer"):
        asyncio.run(main())


def test_a_missing_piece_is_an_error():
    with pytest.raises(WireError, match="does not hold it"):
        fetch_from(lambda connection: transfer.send(connection, None))
