"""Memory for state that is to arrive. Fresh pages are slower than a network, so they are touched early."""

import asyncio
import os

import msgspec

from torchpass_hpc.wire import shared_memory
from torchpass_launcher.network.shared_buffer import SharedBuffer


class PreallocatedBuffers:
    def __init__(self) -> None:
        self._pieces: dict[str, SharedBuffer] = {}

    async def make_room(self, sizes: SharedBuffer) -> None:
        packed = os.pread(sizes.descriptor, sizes.size, 0)
        for place, size in msgspec.msgpack.decode(packed, type=dict[str, int]).items():
            if place not in self._pieces:
                piece = self._pieces[place] = SharedBuffer(shared_memory.create(), size)
                await asyncio.to_thread(piece.touch)

    def take(self, place: str) -> SharedBuffer | None:
        return self._pieces.pop(place, None)

    def clear(self) -> None:
        self._pieces = {}


def pack(sizes: dict[str, int]) -> SharedBuffer:
    """For another node's `make_room`."""
    packed = msgspec.msgpack.encode(sizes)
    piece = SharedBuffer(shared_memory.create(), len(packed))
    shared_memory.write(piece.descriptor, memoryview(packed), 0)
    return piece
