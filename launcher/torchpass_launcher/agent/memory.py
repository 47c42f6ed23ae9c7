"""The node's snapshot memory: its own ranks' and a peer's. It is the agent's, so it outlives the workers."""

import asyncio
import time
from collections.abc import Collection
from dataclasses import dataclass

from torchpass_hpc.wire import messages as m
from torchpass_launcher.network import addresses, transfer
from torchpass_launcher.network.transfer import Piece
from torchpass_launcher.rendezvous import protocol as p

BUFFERS = 3


@dataclass
class Held:
    mark: m.Mark
    piece: Piece
    is_copy: bool
    """Received from a peer as it trains, so the next copy may overwrite it."""


class Memory:
    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self._records: dict[int, Piece] = {}
        self._snapshots: dict[int, dict[m.Boundary, Held]] = {}

    def keep(self, rank: int, mark: m.Mark | None, piece: Piece, is_copy: bool = False) -> None:
        if mark is None:
            self._records[rank] = piece
            return
        held = self._snapshots.setdefault(rank, {})
        held[mark.boundary] = Held(mark, piece, is_copy)
        if len(held) > BUFFERS:
            del held[min(held)]

    def find(self, want: p.Want) -> Piece | None:
        if want.boundary is None:
            return self._records.get(want.rank)
        held = self.held(want.rank, want.boundary)
        return held.piece if held else None

    def held(self, rank: int, boundary: m.Boundary) -> Held | None:
        return self._snapshots.get(rank, {}).get(boundary)

    def descriptor(self, want: p.Want) -> int:
        if piece := self.find(want):
            return piece.descriptor
        raise OSError(f"the state of rank {want.rank} is not on its node")

    def forget(self, rank: int, boundary: m.Boundary) -> None:
        self._snapshots.get(rank, {}).pop(boundary, None)

    def take_oldest_copy(self, rank: int) -> Piece | None:
        """To be overwritten, once all of the rank's buffers are in use."""
        held = self._snapshots.get(rank, {})
        oldest = held.pop(min(held)) if len(held) >= BUFFERS else None
        return oldest.piece if oldest and oldest.is_copy else None

    def keep_only(self, boundary: m.Boundary | None, own_ranks: Collection[int]) -> None:
        """A generation begins. Later snapshots belong to a run that it need not repeat bit for bit."""
        self._records = {rank: piece for rank, piece in self._records.items() if rank in own_ranks}
        self._snapshots = {
            rank: {boundary: held[boundary]}
            for rank, held in self._snapshots.items()
            if boundary is not None and boundary in held
        }

    def drop_copies(self, own_ranks: Collection[int]) -> None:
        self._records = {rank: piece for rank, piece in self._records.items() if rank in own_ranks}
        self._snapshots = {rank: held for rank, held in self._snapshots.items() if rank in own_ranks}

    def holdings(self) -> tuple[p.Holding, ...]:
        records = (p.Holding(rank, None, piece.size) for rank, piece in self._records.items())
        snapshots = (
            p.Holding(rank, each.mark, each.piece.size)
            for rank, held in self._snapshots.items()
            for each in held.values()
        )
        return (*records, *snapshots)

    async def fetch(self, order: p.Fetch) -> p.Fetched | m.Refused:
        """One stream for each piece."""
        started = time.monotonic()
        streams = (transfer.fetch(source.addresses, self._secret, source.want) for source in order.sources)
        try:
            fetched = await asyncio.gather(*streams)
        except OSError as error:
            return m.Refused(order.attempt, f"the state could not be fetched: {error}")
        seconds = time.monotonic() - started
        for source, (piece, _) in zip(order.sources, fetched, strict=True):
            self.keep(source.want.rank, source.mark, piece)
        size = sum(piece.size for piece, _ in fetched)
        return p.Fetched(order.attempt, size, seconds, addresses.interface_of(fetched[0][1]))
