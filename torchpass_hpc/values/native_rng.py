"""The process-wide random generators of native code: the C library's, Numba's and OpenCV's."""

import ctypes
import functools
import importlib
import struct
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torchpass_hpc.imports import when_imported
from torchpass_hpc.refusal import LEAVE_VARIABLE, names_to_leave

PREFIX = "native "
_RANDOM, _DRAND48 = f"{PREFIX}rand", f"{PREFIX}drand48"
_NUMBA = {f"{PREFIX}numba np": "rnd_get_np_state_ptr", f"{PREFIX}numba py": "rnd_get_py_state_ptr"}
_NUMBA_BYTES = 2516
"""All of its `rnd_state_t`. Numba's own getter leaves out the second number of a normal pair."""
_NUMBA_UNUSED = struct.pack("iI", 624, 1 << 31)
"""Begins a state that Numba has seeded from the system, anew in each process, and has not drawn from."""
_DRAND48_BYTES = 24
_TABLE_BYTES = (8, 32, 64, 128, 256)
"""Of `random`'s table, by the kind that its first word gives."""
_OPENCV_DRAWS = ("randn", "randu", "randShuffle", "kmeans", "grabCut")

_libc = ctypes.PyDLL(None)
_libc.setstate.argtypes = [ctypes.c_void_p]
_libc.setstate.restype = _libc.seed48.restype = _libc.calloc.restype = ctypes.c_void_p
_spare_table: int = _libc.calloc(1, _TABLE_BYTES[-1])
_smallest_table: int = _libc.calloc(1, _TABLE_BYTES[0])
_table = _smallest_table


def capture() -> dict[str, bytes]:
    table = _current_table()
    size = _TABLE_BYTES[ctypes.c_int32.from_address(table).value % len(_TABLE_BYTES)]
    places = {_RANDOM: (table, size), _DRAND48: (_drand48(), _DRAND48_BYTES)}
    if hasattr(helper := sys.modules.get("numba._helperlib"), "rnd_get_state"):
        places |= {name: (getattr(helper, find)(), _NUMBA_BYTES) for name, find in _NUMBA.items()}
    _opencv.is_seeded = False
    states = {name: ctypes.string_at(*place) for name, place in places.items()}
    return {name: state for name, state in states.items() if not state.startswith(_NUMBA_UNUSED)}


def restore(states: dict[str, Any]) -> None:
    global _table
    if state := states.get(_RANDOM):
        # The C library writes its position into the table that it leaves, so it must leave ours first.
        _libc.setstate(_smallest_table)
        ctypes.memmove(_spare_table, state, len(state))
        _libc.setstate(_table := _spare_table)
    if state := states.get(_DRAND48):
        ctypes.memmove(_drand48(), state, len(state))
    for name in _NUMBA.keys() & states.keys():
        helper = importlib.import_module("numba._helperlib")
        ctypes.memmove(getattr(helper, _NUMBA[name])(), states[name], _NUMBA_BYTES)


def _current_table() -> int:
    """`setstate` returns the table that was in use, and brings the position in it up to date."""
    global _table
    if (current := _libc.setstate(_table)) != _table:
        _libc.setstate(_table := current)
    return _table


@functools.cache
def _drand48() -> int:
    """`seed48` returns the address of the previous state, which follows the present one."""
    seed = ctypes.create_string_buffer(6)
    previous: int = _libc.seed48(seed)
    _libc.seed48(ctypes.string_at(previous, len(seed)))
    return previous - len(seed)


class _OpenCV:
    """Its generator cannot be read. That does no harm if it is seeded anew before each use."""

    is_seeded = False
    """Since the states were last captured."""
    unseeded = ""

    def follow(self, module: ModuleType) -> None:
        for name in vars(module).keys() & {*_OPENCV_DRAWS, "setRNGSeed"}:
            setattr(module, name, self._noted(name, getattr(module, name)))

    def _noted(self, name: str, stock: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if name not in _OPENCV_DRAWS:
                self.is_seeded = True
            elif not self.is_seeded:
                self.unseeded = f"cv2.{name}"
            return stock(*args, **kwargs)

        call.__module__, call.__name__, call.__qualname__, call.__doc__ = "cv2", name, name, stock.__doc__
        return call


_opencv = _OpenCV()


@functools.cache
def follow() -> None:
    when_imported("cv2", _opencv.follow)


def end_setup() -> None:
    """A new process makes the set-up's draws too."""
    follow()
    _opencv.unseeded = ""


def unreadable_draw() -> str:
    """Names a draw from a state that no snapshot has, and the way out. Empty if there was none."""
    if not _opencv.unseeded or "cv2" in names_to_leave():
        return ""
    return (
        f"`{_opencv.unseeded}` draws from OpenCV's generator, whose state cannot be read; call "
        "cv2.setRNGSeed(random.randrange(2**31)) before it; or, if it has no bearing on the training, set "
        f"{LEAVE_VARIABLE}=cv2"
    )
