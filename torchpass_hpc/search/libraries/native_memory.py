"""Finds a native library of the script's own whose static variables change. A new process would lack that."""

import ctypes
import os
import struct
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from torchpass_hpc.source import user_code

_OF_THE_SYSTEM = ("/lib", "/usr/lib", "/usr/local/cuda", os.path.join(sys.base_prefix, "lib", ""))
_ADDRESSES = (1 << 40, 1 << 48)
_LOADED, _WRITABLE = 1, 2
_FUNCTION: Any = ctypes.CFUNCTYPE(None).__base__


class NativeMemory:
    """A word counts once it has changed twice, since a library may set itself up on first use."""

    def __init__(self) -> None:
        self._segments: dict[str, list[_Segment]] = {}

    def watch(self, things: Iterable[Any]) -> None:
        """The libraries behind those modules, functions and `ctypes` objects, and those of `torch.ops`."""
        for path in {*map(_file_of, things), *torch.ops.loaded_libraries} - self._segments.keys():
            real = os.path.realpath(path)
            is_own = ".so" in path and os.sep in path and not real.startswith(_OF_THE_SYSTEM)
            is_own = is_own and user_code.is_own_file(f"{real}.py")
            self._segments[path] = list(_writable_segments(real)) if is_own else []

    def changing(self) -> list[str]:
        """The libraries' file names. To be called for each snapshot."""
        found = (path for path, segments in self._segments.items() for each in segments if each.review())
        return sorted(set(map(os.path.basename, found)))


class _Segment:
    def __init__(self, start: int, end: int) -> None:
        self._start, self._size = start // 8 * 8, (end - start // 8 * 8 + 7) // 8 * 8
        self._latest = ctypes.string_at(self._start, self._size)
        self._changed: set[int] = set()
        self._is_state = False

    def review(self) -> bool:
        if not self._is_state and (now := ctypes.string_at(self._start, self._size)) != self._latest:
            old, new = (torch.frombuffer(bytearray(each), dtype=torch.int64) for each in (self._latest, now))
            differs = (old != new) & ((new < _ADDRESSES[0]) | (new >= _ADDRESSES[1]))
            differs[:-1] &= new[1:] != id(type)  # The count of references to a class.
            changed = set(differs.nonzero().flatten().tolist())
            self._is_state = not changed.isdisjoint(self._changed)
            self._changed |= changed
            self._latest = now
        return self._is_state


def _file_of(thing: Any) -> str:
    if isinstance(thing, _FUNCTION):
        thing = next(iter((thing._objects or {}).values()), None)
    if isinstance(thing, ctypes.CDLL):
        return os.fspath(thing._name or "")
    if isinstance(thing, types.BuiltinFunctionType):
        thing = sys.modules.get(thing.__module__)
    return (vars(thing).get("__file__") or "") if isinstance(thing, types.ModuleType) else ""


def _writable_segments(path: str) -> Iterator[_Segment]:
    """From the ELF headers, which are at the start of its first mapping."""
    with open("/proc/self/maps", "rb") as maps:
        mapping = next((line for line in maps if line.rstrip().endswith(b" " + os.fsencode(path))), None)
    if mapping:
        base = int(mapping.partition(b"-")[0], 16)
        offset, size, count = struct.unpack("32xQ14xHH", ctypes.string_at(base, 58))
        for header in range(base + offset, base + offset + size * count, size):
            kind, flags, address, length = struct.unpack("II8xQ16xQ", ctypes.string_at(header, 48))
            if kind == _LOADED and flags & _WRITABLE:
                yield _Segment(base + address, base + address + length)
