"""Takes the page faults of a replacement's first step ahead of time, and in bulk, which halves their cost."""

import ctypes
import mmap

_CHUNK = 120 << 10
"""Small enough for malloc to take it from the heap, and not to map it."""
_LEAST = 8 << 20
_MOST = 256 << 20
"""After a failure the peers wait while it is touched."""
_POPULATE_WRITE = 23

_libc = ctypes.CDLL(None)
_libc.malloc.argtypes, _libc.malloc.restype = [ctypes.c_size_t], ctypes.c_void_p
_libc.free.argtypes, _libc.free.restype = [ctypes.c_void_p], None
_libc.sbrk.argtypes, _libc.sbrk.restype = [ctypes.c_ssize_t], ctypes.c_size_t
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def top() -> int:
    return int(_libc.sbrk(0))


def worth_touching(growth: int) -> int:
    return min(growth, _MOST) if growth >= _LEAST else 0


def touch(size: int) -> None:
    """malloc gives only the top of its heap back to the kernel, so the last chunk is never freed."""
    chunks = [chunk for _ in range(size // _CHUNK) if (chunk := _libc.malloc(_CHUNK))]
    for chunk in chunks:
        ahead = chunk % mmap.PAGESIZE
        if _libc.madvise(chunk - ahead, ahead + _CHUNK, _POPULATE_WRITE):  # Linux before 5.14 lacks it.
            ctypes.memset(chunk, 0, _CHUNK)
    for chunk in chunks[:-1]:
        _libc.free(chunk)
