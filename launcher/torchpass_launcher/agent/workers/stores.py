"""The torch stores that this node hosts: the current generation's, and that of a move being prepared."""

import asyncio

from torchpass_launcher.config.command_line import CommandLine
from torchpass_launcher.config.endpoint import static_master
from torchpass_launcher.forkserver.client import ForkServer
from torchpass_launcher.network import addresses
from torchpass_launcher.protocol import messages as p


class Stores:
    def __init__(self, server: ForkServer, command: CommandLine, loopback_only: bool) -> None:
        self._server = server
        self._master = static_master(command)
        self._own_name = self._master[0] if self._master else command.local_addr
        self._loopback_only = loopback_only
        self._port_range = command.port_range
        self._ports: dict[int, int] = {}

    async def open(self, attempt: int) -> p.StoreOpened:
        """At the user's --master-addr and --master-port, where they name this node and a free port."""
        name, wanted_port = self._own_name, self._master[1] if self._master else 0
        host = await asyncio.to_thread(addresses.own_address_named, name) if name else None
        if self._loopback_only:
            host = name if host == addresses.LOOPBACK else "localhost"
        elif host and addresses.is_loopback(host):
            host = None
        self._ports[attempt] = await self._server.open_store(
            self._loopback_only, wanted_port, self._port_range
        )
        return p.StoreOpened(attempt, self._ports[attempt], host)

    async def name_of(self, attempt: int, host: str) -> str:
        """As under torchrun, workers get --master-addr as it was typed, while it leads to the store."""
        if not self._master or self._loopback_only:
            return host
        name = self._master[0]
        if attempt in self._ports:
            return name if await asyncio.to_thread(addresses.own_address_named, name) else host
        return name if host in await asyncio.to_thread(addresses.resolve, name) else host

    async def close(self, attempt: int) -> None:
        if attempt in self._ports:
            await self._server.close_store(self._ports.pop(attempt))

    async def close_all_but(self, attempt: int | None) -> None:
        for other in self._ports.keys() - {attempt}:
            await self.close(other)
