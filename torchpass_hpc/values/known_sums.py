"""Remembers the checksums of large tensors during a restore, so that its checks need not read them again.

A sum is taken as the bytes come in. torch's count of writes cannot say whether it still holds, since a write
through `.data` is not counted. So every sum is forgotten as soon as any code but torch's, Python's and this
package's is called. Those write to a tensor only to restore it, and the checks then ask for its sum.
"""

import os
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch

from torchpass_hpc.values import fingerprints, tensors
from torchpass_hpc.values.torch_internals import storage_id

LEAST_BYTES = 1 << 18
_STOCK = frozenset({"torch", "torchpass_hpc", "numpy", "msgspec"})
_PYTHONS_FOLDER = os.path.dirname(threading.__file__) + os.sep


@dataclass
class _Storage:
    is_alive: "weakref.ref[Any]"
    sums: dict[tuple[Any, ...], tuple[range, int]] = field(default_factory=dict)
    """By a tensor's identity: its addresses and its sum."""


_storages: dict[int, _Storage] = {}
_thread: int | None = None


@contextmanager
def remembering() -> Iterator[None]:
    global _thread
    is_outermost, _thread = _thread is None, _thread or threading.get_ident()
    try:
        yield
    finally:
        if is_outermost:
            forget()
            _thread = None


def compute(tensor: torch.Tensor) -> int:
    """A large tensor does not leave its GPU for this."""
    if tensor.is_cpu or tensor.nbytes < LEAST_BYTES:
        return tensors.checksum(tensor)
    return tensors.checksum(fingerprints.sample([tensors.dense(tensor).contiguous()]))


def can_keep(tensor: torch.Tensor) -> bool:
    """Not under a debugger, and not for memory that an array shares, which torch cannot resize."""
    return (
        _thread == threading.get_ident()
        and tensor.nbytes >= LEAST_BYTES
        and tensor.is_contiguous()
        and tensor.untyped_storage().resizable()
        and sys.gettrace() in (None, _on_call)
    )


def get(tensor: torch.Tensor) -> int | None:
    known = _storages.get(storage_id(tensor)) if _storages and sys.gettrace() is _on_call else None
    found = known.sums.get(tensors.identity(tensor)) if known and known.is_alive() is not None else None
    return found[1] if found else None


def note(tensor: torch.Tensor, checksum: int | None) -> None:
    """It may just have been written, and with it whatever shares its memory."""
    if _thread != threading.get_ident():
        return
    if sys.gettrace() is not _on_call:
        _storages.clear()
    key, start = storage_id(tensor), tensor.data_ptr()
    known = _storages.pop(key, None)
    if not tensor.is_contiguous():
        return
    own = range(start, start + tensor.nbytes)
    others = known.sums.items() if known and known.is_alive() is not None else ()
    sums = {name: each for name, each in others if each[0].stop <= own.start or own.stop <= each[0].start}
    if checksum is not None and can_keep(tensor):
        sums[tensors.identity(tensor)] = own, checksum
        sys.settrace(_on_call)
    if sums:
        _storages[key] = _Storage(weakref.ref(tensor.untyped_storage()), sums)


def by_address() -> dict[tuple[int, int], int]:
    """With the size."""
    alive = (each for each in _storages.values() if each.is_alive() is not None)
    return {(span.start, len(span)): checksum for each in alive for span, checksum in each.sums.values()}


def forget() -> bool:
    """Whether any were known."""
    if sys.gettrace() is _on_call:
        sys.settrace(None)
    had_any = bool(_storages)
    _storages.clear()
    return had_any


def _on_call(frame: FrameType, *_: object) -> None:
    module = str(frame.f_globals.get("__name__"))
    if (package := module.partition(".")[0]) in _STOCK or module.startswith("namedtuple_"):
        return
    path = frame.f_globals.get("__file__") or _PYTHONS_FOLDER  # The script may have a `sched.py` too.
    if not (package in sys.stdlib_module_names and path.startswith(_PYTHONS_FOLDER)):
        forget()
