"""The node's snapshot memory. It belongs to the agent, so it outlives the workers that fill it."""

import asyncio
import time

from torchpass_hpc.wire import messages as m
from torchpass_launcher.network import addresses, transfer
from torchpass_launcher.network.connection import Connection
from torchpass_launcher.network.transfer import Piece, Want
from torchpass_launcher.rendezvous import protocol as p


class Memory:
    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self._pieces: dict[Want, Piece] = {}

    def keep(self, kind: m.PieceKind, rank: int, piece: Piece) -> None:
        self._pieces[Want(kind, rank)] = piece

    def descriptor(self, kind: m.PieceKind, rank: int) -> int:
        return self._pieces[Want(kind, rank)].descriptor

    def drop(self, *kinds: m.PieceKind) -> None:
        self._pieces = {want: piece for want, piece in self._pieces.items() if want.kind not in kinds}

    async def serve(self, connection: Connection, want: Want) -> None:
        await transfer.send(connection, self._pieces.get(want))

    async def fetch(self, order: p.Fetch) -> p.Fetched | m.Refused:
        """One stream for each rank."""
        started = time.monotonic()
        wants = [Want(order.kind, rank) for rank in order.ranks]
        try:
            fetched = await asyncio.gather(
                *(transfer.fetch(order.sources, self._secret, want) for want in wants)
            )
        except OSError as error:
            return m.Refused(order.attempt, f"the {order.kind} could not be fetched: {error}")
        seconds = time.monotonic() - started
        self._pieces.update((want, piece) for want, (piece, _) in zip(wants, fetched, strict=True))
        size = sum(piece.size for piece, _ in fetched)
        return p.Fetched(order.attempt, size, seconds, addresses.interface_of(fetched[0][1]))
