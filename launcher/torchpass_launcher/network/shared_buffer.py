"""A block of shared memory that an agent holds."""

import functools
import os
import queue
import threading
from dataclasses import dataclass

from torchpass_hpc.wire import shared_memory

_WORTH_MAPPING = 1 << 18
_SLOW_TO_FREE = 32 << 20


@dataclass
class SharedBuffer:
    """Memory that lives as long as anything refers to this object, or holds a copy of its descriptor."""

    descriptor: int
    size: int
    mapped: memoryview | None = None
    """As much of it as can be hashed in place, and a socket be read straight into."""

    def __post_init__(self) -> None:
        self._discarded = _start_freeing()  # A finalizer must not start a thread.

    @property
    def has_outgrown_mapping(self) -> bool:
        return self.size - len(self.mapped or ()) >= _WORTH_MAPPING

    def inherit_mapping(self, earlier: "SharedBuffer") -> None:
        """If that was the same memory."""
        if earlier.mapped and os.path.sameopenfile(self.descriptor, earlier.descriptor):
            self.mapped = earlier.mapped

    def touch(self) -> None:
        self.mapped = shared_memory.touch(self.descriptor, self.size)

    def __del__(self) -> None:
        """To free many gigabytes takes seconds, in which the agent must go on with its heartbeats."""
        if self.size < _SLOW_TO_FREE:
            os.close(self.descriptor)
            return
        mappings, self.mapped = [self.mapped], None
        self._discarded.put((self.descriptor, mappings))


_Discarded = queue.SimpleQueue[tuple[int, list[memoryview | None]]]


@functools.cache
def _start_freeing() -> _Discarded:
    discarded = _Discarded()
    threading.Thread(target=_free_all, args=[discarded], daemon=True).start()
    return discarded


def _free_all(discarded: _Discarded) -> None:
    while True:
        descriptor, mappings = discarded.get()
        mappings.clear()
        os.close(descriptor)
