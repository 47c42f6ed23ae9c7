"""A rank's latest records in its node's memory, on their way to the state directory. See native/spool.c."""

import ctypes
import mmap
import os

from torchpass_hpc.guard.library import NO_SNAPSHOT, Library


class _Header(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int64) for name in ("token", "kept", "sent", "written", "settled", "dropped", "gap")
    )


class Spool:
    """Takes over the memory from the rank's previous process on this node, if there was one."""

    def __init__(self, library: Library, descriptor: int) -> None:
        self._descriptor, start = descriptor, ctypes.sizeof(_Header)
        if not os.fstat(descriptor).st_size:
            token = int.from_bytes(os.urandom(7), "little")
            os.pwrite(
                descriptor, bytes(_Header(token, start, start, start, start, NO_SNAPSHOT, NO_SNAPSHOT)), 0
            )
        self._header = header = _Header.from_buffer(mmap.mmap(descriptor, start))
        # A killed process has not made the changes that it was still noting.
        header.sent = header.written = header.settled = max(header.settled, header.kept)
        os.ftruncate(descriptor, header.written)
        self.token: int = header.token
        library.shared.spool = f"/proc/{os.getpid()}/fd/{descriptor}".encode()
        library.native.tp_start_thread()

    def has_all_since(self, snapshot: int) -> bool:
        return bool(self._header.dropped < snapshot)

    def has_gap_since(self, snapshot: int) -> bool:
        return bool(self._header.gap >= snapshot)

    def read(self) -> bytes:
        kept = self._header.kept
        return os.pread(self._descriptor, self._header.written - kept, kept)

    def forget(self) -> None:
        self._header.kept = self._header.written
        self._header.dropped = NO_SNAPSHOT
