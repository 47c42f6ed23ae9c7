"""Streams a block of shared memory to another node: its size, its raw bytes, and their checksum.

Of a large block, the receiver then says which portion it wants, so that several streams can share the work.
"""

import asyncio
import mmap
import os
import socket
import struct
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torchpass_hpc.wire import messages as m
from torchpass_hpc.wire import shared_memory
from torchpass_hpc.wire.framing import WireError
from torchpass_hpc.wire.packets import Message
from torchpass_launcher.network.connection import Connection, dial

_SIZE = struct.Struct("!Q")
_CHECKSUM = struct.Struct("!I")
_PORTION = struct.Struct("!BB")
_CHUNK = 1 << 20
_WORTH_A_STREAM = 4 << 20
_MOST_STREAMS = 64
_STALL_TIMEOUT = 60.0


@dataclass
class Piece:
    """Memory that lives as long as anything refers to this object, or holds a copy of its descriptor."""

    descriptor: int
    size: int

    def __del__(self) -> None:
        os.close(self.descriptor)


async def send(connection: Connection, piece: Piece | None) -> None:
    if piece is None:
        connection.write(_SIZE.pack(0))
    else:
        # A thread gets a descriptor of its own, which stays valid if this task is cancelled.
        await asyncio.to_thread(_send, connection.socket.dup(), piece)


async def receive(connection: Connection, reused: Piece | None = None) -> Piece:
    size = await _read_size(connection)
    piece = reused or Piece(shared_memory.create(), size)
    piece.size = size
    await asyncio.to_thread(_receive, connection.socket.dup(), piece, 0, 1)
    return piece


async def fetch(
    sources: Sequence[m.Address], secret: bytes, want: Message, most_streams: int = 1
) -> tuple[Piece, str]:
    """The piece, and the local address at which it came in."""
    connections: list[Connection] = []

    async def ask() -> tuple[Connection, int]:
        connections.append(connection := await dial(sources, secret))
        connection.send(want)
        return connection, await _read_size(connection)

    async def stream(number: int, count: int) -> None:
        connection, size = await ask() if number else (first, piece.size)
        if size != piece.size:
            raise WireError("it has changed on the other node")
        await asyncio.to_thread(_receive, connection.socket.dup(), piece, number, count)

    streams: list[asyncio.Task[None]] = []
    try:
        first, size = await ask()
        piece = Piece(shared_memory.create(), size)
        count = max(1, min(most_streams, _MOST_STREAMS, size // _WORTH_A_STREAM))
        streams = [asyncio.create_task(stream(number, count)) for number in range(count)]
        await asyncio.gather(*streams)
        return piece, first.local_host
    finally:
        for each in streams:
            each.cancel()
        for connection in connections:
            connection.hang_up()
            connection.close()


async def _read_size(connection: Connection) -> int:
    try:
        size: int = _SIZE.unpack(await asyncio.wait_for(connection.read(_SIZE.size), _STALL_TIMEOUT))[0]
    except asyncio.TimeoutError:
        raise WireError("the other node does not answer") from None
    if not size:
        raise WireError("the other node does not hold it")
    return size


def _chunks(size: int, number: int, count: int) -> Iterator[tuple[int, int]]:
    """Where each chunk of one stream starts and ends."""
    end = size * (number + 1) // count
    return ((start, min(start + _CHUNK, end)) for start in range(size * number // count, end, _CHUNK))


def _send(sock: socket.socket, piece: Piece) -> None:
    checksum, size = 0, piece.size
    with sock, mmap.mmap(piece.descriptor, size, prot=mmap.PROT_READ) as memory, memoryview(memory) as view:
        sock.settimeout(_STALL_TIMEOUT)
        sock.sendall(_SIZE.pack(size))
        number, count = 0, 1
        if size >= 2 * _WORTH_A_STREAM:
            number, count = _PORTION.unpack(_fill(sock, memoryview(bytearray(_PORTION.size))))
        if number >= count:
            raise WireError("there is no such stream")
        for start, end in _chunks(size, number, count):
            with view[start:end] as chunk:
                checksum = zlib.crc32(chunk, checksum)
                sock.sendall(chunk)
        sock.sendall(_CHECKSUM.pack(checksum))


def _receive(sock: socket.socket, piece: Piece, number: int, count: int) -> None:
    with sock:
        sock.settimeout(_STALL_TIMEOUT)
        if piece.size >= 2 * _WORTH_A_STREAM:
            try:
                sock.sendall(_PORTION.pack(number, count))
            except OSError as error:
                raise WireError(str(error)) from error
        checksum, buffer = 0, memoryview(bytearray(min(_CHUNK, piece.size) + _CHECKSUM.size))
        for start, end in _chunks(piece.size, number, count):
            chunk = _fill(sock, buffer[: end - start])
            checksum = zlib.crc32(chunk, checksum)
            shared_memory.write(piece.descriptor, chunk, start)
        if _CHECKSUM.unpack(_fill(sock, buffer[: _CHECKSUM.size])) != (checksum,):
            raise WireError("its checksum does not match")


def _fill(sock: socket.socket, buffer: memoryview) -> memoryview:
    filled = 0
    while filled < len(buffer):
        try:
            count = sock.recv_into(buffer[filled:])
        except OSError as error:
            raise WireError(str(error)) from error
        if not count:
            raise WireError("the other node closed the connection")
        filled += count
    return buffer
