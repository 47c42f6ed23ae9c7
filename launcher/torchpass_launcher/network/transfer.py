"""Streams a block of shared memory to another node: its size, its raw bytes, and their checksum."""

import asyncio
import mmap
import os
import socket
import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from torchpass_hpc.wire import messages as m
from torchpass_hpc.wire import shared_memory
from torchpass_hpc.wire.framing import WireError
from torchpass_hpc.wire.packets import Message
from torchpass_launcher.network.connection import Connection, dial

_SIZE = struct.Struct("!Q")
_CHECKSUM = struct.Struct("!I")
_CHUNK = 1 << 20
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
    return await asyncio.to_thread(_receive, connection.socket.dup(), reused)


async def fetch(sources: Sequence[m.Address], secret: bytes, want: Message) -> tuple[Piece, str]:
    """The piece, and the local address at which it came in."""
    connection = await dial(sources, secret)
    try:
        connection.send(want)
        host = connection.local_host
        return await receive(connection), host
    finally:
        connection.hang_up()
        connection.close()


def _send(sock: socket.socket, piece: Piece) -> None:
    checksum = 0
    with (
        sock,
        mmap.mmap(piece.descriptor, piece.size, prot=mmap.PROT_READ) as memory,
        memoryview(memory) as view,
    ):
        sock.settimeout(_STALL_TIMEOUT)
        sock.sendall(_SIZE.pack(piece.size))
        for start in range(0, piece.size, _CHUNK):
            with view[start : start + _CHUNK] as chunk:
                checksum = zlib.crc32(chunk, checksum)
                sock.sendall(chunk)
        sock.sendall(_CHECKSUM.pack(checksum))


def _receive(sock: socket.socket, reused: Piece | None) -> Piece:
    with sock:
        sock.settimeout(_STALL_TIMEOUT)
        buffer = memoryview(bytearray(_CHUNK))
        (size,) = _SIZE.unpack(_fill(sock, buffer[: _SIZE.size]))
        if not size:
            raise WireError("the other node does not hold it")
        piece = reused or Piece(shared_memory.create(), size)
        piece.size, checksum = size, 0
        os.lseek(piece.descriptor, 0, os.SEEK_SET)
        # Written, not mapped: running out of memory is then an error, where it would be a SIGBUS.
        with open(piece.descriptor, "wb", closefd=False) as memory:
            for start in range(0, size, _CHUNK):
                chunk = _fill(sock, buffer[: size - start])
                checksum = zlib.crc32(chunk, checksum)
                memory.write(chunk)
        if _CHECKSUM.unpack(_fill(sock, buffer[: _CHECKSUM.size])) != (checksum,):
            raise WireError("its checksum does not match")
        return piece


def _fill(sock: socket.socket, buffer: memoryview) -> memoryview:
    filled = 0
    while filled < len(buffer):
        count = sock.recv_into(buffer[filled:])
        if not count:
            raise WireError("the other node closed the connection")
        filled += count
    return buffer
