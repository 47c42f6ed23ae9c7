"""Asks the kernel whether a large tensor or array has been written to, which is far quicker than a hash.

Linux 6.7 and later can mark pages as write-protected, clear the mark at the first write without stopping the
writer, and list the pages that have lost it. Elsewhere, and for memory that another process or a device can
write, there is no answer, and the caller hashes.
"""

from __future__ import annotations

import ctypes
import fcntl
import functools
import mmap
import os
import platform
import struct
from typing import Any

import torch

from torchpass_hpc import guard
from torchpass_hpc.catalog import kinds
from torchpass_hpc.values import tensors

LEAST_BYTES = 1 << 24

# From linux/userfaultfd.h and linux/fs.h.
_SYSTEM_CALL = {"x86_64": 323, "aarch64": 282}
_USER_MODE_ONLY = 1
_UFFDIO_API, _UFFDIO_REGISTER, _PAGEMAP_SCAN = 0xC018AA3F, 0xC020AA00, 0xC0606610
_API, _WP_UNPOPULATED, _WP_ASYNC, _MODE_WP = 0xAA, 1 << 13, 1 << 15, 2
_CHECK_WP_ASYNC, _PROTECT_MATCHING, _PAGE_IS_WRITTEN = 2, 1, 2

_tracked: dict[int, int] = {}
"""The start and end of each range. A page has one mark, so it can serve only one of them."""


class WrittenPages:
    """The memory of one tensor or array."""

    def __init__(self, thing: Any, is_read_only: bool) -> None:
        self._layout = _layout(thing)
        self._is_read_only = is_read_only
        self._process = os.getpid()
        start, size = self._layout[:2]
        self._start = -(-start // mmap.PAGESIZE) * mmap.PAGESIZE
        self._end = (start + size) // mmap.PAGESIZE * mmap.PAGESIZE
        self._edges = self._read_edges()
        self._is_tracked = False

    @staticmethod
    def of(thing: Any) -> WrittenPages | None:
        """None if the kernel cannot tell."""
        if not _is_large_block(thing):
            return None
        pages = WrittenPages(thing, is_read_only_file(thing))
        is_private = {mode[3] for mode, _ in _modes(*_layout(thing)[:2])} == {"p"}
        return pages if pages._is_read_only or (is_private and pages._track()) else None

    def are_untouched(self, thing: Any) -> bool:
        """Since this was last asked. False means only that it may have changed."""
        if _layout(thing) != self._layout or os.getpid() != self._process or _is_pinned(thing):
            return False
        if self._is_read_only:
            return True
        try:
            is_written = self._scan()
        except OSError:
            return False
        return not is_written and self._read_edges() == self._edges

    def __del__(self) -> None:
        if self._is_tracked:
            _tracked.pop(self._start, None)

    def _track(self) -> bool:
        if any(start < self._end and self._start < end for start, end in list(_tracked.items())):
            return False
        try:
            request = struct.pack("4Q", self._start, self._end - self._start, _MODE_WP, 0)
            fcntl.ioctl(_descriptors(self._process)[0], _UFFDIO_REGISTER, bytearray(request))
            self._scan()
        except OSError:
            return False
        _tracked[self._start], self._is_tracked = self._end, True
        return True

    def _scan(self) -> bool:
        """Whether a page has been written. All are protected again."""
        regions, start, is_written = (ctypes.c_uint64 * (3 * 256))(), self._start, False
        while start < self._end:
            place = (start, self._end, 0, ctypes.addressof(regions), len(regions) // 3, 0)
            wanted = (0, _PAGE_IS_WRITTEN, 0, _PAGE_IS_WRITTEN)
            request = bytearray(struct.pack("12Q", 96, _CHECK_WP_ASYNC | _PROTECT_MATCHING, *place, *wanted))
            is_written |= fcntl.ioctl(_descriptors(self._process)[1], _PAGEMAP_SCAN, request) > 0
            start = struct.unpack("12Q", request)[4]
        return is_written

    def _read_edges(self) -> bytes:
        """The first and the last page may hold other things too."""
        start, size = self._layout[:2]
        head = tensors.memory_at(start, self._start - start)
        return bytes(head) + bytes(tensors.memory_at(self._end, start + size - self._end))


def is_read_only_file(thing: Any) -> bool:
    """Whether it is a large mapping whose contents lie outside the process."""
    modes = (
        _modes(*_layout(thing)[:2])
        if _is_large_block(thing) and not guard.is_mapped(_layout(thing)[0])
        else []
    )
    return bool(modes) and all(mode[1] != "w" and is_file for mode, is_file in modes)


@functools.cache
def _descriptors(process: int) -> tuple[int, int]:
    """A userfaultfd and the page map, which both belong to that process."""
    if (number := _SYSTEM_CALL.get(platform.machine())) is None:
        raise OSError("userfaultfd has no known number on this machine")
    faults = ctypes.CDLL(None).syscall(number, os.O_CLOEXEC | _USER_MODE_ONLY)
    if faults < 0:
        raise OSError("userfaultfd is not allowed")
    try:
        fcntl.ioctl(faults, _UFFDIO_API, bytearray(struct.pack("3Q", _API, _WP_ASYNC | _WP_UNPOPULATED, 0)))
        return faults, os.open("/proc/self/pagemap", os.O_RDONLY)
    except OSError:
        os.close(faults)
        raise


def _is_large_block(thing: Any) -> bool:
    if tensors.is_plain(thing):
        return thing.nbytes >= LEAST_BYTES and thing.is_cpu and thing.is_contiguous()  # type: ignore[no-any-return]
    return kinds.is_numeric_array(thing) and thing.nbytes >= LEAST_BYTES and thing.flags.forc


def _is_pinned(thing: Any) -> bool:
    """A GPU writes to pinned memory past the page tables."""
    if not torch.cuda.is_initialized():
        return False
    first_byte = torch.frombuffer(tensors.memory_at(_layout(thing)[0], 1), dtype=torch.uint8)
    return first_byte.is_pinned()


def _layout(thing: Any) -> tuple[Any, ...]:
    if isinstance(thing, torch.Tensor):
        return thing.data_ptr(), thing.nbytes, thing.dtype, thing.shape, thing.stride()
    return thing.ctypes.data, thing.nbytes, thing.dtype, thing.shape, thing.strides


def _modes(start: int, size: int) -> list[tuple[str, bool]]:
    """Of each mapping under those bytes: its permissions, and whether it is of a file on a disk."""
    found = []
    with open("/proc/self/maps", errors="replace") as maps:
        for line in maps:
            span, mode, *_, path = line.split(maxsplit=5)
            low, high = (int(each, 16) for each in span.split("-"))
            if low < start + size and start < high:
                found.append((mode, os.path.isfile(path.strip()) and not path.startswith("/dev/")))
    return found
