"""Typed messages between processes of one node, with file descriptors attached."""

import socket
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import msgspec

MAX_PACKET = 128 * 1024
MAX_DESCRIPTORS = 128

Incoming = TypeVar("Incoming")


class Message(msgspec.Struct, tag=True, frozen=True):
    """The base of everything sent on a socket. The class name is the tag."""


class ChannelClosed(ConnectionError):
    """The peer has gone, or sent something that is not a message."""


class PacketChannel(Generic[Incoming]):
    """One message a packet on a SOCK_SEQPACKET socket, so threads may send without a lock."""

    def __init__(self, sock: socket.socket, incoming: Any) -> None:
        self.socket = sock
        self._decoder = msgspec.msgpack.Decoder(incoming)

    def send(self, message: Message, descriptors: Sequence[int] = ()) -> None:
        packet = msgspec.msgpack.encode(message)
        if len(packet) > MAX_PACKET:
            raise ValueError(f"{type(message).__name__} takes {len(packet)} bytes; the limit is {MAX_PACKET}")
        try:
            if descriptors:
                socket.send_fds(self.socket, [packet], descriptors)
            else:
                self.socket.send(packet, socket.MSG_NOSIGNAL)
        except OSError as error:
            raise ChannelClosed(str(error)) from error

    def receive(self) -> tuple[Incoming, list[int]]:
        """The next message and its descriptors, which the caller now owns."""
        try:
            packet, ancillary, flags, _ = self.socket.recvmsg(
                MAX_PACKET, socket.CMSG_SPACE(4 * MAX_DESCRIPTORS), socket.MSG_CMSG_CLOEXEC
            )
        except BlockingIOError:
            raise
        except OSError as error:
            raise ChannelClosed(str(error)) from error
        descriptors = [number for _, _, data in ancillary for number in memoryview(data).cast("i")]
        try:
            if not packet or flags & socket.MSG_TRUNC:
                raise ChannelClosed("an oversized packet" if packet else "closed by the peer")
            return self._decoder.decode(packet), descriptors
        except (ChannelClosed, msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            for number in descriptors:
                socket.close(number)
            raise ChannelClosed(str(error)) from error

    def close(self) -> None:
        self.socket.close()
