"""Listens to thousands of connections, at a fraction of what the event loop would spend on each message."""

import asyncio
import select
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torchpass_hpc.wire import framing
from torchpass_launcher.network.connection import Connection, decoder_of

_READ_AHEAD = 1 << 16
_MANY = 256
_REST = 0.01
"""Between two rounds of that many lines. To wake for each heartbeat costs far more than to answer it."""


class ConnectionPoller:
    """Reads all agents' connections for the coordinator. Called on the leader's event loop."""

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
                    end = header + framing.body_size(unread)
                    if len(unread) < end:
                        return
                    message = framing.decode(decoder, unread[header:end])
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
