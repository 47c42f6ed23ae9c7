"""Has a large piece of a snapshot carried by two workers, over the job's own backend, in place of TCP.

It goes from one agent's memory to the other's, as any fetch does. So the job is as well protected afterwards,
and whatever goes wrong only means that the piece is fetched over TCP after all.
"""

import asyncio
import secrets
import weakref
from collections.abc import Awaitable, Callable, Mapping, Sequence

from msgspec.structs import replace

from torchpass_hpc.wire import messages as m
from torchpass_hpc.wire import shared_memory
from torchpass_hpc.wire.framing import WireError
from torchpass_hpc.wire.packets import Message
from torchpass_launcher.config.settings import Settings
from torchpass_launcher.network import transfer
from torchpass_launcher.network.connection import Connection, dial
from torchpass_launcher.network.transfer import SharedBuffer
from torchpass_launcher.protocol import messages as p

_PATIENCE = 3
"""In heartbeat timeouts: long enough for a dead node to be given up first."""
_LEAST_RATE = 1e8
"""Bytes a second."""


class FabricRequest(Message, frozen=True):
    want: p.BlobKey
    order: m.Transfer
    """The receiver's, as yet without a size."""
    local_rank: int
    """Of the receiver. GPUs in the same place of two nodes have the shortest way between them."""


class FabricOffer(Message, frozen=True):
    """The sender's `Transferred` follows."""

    size: int
    """0 if the piece is to go over TCP."""


class Fabric:
    """This node's workers as carriers. Only new ones receive, and only old ones send, so no wait is circular.

    Called on the agent's event loop.
    """

    def __init__(
        self,
        secret: bytes,
        settings: Settings,
        ranks: Callable[[bool], Mapping[int, int]],
        tell_rank: Callable[[int, m.Transfer, Sequence[int]], None],
    ) -> None:
        """`ranks` gives those of the new workers or of the old, by their local ranks."""
        self.secret, self.ranks, self._tell_rank = secret, ranks, tell_rank
        self.patience = _PATIENCE * settings.heartbeat.timeout
        self._least_size = settings.transfer.fabric_min_size
        self._replies: dict[str, asyncio.Future[m.Transferred]] = {}
        self._senders: weakref.WeakValueDictionary[tuple[int, int], asyncio.Lock] = (
            weakref.WeakValueDictionary()
        )
        """By attempt and rank. Two of NCCL's communicators at once on one GPU can deadlock."""

    async def serve(self, connection: Connection, request: FabricRequest, piece: SharedBuffer | None) -> None:
        ranks = self.ranks(False)
        if not (ranks and piece and piece.size >= self._least_size):
            connection.send(FabricOffer(0))
            return
        rank = ranks.get(request.local_rank, list(ranks.values())[request.local_rank % len(ranks)])
        async with self._senders.setdefault((request.order.attempt, rank), asyncio.Lock()):
            connection.send(FabricOffer(piece.size))
            connection.send(await self.carry(rank, replace(request.order, is_sender=True), piece))

    async def carry(self, rank: int, order: m.Transfer, piece: SharedBuffer) -> m.Transferred:
        """The worker has deadlines of its own. This one is for a call that never returns."""
        reply: asyncio.Future[m.Transferred] = asyncio.get_running_loop().create_future()
        self._replies[order.name] = reply
        self._tell_rank(rank, replace(order, size=piece.size), [piece.descriptor])
        try:
            return await asyncio.wait_for(reply, seconds := self.seconds_for(piece.size))
        except asyncio.TimeoutError:
            return m.Transferred(order.name, failure=f"rank {rank} is not done after {seconds:.0f} s")
        finally:
            del self._replies[order.name]

    def seconds_for(self, size: int) -> float:
        return 2 * self.patience + size / _LEAST_RATE

    def take(self, reply: m.Transferred) -> None:
        if (waiting := self._replies.get(reply.name)) and not waiting.done():
            waiting.set_result(reply)


class FabricFetch:
    """One order's use of the fabric. After a first failure, all else goes over TCP."""

    def __init__(self, fabric: Fabric, attempt: int, store: m.Address) -> None:
        self.use = p.FabricUse()
        self._fabric, self._attempt, self._store = fabric, attempt, store
        self._receivers = fabric.ranks(True)
        self._idle: asyncio.Queue[int] = asyncio.Queue()
        for local_rank in self._receivers:
            self._idle.put_nowait(local_rank)

    async def fetch(
        self, source: p.Source, take_memory: Callable[[], SharedBuffer | None]
    ) -> tuple[SharedBuffer, str] | None:
        """Like `transfer.fetch`. After a failure its memory is not used again: a worker may write late."""
        if not self._receivers:
            return None
        local_rank = await self._idle.get()
        try:
            return None if self.use.failure else await self._fetch(source, local_rank, take_memory)
        except OSError as error:
            self.use = replace(self.use, failure=self.use.failure or str(error) or "no answer")
            return None
        finally:
            self._idle.put_nowait(local_rank)

    async def _fetch(
        self, source: p.Source, local_rank: int, take_memory: Callable[[], SharedBuffer | None]
    ) -> tuple[SharedBuffer, str] | None:
        fabric, name = self._fabric, f"transfer/{secrets.token_hex(8)}"
        order = m.Transfer(self._attempt, name, self._store, fabric.patience, not source.want.slice_key)
        connection = await dial(source.addresses, fabric.secret)
        try:
            connection.send(FabricRequest(source.want, order, local_rank))
            if not (size := (await connection.receive(FabricOffer, fabric.seconds_for(0))).size):
                return None
            piece = take_memory() or SharedBuffer(shared_memory.create(), size)
            piece.size = size
            received, sent = await transfer.all_of(
                [
                    _unless_failed(fabric.carry(self._receivers[local_rank], order, piece)),
                    _unless_failed(connection.receive(m.Transferred, fabric.seconds_for(size))),
                ]
            )
            if received.checksum != sent.checksum:
                raise WireError("its checksum does not match")
            self.use = replace(self.use, backend=received.backend, size=self.use.size + size)
            return piece, connection.local_host
        finally:
            connection.hang_up()
            connection.close()


async def _unless_failed(awaited: Awaitable[m.Transferred]) -> m.Transferred:
    if (reply := await awaited).failure:
        raise WireError(reply.failure)
    return reply
