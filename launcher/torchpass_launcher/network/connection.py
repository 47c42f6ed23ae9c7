"""Connections between two processes of one job, which prove the job's secret and sign what they send."""

import asyncio
import fcntl
import functools
import secrets
import select
import socket
import termios
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from torchpass_hpc.wire import framing
from torchpass_hpc.wire.framing import Signer, WireError
from torchpass_hpc.wire.messages import Address
from torchpass_launcher import background
from torchpass_launcher.network.send_window import SendWindow

_DIAL_TIMEOUT = 3.0
_HANDSHAKE_TIMEOUT = 20.0
_MAX_BACKLOG = 32 << 20
_FLUSH_INTERVAL = 0.002
_WORTH_PACING = 256

_READ_AHEAD = 1 << 16
_MANY = 256
_REST = 0.01
"""Between two rounds of that many lines. To wake for each heartbeat costs far more than to answer it."""


class PeerIsGone(WireError):
    """The node answers, but nothing listens on that port."""


@dataclass(slots=True)
class _Reading:
    data: bytearray
    size: int
    ended: "asyncio.Future[str]"
    """With why it has failed. An exception here would be in a cycle, with all that its callers hold."""

    def expire(self) -> None:
        if not self.ended.done():
            self.ended.set_result("the other node does not answer")


class Connection:
    """Owns one socket, and is called on the event loop that made it.

    It reads no further than the message asked for, so the socket can go on to carry raw bytes.
    """

    outgoing: Signer
    incoming: Signer
    """Both are there after the handshake."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = sock
        self._loop = asyncio.get_running_loop()
        self._backlog = bytearray()
        self._window: SendWindow | None = None
        self._next_push: asyncio.TimerHandle | None = None
        self._reading: _Reading | None = None
        self._is_watched = False

    @property
    def local_host(self) -> str:
        return str(self.socket.getsockname()[0]).removeprefix("::ffff:")

    @property
    def remote_host(self) -> str:
        return str(self.socket.getpeername()[0]).removeprefix("::ffff:")

    @property
    def is_acknowledged(self) -> bool:
        """Whether all that was sent has reached the peer's kernel, be the peer itself busy or not."""
        return not any(fcntl.ioctl(self.socket, termios.TIOCOUTQ, bytes(4)))

    @property
    def backlog(self) -> int:
        """The bytes that the socket has not taken yet."""
        return len(self._backlog)

    def pace(self) -> SendWindow:
        """From now on, for a connection that carries snapshots. Returns the window, for a thread to use."""
        self._window = self._window or SendWindow()
        return self._window

    def send(self, message: msgspec.Struct) -> None:
        """Never waits, never raises: the reading side learns of a broken connection."""
        self.write_signed(framing.frame(message))

    def write_signed(self, *parts: bytes) -> None:
        """In one packet, each with its own signature. A frame is one part, and so is a `read_signed`."""
        self.write(b"".join(each for part in parts for each in (part, self.outgoing.sign(part))))

    def write(self, data: bytes) -> None:
        """Unsigned."""
        if self._backlog:
            self._backlog += data
        elif (sent := self._push(data)) < len(data):
            self._backlog += memoryview(data)[sent:]
            self._watch_for_room()
        if len(self._backlog) > _MAX_BACKLOG:
            self.hang_up()

    async def flush(self, timeout: float) -> None:
        """Closing would drop what the socket has not taken yet."""
        if not await background.until(lambda: not self._backlog, timeout, _FLUSH_INTERVAL):
            raise WireError("the other node takes no more")

    async def receive(self, kinds: Any, timeout: float | None = None) -> Any:
        length = await self.read(framing.LENGTH.size, timeout)
        rest = await self.read(framing.body_size(length) + framing.SIGNATURE_BYTES, timeout)
        return framing.decode(decoder_of(kinds), self.incoming.verified(length + rest)[len(length) :])

    async def read_signed(self, size: int, timeout: float | None = None) -> bytes:
        return bytes(self.incoming.verified(await self.read(size + framing.SIGNATURE_BYTES, timeout)))

    async def read(self, size: int, timeout: float | None = None) -> bytes:
        """Unchecked. After a timeout the connection is of no more use."""
        if len(data := self.take(size)) == size:
            return data
        reading = self._reading = _Reading(bytearray(data), size, self._loop.create_future())
        if not self._is_watched:
            # Given the socket itself, the loop would spell out its addresses for an error that it then drops.
            self._loop.add_reader(self.socket.fileno(), self._read_more)
            self._is_watched = True
        expiry = None if timeout is None else self._loop.call_later(timeout, reading.expire)
        try:
            failure = await reading.ended
        finally:
            self._reading = None
            if expiry:
                expiry.cancel()
        if len(reading.data) < size:
            raise WireError(failure)
        return bytes(reading.data)

    def take(self, most: int) -> bytes:
        """What has come, which may be nothing."""
        try:
            chunk = self.socket.recv(most)
        except BlockingIOError:
            return b""
        except OSError as error:
            raise WireError(str(error)) from error
        if most and not chunk:
            raise WireError("the connection was closed")
        return chunk

    def duplicate(self) -> "Connection":
        """One that stays open when this one is closed."""
        other = Connection(self.socket.dup())
        other.outgoing, other.incoming = self.outgoing, self.incoming
        return other

    def unwatch(self) -> None:
        if self._is_watched:
            self._is_watched = False
            self._loop.remove_reader(self.socket.fileno())

    def expire_after(self, seconds: float) -> None:
        """Has the kernel break the connection if the peer's node stays silent that long."""
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
            self.socket.setsockopt(socket.IPPROTO_TCP, option, min(max(1, int(seconds / 4)), 600))
        self.socket.setsockopt(
            socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, min(int(seconds * 1000), 2**31 - 1)
        )

    def hang_up(self) -> None:
        """Ends any read, here and at the peer. Whoever reads closes the connection."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        if (descriptor := self.socket.fileno()) >= 0:
            self.unwatch()
            if self._backlog:
                self._loop.remove_writer(descriptor)
            if self._next_push:
                self._next_push.cancel()
            self.socket.close()

    def _read_more(self) -> None:
        """The loop goes on watching between two reads, which saves two system calls for each."""
        if not (reading := self._reading):
            self.unwatch()
        elif not reading.ended.done():
            try:
                reading.data += self.take(reading.size - len(reading.data))
            except WireError as error:
                reading.ended.set_result(str(error))
            if len(reading.data) == reading.size:
                reading.ended.set_result("")

    def _push(self, data: bytes | bytearray) -> int:
        """How much of it is done with. On a broken connection, that is all."""
        window, whole = self._window, len(data)
        try:
            if window and whole > _WORTH_PACING and self.socket.fileno() >= 0:
                if not (room := window.room(self.socket, whole)):
                    return 0
                data = data[:room]
            sent = self.socket.send(data, socket.MSG_NOSIGNAL)
        except BlockingIOError:
            return 0
        except OSError:
            return whole
        if window:
            window.note_sent(sent)
        return sent

    def _push_more(self) -> None:
        del self._backlog[: (sent := self._push(self._backlog))]
        if not self._backlog:
            self._loop.remove_writer(self.socket.fileno())
        elif self._window and not sent:  # The socket has room, and would go on saying so.
            self._loop.remove_writer(self.socket.fileno())
            self._next_push = self._loop.call_later(self._window.pause, self._watch_for_room)

    def _watch_for_room(self) -> None:
        self._loop.add_writer(self.socket.fileno(), self._push_more)


async def dial(addresses: Sequence[Address], secret: bytes) -> Connection:
    """The first of `addresses` at which someone knows the secret."""
    failures, is_refused = [], True
    for address in addresses:
        try:
            return await _dial(address, secret)
        except (OSError, asyncio.TimeoutError) as error:
            failures.append(f"{address.host} port {address.port}: {str(error) or 'no answer'}")
            is_refused &= isinstance(error, ConnectionRefusedError)
    raise (PeerIsGone if is_refused else WireError)("; ".join(failures))


async def serve(
    listener: socket.socket, secret: bytes, handle: Callable[[Connection], Awaitable[None]]
) -> None:
    """Calls `handle` for each peer that proves the secret, and closes the connection afterwards."""
    sessions: set[asyncio.Task[None]] = set()

    async def session(sock: socket.socket) -> None:
        with suppress(OSError, asyncio.TimeoutError), sock:
            connection = Connection(sock)
            # `wait_for` would cost a task, and a new coordinator lets in all nodes at once.
            expiry = asyncio.get_running_loop().call_later(_HANDSHAKE_TIMEOUT, connection.hang_up)
            try:
                await _challenge(connection, secret)
                expiry.cancel()
                await handle(connection)
                await connection.flush(_HANDSHAKE_TIMEOUT)
            finally:
                expiry.cancel()
                connection.close()

    while True:
        try:
            sock, _ = await asyncio.get_running_loop().sock_accept(listener)
        except OSError:
            await asyncio.sleep(0.1)  # Out of descriptors, until some handshakes have timed out.
            continue
        background.spawn(sessions, session(sock))


async def _dial(address: Address, secret: bytes) -> Connection:
    connection = Connection(socket.socket(socket.AF_INET6 if ":" in address.host else socket.AF_INET))
    try:
        connecting = asyncio.get_running_loop().sock_connect(connection.socket, (address.host, address.port))
        await asyncio.wait_for(connecting, _DIAL_TIMEOUT)
        await asyncio.wait_for(_respond(connection, secret), _HANDSHAKE_TIMEOUT)
    except BaseException:
        connection.close()
        raise
    return connection


async def _challenge(connection: Connection, secret: bytes) -> None:
    ours = secrets.token_bytes(framing.NONCE_BYTES)
    connection.write(framing.GREETING + ours)
    answer = await connection.read(framing.NONCE_BYTES + framing.PROOF_BYTES)
    theirs, proof = answer[: framing.NONCE_BYTES], answer[framing.NONCE_BYTES :]
    framing.check_proof(proof, framing.proof(secret, b"client", ours, theirs))
    connection.write(framing.proof(secret, b"server", ours, theirs))
    connection.outgoing = Signer(secret, b"server", ours, theirs)
    connection.incoming = Signer(secret, b"client", ours, theirs)


async def _respond(connection: Connection, secret: bytes) -> None:
    if await connection.read(len(framing.GREETING)) != framing.GREETING:
        raise WireError("this is not torchpass, or another version of it")
    theirs = await connection.read(framing.NONCE_BYTES)
    ours = secrets.token_bytes(framing.NONCE_BYTES)
    connection.write(ours + framing.proof(secret, b"client", theirs, ours))
    framing.check_proof(
        await connection.read(framing.PROOF_BYTES), framing.proof(secret, b"server", theirs, ours)
    )
    connection.outgoing = Signer(secret, b"client", theirs, ours)
    connection.incoming = Signer(secret, b"server", theirs, ours)


@functools.cache
def decoder_of(kinds: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kinds)


class ConnectionPoller:
    """Reads thousands of connections far more cheaply than the event loop would. Called on the leader's."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._takers: dict[int, Callable[[], None]] = {}
        self._poller: select.epoll
        self._next_round: asyncio.TimerHandle | None = None

    async def listen(self, connection: Connection, kinds: Any, on_message: Callable[[Any], None]) -> None:
        """Until it raises. It reads ahead, so nothing else can read that connection afterwards."""
        decoder, unread, header = decoder_of(kinds), bytearray(), framing.LENGTH.size
        ended: asyncio.Future[None] = self._loop.create_future()

        def take() -> None:
            try:
                unread.extend(connection.take(_READ_AHEAD))
                while len(unread) >= header and not ended.done():
                    end = header + framing.body_size(unread) + framing.SIGNATURE_BYTES
                    if len(unread) < end:
                        return
                    message = framing.decode(decoder, connection.incoming.verified(unread[:end])[header:])
                    del unread[:end]
                    on_message(message)
            except Exception as error:
                if not ended.done():
                    ended.set_exception(error)

        descriptor = connection.socket.fileno()
        connection.unwatch()
        self._add(descriptor, take)
        try:
            await ended
        finally:
            self._remove(descriptor)

    def _add(self, descriptor: int, take: Callable[[], None]) -> None:
        if not self._takers:
            self._poller = select.epoll()
            self._loop.add_reader(self._poller.fileno(), self._take_round)
        self._takers[descriptor] = take
        self._poller.register(descriptor, select.EPOLLIN)
        if len(self._takers) >= _MANY and not self._next_round:
            self._loop.remove_reader(self._poller.fileno())
            self._next_round = self._loop.call_later(0, self._take_rounds)

    def _remove(self, descriptor: int) -> None:
        del self._takers[descriptor]
        with suppress(OSError):
            self._poller.unregister(descriptor)
        if not self._takers:
            if self._next_round:
                self._next_round.cancel()
            self._loop.remove_reader(self._poller.fileno())
            self._next_round = None
            self._poller.close()

    def _take_rounds(self) -> None:
        self._next_round = self._loop.call_later(_REST, self._take_rounds)
        self._take_round()

    def _take_round(self) -> None:
        for descriptor, _ in self._poller.poll(0, len(self._takers)):
            self._takers[descriptor]()
