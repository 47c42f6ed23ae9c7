"""Blocks of shared memory, and streaming one to another node: a header, its raw bytes, and a signed checksum.

A small block is signed whole. Of a large one, the receiver says which portion it wants, so that several
streams can share the work.
"""

import asyncio
import functools
import hashlib
import mmap
import os
import queue
import select
import socket
import struct
import threading
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

import xxhash

from torchpass_hpc.wire import messages as m
from torchpass_hpc.wire import shared_memory
from torchpass_hpc.wire.archive_header import Span, spans_of_numbers
from torchpass_hpc.wire.framing import WireError, frame
from torchpass_hpc.wire.packets import Message
from torchpass_launcher.background import is_ready
from torchpass_launcher.network.connection import Connection, dial
from torchpass_launcher.network.send_window import SendWindow

Result = TypeVar("Result")

_WORTH_MAPPING = 1 << 18
_SLOW_TO_FREE = 32 << 20

_PORTION = struct.Struct("!BB")
_CHUNK = 1 << 20
_BATCHES_IN_A_BUFFER = 8
"""An old kernel would wait for ever for a batch that the socket's buffer cannot hold."""
_WORTH_A_THREAD = 1 << 18
_WORTH_A_STREAM = 4 << 20
_WORTH_A_COPYS_STREAM = 32 << 20
"""Copies are frequent, and nothing need wait for one."""
_MOST_STREAMS = 64
_MOST_THREADS = 128
_NICENESS = 10
"""Not the most: a thread that waits for a core may hold the GIL, which the agent's heartbeats need."""
_STALL_TIMEOUT = 60.0


class PieceHeader(Message, frozen=True):
    size: int
    numbers: tuple[Span, ...] = ()
    """Where it holds only the values of tensors, in order."""


async def _read_header(connection: Connection) -> PieceHeader:
    header: PieceHeader = await connection.receive(PieceHeader, _STALL_TIMEOUT)
    if not header.size:
        raise WireError("the other node does not hold it")
    return header


class _Checksum:
    """Of one stream. SHA-256 is slower than the network, so it takes only what may be a pickle.

    It covers the portion too, which the receiver asks for without a signature.
    """

    def __init__(self, header: PieceHeader, seed: int, number: int, count: int) -> None:
        self._strong, self._quick = hashlib.sha256(_PORTION.pack(number, count)), xxhash.xxh3_64(seed=seed)
        self._numbers = list(reversed(header.numbers))

    def update(self, offset: int, data: bytes | memoryview) -> None:
        """Offsets only grow."""
        rest, spans = memoryview(data), self._numbers
        while rest:
            while spans and sum(spans[-1]) <= offset:
                spans.pop()
            if spans and spans[-1][0] <= offset:
                self._quick.update(part := rest[: sum(spans[-1]) - offset])
            else:
                self._strong.update(part := rest[: spans[-1][0] - offset] if spans else rest)
            offset, rest = offset + len(part), rest[len(part) :]

    def digest(self) -> bytes:
        return hashlib.sha256(self._strong.digest() + self._quick.digest()).digest()


@dataclass
class SharedBuffer:
    """Memory that lives as long as anything refers to this object, or holds a copy of its descriptor."""

    descriptor: int
    size: int
    mapped: memoryview | None = None
    """As much of it as can be hashed in place, and a socket be read straight into."""
    digest: str = ""
    """Of a set-up record, once it is known."""

    def __post_init__(self) -> None:
        self._discarded = _start_freeing()  # A finalizer must not start a thread.

    @property
    def has_outgrown_mapping(self) -> bool:
        return self.size - len(self.mapped or ()) >= _WORTH_MAPPING

    def inherit_mapping(self, earlier: "SharedBuffer") -> None:
        """If that was the same memory."""
        if earlier.mapped and os.path.sameopenfile(self.descriptor, earlier.descriptor):
            self.mapped = earlier.mapped

    def touch(self) -> None:
        self.mapped = shared_memory.touch(self.descriptor, self.size)

    def __del__(self) -> None:
        """To free many gigabytes takes seconds, in which the agent must go on with its heartbeats."""
        if self.size < _SLOW_TO_FREE:
            os.close(self.descriptor)
            return
        mappings, self.mapped = [self.mapped], None
        self._discarded.put((self.descriptor, mappings))


_Discarded = queue.SimpleQueue[tuple[int, list[memoryview | None]]]


@functools.cache
def _start_freeing() -> _Discarded:
    discarded = _Discarded()
    threading.Thread(target=_free_all, args=[discarded], daemon=True).start()
    return discarded


def _free_all(discarded: _Discarded) -> None:
    while True:
        descriptor, mappings = discarded.get()
        mappings.clear()
        os.close(descriptor)


@dataclass(frozen=True)
class Streams:
    """What a copy to a backup peer has beside its connection."""

    others: Sequence[Connection] = ()
    """Further connections to the same node, in an order that both ends share."""
    is_low_priority: bool = False

    def for_size(self, first: Connection, size: int) -> list[Connection]:
        return [first, *self.others][: streams_for(size, 1 + len(self.others))]

    async def run(self, size: int, call: Callable[[], Result]) -> Result:
        threads = _low_priority_threads() if self.is_low_priority and size >= _WORTH_A_STREAM else None
        return await asyncio.get_running_loop().run_in_executor(threads, call)


_ALONE = Streams()


@functools.cache
def _low_priority_threads() -> ThreadPoolExecutor:
    """On Linux each thread has its own priority, and only root can raise it again."""
    return ThreadPoolExecutor(_MOST_THREADS, initializer=_lower_priority)


def _lower_priority() -> None:
    with suppress(OSError):
        os.nice(_NICENESS)


def streams_for(size: int, most: int) -> int:
    """Of a copy."""
    return max(1, min(most, _MOST_STREAMS, size // _WORTH_A_COPYS_STREAM))


async def digest_of(record: SharedBuffer) -> str:
    def compute() -> str:
        digest = xxhash.xxh3_128()
        for start, end in _chunks(record.size, 0, 1):
            digest.update(os.pread(record.descriptor, end - start, start))
        return digest.hexdigest()

    record.digest = record.digest or (
        compute() if record.size < _WORTH_A_THREAD else await asyncio.to_thread(compute)
    )
    return record.digest


async def send(
    connection: Connection,
    piece: SharedBuffer | None,
    preface: Message | None = None,
    streams: Streams = _ALONE,
    check: Callable[[], None] = lambda: None,
) -> None:
    """With a small piece the `preface` shares a packet, so the other node wakes only once.

    `check` raises if the piece may have been overwritten. It is called after the bytes have been read and
    before their checksum is sent, without which the other node does not keep them.
    """
    size = piece.size if piece else 0  # Read once: a copy's buffer may be reused while this waits.
    frames = [frame(preface)] if preface else []
    connection.pace()
    if piece is None:
        connection.write_signed(*frames, frame(PieceHeader(0)))
        return
    if size < _WORTH_A_THREAD:
        content = os.pread(piece.descriptor, size, 0)
        check()
        connection.write_signed(*frames, frame(PieceHeader(size)), content)
        return
    header = PieceHeader(size, tuple(spans_of_numbers(piece.descriptor, size)))

    async def stream(each: Connection) -> None:
        await each.flush(_STALL_TIMEOUT)  # Or the thread's bytes would overtake those.
        # A thread gets a descriptor of its own, which stays valid if this task is cancelled.
        checksum = await streams.run(
            size, functools.partial(_send, each.socket.dup(), each.pace(), piece, header, each.outgoing.seed)
        )
        check()
        each.write_signed(checksum)

    connection.write_signed(*frames, frame(header))
    if len(connections := streams.for_size(connection, size)) > 1:
        await streams.run(size, functools.partial(_view, piece, size, is_only_stream=True))
    await all_of([stream(each) for each in connections])


async def receive(
    connection: Connection, reused: SharedBuffer | None = None, streams: Streams = _ALONE
) -> SharedBuffer:
    header = await _read_header(connection)
    size = header.size
    if reused and reused.has_outgrown_mapping:
        await streams.run(size, reused.touch)
    piece = reused or SharedBuffer(shared_memory.create(), size)
    piece.size, connections = size, streams.for_size(connection, size)
    await all_of(
        [
            _take(each, piece, header, number, len(connections), streams)
            for number, each in enumerate(connections)
        ]
    )
    return piece


async def all_of(works: list[Coroutine[None, None, Result]]) -> list[Result]:
    """The first that fails cancels the others."""
    if len(works) == 1:
        return [await works.pop()]
    tasks = list(map(asyncio.create_task, works))
    try:
        return await asyncio.gather(*tasks)
    finally:
        while tasks:
            tasks.pop().cancel()


async def fetch(
    sources: Sequence[m.Address],
    secret: bytes,
    want: Message,
    most_streams: int = 1,
    reused: SharedBuffer | None = None,
) -> tuple[SharedBuffer, str]:
    """The piece, and the local address at which it came in."""
    connections: list[Connection] = []

    async def ask() -> tuple[Connection, PieceHeader]:
        connections.append(connection := await dial(sources, secret))
        connection.send(want)
        return connection, await _read_header(connection)

    async def stream(number: int, count: int) -> None:
        connection, found = await ask() if number else (first, header)
        if found != header:
            raise WireError("it has changed on the other node")
        await _take(connection, filling[0], header, number, count)

    # Emptied at the end: a failed stream's traceback can be in a cycle, which must not keep the piece.
    filling: list[SharedBuffer] = []
    try:
        first, header = await ask()
        size = header.size
        piece = reused or SharedBuffer(shared_memory.create(), size)
        piece.size = size
        filling.append(piece)
        count = max(1, min(most_streams, _MOST_STREAMS, size // _WORTH_A_STREAM))
        await all_of([stream(number, count) for number in range(count)])
        return piece, first.local_host
    finally:
        filling.clear()
        for connection in connections:
            connection.hang_up()
            connection.close()


async def _take(
    connection: Connection,
    piece: SharedBuffer,
    header: PieceHeader,
    number: int,
    count: int,
    streams: Streams = _ALONE,
) -> None:
    if piece.size < _WORTH_A_THREAD:
        content = await connection.read_signed(piece.size, _STALL_TIMEOUT)
        shared_memory.write(piece.descriptor, memoryview(content), 0)
        return
    checksum = _Checksum(header, connection.incoming.seed, number, count)
    await streams.run(
        piece.size, functools.partial(_receive, connection.socket.dup(), piece, number, count, checksum)
    )
    computed = checksum.digest()
    if await connection.read_signed(len(computed), _STALL_TIMEOUT) != computed:
        raise WireError("its checksum does not match")


def _chunks(size: int, number: int, count: int) -> Iterator[tuple[int, int]]:
    """Where each chunk of one stream starts and ends."""
    end = size * (number + 1) // count
    return ((start, min(start + _CHUNK, end)) for start in range(size * number // count, end, _CHUNK))


def _send(
    sock: socket.socket, window: SendWindow, piece: SharedBuffer, header: PieceHeader, seed: int
) -> bytes:
    """Returns the checksum, which is still to be sent."""
    size = header.size
    with sock:
        sock.settimeout(_STALL_TIMEOUT)
        number, count = 0, 1
        if size >= 2 * _WORTH_A_STREAM:
            number, count = _PORTION.unpack(_fill(sock, memoryview(bytearray(_PORTION.size))))
        if number >= count:
            raise WireError("there is no such stream")
        checksum = _Checksum(header, seed, number, count)
        view = _view(piece, size, is_only_stream=count == 1)
        for start, end in _chunks(size, number, count):
            checksum.update(start, mapped := view[start:end])
            if rest := end - start - len(mapped):
                checksum.update(end - rest, os.pread(piece.descriptor, rest, end - rest))
            _send_pages(sock, window, piece, start, end)
    return checksum.digest()


def _view(piece: SharedBuffer, size: int, is_only_stream: bool) -> memoryview:
    """Of nearly all of it. To map all pages at once is quicker, if this stream is to read them all."""
    if piece.mapped and not piece.has_outgrown_mapping:
        return piece.mapped
    if not is_only_stream:
        return memoryview(mmap.mmap(piece.descriptor, size, mmap.MAP_SHARED, mmap.PROT_READ))
    view = piece.mapped = memoryview(mmap.mmap(piece.descriptor, size, mmap.MAP_SHARED | mmap.MAP_POPULATE))
    return view


def _send_pages(sock: socket.socket, window: SendWindow, piece: SharedBuffer, start: int, end: int) -> None:
    """Without a copy. Pages that are overwritten on their way fail the checksum, which was taken first."""
    while start < end:
        deadline = time.monotonic() + _STALL_TIMEOUT
        while not (room := window.room(sock, end - start)):
            if time.monotonic() > deadline:
                raise TimeoutError("timed out")
            time.sleep(window.pause)
        try:
            if not (sent := os.sendfile(sock.fileno(), piece.descriptor, start, room)):
                raise WireError("it has shrunk")
            window.note_sent(sent)
            start += sent
        except BlockingIOError:
            if not is_ready(sock.fileno(), _STALL_TIMEOUT, select.POLLOUT):
                raise TimeoutError("timed out") from None


def _receive(sock: socket.socket, piece: SharedBuffer, number: int, count: int, checksum: _Checksum) -> None:
    with sock:
        sock.settimeout(_STALL_TIMEOUT)
        if piece.size >= 2 * _WORTH_A_STREAM:
            try:
                sock.sendall(_PORTION.pack(number, count))
            except OSError as error:
                raise WireError(str(error)) from error
        buffer = memoryview(bytearray())
        for start, end in _chunks(piece.size, number, count):
            mapped = piece.mapped[start:end] if piece.mapped else buffer[:0]
            if mapped:
                checksum.update(start, _fill(sock, mapped))
            if rest := end - start - len(mapped):
                buffer = buffer if len(buffer) >= rest else memoryview(bytearray(rest))
                checksum.update(end - rest, _fill(sock, buffer[:rest]))
                shared_memory.write(piece.descriptor, buffer[:rest], end - rest)


def _fill(sock: socket.socket, buffer: memoryview) -> memoryview:
    """Sleeps until much has come: to be woken for each packet costs more than the copy."""
    filled, batch = 0, sock.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF) // _BATCHES_IN_A_BUFFER
    try:
        while filled < len(buffer):
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, min(batch, len(buffer) - filled))
            if not (count := sock.recv_into(buffer[filled:])):
                raise ConnectionError("the other node closed the connection")
            filled += count
    except OSError as error:
        raise WireError(str(error)) from error
    finally:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
    return buffer
