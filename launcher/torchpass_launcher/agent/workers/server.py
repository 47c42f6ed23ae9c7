"""The agent's end of its workers' connections, and the one reply that it makes of all of theirs."""

import asyncio
import hmac
import os
import secrets
import socket
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress

from torchpass_hpc.wire import messages as m
from torchpass_hpc.wire.packets import ChannelClosed, Message, PacketChannel

OnMessage = Callable[[int, m.FromWorker, list[int]], None]


class WorkerServer:
    """Owns the workers' connections, which also carry file descriptors. Called on the agent's event loop."""

    def __init__(self, on_message: OnMessage) -> None:
        self._on_message = on_message
        self._loop = asyncio.get_running_loop()
        self._keys: dict[int, bytes] = {}
        self._channels: dict[int, PacketChannel[m.FromWorker]] = {}
        self._welcomed: set[int] = set()
        self._name = f"torchpass-{secrets.token_hex(8)}"
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind("\0" + self._name)
        self._listener.listen(socket.SOMAXCONN)
        self._listener.setblocking(False)
        self._loop.add_reader(self._listener, self._accept)

    def invite(self, rank: int) -> str:
        """The address for one new worker. Whoever held that rank here before is shut out."""
        self._drop(rank)
        self._keys[rank] = secrets.token_bytes(m.KEY_BYTES)
        return f"{self._name}:{self._keys[rank].hex()}"

    def dismiss(self, rank: int) -> None:
        self.drain()
        self._keys.pop(rank, None)
        self._drop(rank)

    def drain(self) -> None:
        for rank in list(self._channels):
            while rank in self._channels and self._receive(rank):
                pass

    def send(self, rank: int, message: Message, descriptors: Sequence[int] = ()) -> None:
        """Until its welcome, a worker counts as not yet connected."""
        if rank in self._channels and isinstance(message, m.Welcome):
            self._welcomed.add(rank)
        if rank in self._welcomed:
            with suppress(ChannelClosed):
                self._channels[rank].send(message, descriptors)

    def broadcast(self, message: Message) -> None:
        for rank in self._channels:
            self.send(rank, message)

    def _accept(self) -> None:
        with suppress(OSError):
            sock, _ = self._listener.accept()
            _, user, _ = struct.unpack("3i", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            if user != os.getuid():
                sock.close()
                return
            sock.setblocking(False)
            self._loop.add_reader(sock, self._admit, sock)

    def _admit(self, sock: socket.socket) -> None:
        self._loop.remove_reader(sock)
        with suppress(OSError):
            given = sock.recv(m.KEY_BYTES + 1)
            for rank, key in self._keys.items():
                if hmac.compare_digest(given, key):
                    # A wrapper script may run several programs that import the library, one after another.
                    self._drop(rank)
                    self._channels[rank] = PacketChannel(sock, m.FromWorker)
                    self._loop.add_reader(sock, self._receive, rank)
                    return
        sock.close()

    def _receive(self, rank: int) -> bool:
        try:
            message, descriptors = self._channels[rank].receive()
        except BlockingIOError:
            return False
        except ChannelClosed:
            self._drop(rank)
            return False
        self._on_message(rank, message, descriptors)
        return True

    def _drop(self, rank: int) -> None:
        self._welcomed.discard(rank)
        if channel := self._channels.pop(rank, None):
            self._loop.remove_reader(channel.socket)
            channel.close()


class ReplyAggregator:
    """The coordinator hears once from each node, so its load does not grow with the ranks on one."""

    def __init__(self) -> None:
        self._attempt = 0
        self._replies: dict[object, dict[int, m.WorkerReply | m.LoopEnded]] = {}

    def add(
        self, rank: int, reply: m.WorkerReply | m.LoopEnded, expected: int
    ) -> m.WorkerReply | m.LoopEnded | None:
        """The node's reply, if this one completes it."""
        if isinstance(reply, m.Reply):
            if reply.attempt < self._attempt:
                return None
            if reply.attempt > self._attempt:
                self._attempt = reply.attempt
                self._replies = {
                    topic: each for topic, each in self._replies.items() if isinstance(topic, m.LoopEnded)
                }
        if isinstance(reply, m.Refused):
            return reply
        topic = _topic(reply)
        replies = self._replies.setdefault(topic, {})
        replies[rank] = reply
        if isinstance(reply, m.StopMissed):
            return reply if len(replies) == 1 else None
        if len(replies) < expected:
            return None
        del self._replies[topic]
        return max(replies.values(), key=lambda each: getattr(each, "boundary", ()))


def _topic(reply: m.WorkerReply | m.LoopEnded) -> object:
    """Replies that can stand for each other have the same."""
    if isinstance(reply, m.Stopped):
        return reply.mark.boundary
    return reply if isinstance(reply, (m.StopMissed, m.LoopEnded)) else type(reply)
