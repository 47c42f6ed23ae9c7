"""Memory for state that is to arrive. Fresh pages are slower than a network, so they are touched early."""

import asyncio
import os

import msgspec

from torchpass_hpc.wire import shared_memory
from torchpass_launcher.network.shared_buffer import Piece


class Reserve:
    def __init__(self) -> None:
        self._pieces: dict[str, Piece] = {}

    async def make_room(self, sizes: Piece) -> None:
        packed = os.pread(sizes.descriptor, sizes.size, 0)
        for place, size in msgspec.msgpack.decode(packed, type=dict[str, int]).items():
            if place not in self._pieces:
                piece = self._pieces[place] = Piece(shared_memory.create(), size)
                await asyncio.to_thread(piece.touch)

    def take(self, place: str) -> Piece | None:
        return self._pieces.pop(place, None)

    def clear(self) -> None:
        self._pieces = {}


def pack(sizes: dict[str, int]) -> Piece:
    """For another node's `make_room`."""
    packed = msgspec.msgpack.encode(sizes)
    piece = Piece(shared_memory.create(), len(packed))
    shared_memory.write(piece.descriptor, memoryview(packed), 0)
    return piece
