"""Hashes what the script's data and code hold in this process's own memory, to notice a change."""

import array
import bisect
import functools
import gc
import itertools
import os
import pickle
import sys
import types
from collections import deque
from collections.abc import Iterable
from typing import Any

import torch
import xxhash

from torchpass_hpc.data.walk import LRU_CACHE
from torchpass_hpc.source.user_code import is_own_module
from torchpass_hpc.values import tensors
from torchpass_hpc.values.torch_internals import storage_id

# About half a millisecond's work each.
_PICKLED_PER_BATCH, _HASHED_PER_BATCH, _OBJECTS_PER_BATCH = 1 << 16, 1 << 22, 256
_ADDED_LATE = ("__slotnames__", "__annotations__")
_CONTAINERS = (dict, list, tuple, set, frozenset, deque)
_WRAPPERS = (
    *(types.MethodType, types.CellType, types.SimpleNamespace, functools.partial, staticmethod, classmethod),
    LRU_CACHE,
)


class ContentHasher:
    """Runs none of the script's code. It does not look into `skip`, nor into a library's objects."""

    def __init__(self, skip: Iterable[object] = (), private: set[tuple[int, int]] | None = None) -> None:
        """`private` keeps, from one hasher to the next, the storages that have been found private."""
        self._private = set() if private is None else private
        self._skip = set(map(id, skip))
        self._digest = xxhash.xxh3_64()
        self._cost = 0.0
        self._is_own = functools.cache(is_own_module)

    def hash(self, value: object) -> int:
        """New each time if it cannot be read. pickle walks plain containers far faster than Python could."""
        self._digest.reset()
        try:
            _Pickler(self).dump(value)
        except Exception:  # It is nested too deeply, say. That must not stop the training.
            self._digest.update(os.urandom(8))
        return self._digest.intdigest()

    def batches_to_pay(self) -> int:
        """Over how many batches the work so far should be spread."""
        return int(self._cost)

    def write(self, data: bytes) -> None:
        self._cost += memoryview(data).nbytes / _PICKLED_PER_BATCH
        self._digest.update(data)

    def inside(self, thing: Any) -> list[Any]:
        self._cost += 1 / _OBJECTS_PER_BATCH
        kind, numpy = type(thing), sys.modules.get("numpy")
        if id(thing) in self._skip:
            return []
        if issubclass(kind, torch.Tensor):
            dense = tensors.dense(thing) if self._is_private(thing) else None
            return [] if dense is None else self._block(tensors.memory(dense))
        if numpy and issubclass(kind, numpy.ndarray | numpy.generic):
            thing = numpy.asarray(thing)
            if not thing.flags.owndata and self._is_mapped(thing.ctypes.data):
                return []
            if isinstance(thing.base, numpy.ndarray) and not thing.flags.forc:  # A copy may be far larger.
                return [thing.base]
            return [thing.tolist()] if thing.dtype.hasobject else self._block(thing.ravel("K").view("B"))
        if kind is array.array:
            return self._block(memoryview(thing))
        if kind is itertools.count:
            return [repr(thing)]
        if kind is types.FunctionType:
            is_own = self._is_own(thing.__globals__.get("__name__"))
            return (
                [thing.__closure__, thing.__defaults__, thing.__kwdefaults__, vars(thing)] if is_own else []
            )
        if issubclass(kind, type):
            own = (base for base in thing.__mro__ if self._is_own(str(base.__module__)))
            # Python adds some names of its own when they are first used.
            return [each for base in own for name, each in vars(base).items() if name not in _ADDED_LATE]
        if issubclass(kind, _CONTAINERS + _WRAPPERS):
            return gc.get_referents(thing)
        if self._is_own(str(kind.__module__)):
            if kind.__dictoffset__:  # Python lists the attributes in another way once it has made this.
                object.__getattribute__(thing, "__dict__")
            return gc.get_referents(thing)
        return []

    def _is_private(self, tensor: torch.Tensor) -> bool:
        """Or was, until it went into a batch: torch moves that to shared memory."""
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            return False
        if not (tensor.is_cpu and tensors.is_strided(tensor) and tensors.has_memory(tensor)):
            return False
        storage = tensor.untyped_storage()
        key = storage_id(tensor), storage.nbytes()
        if not tensor.is_shared() and (storage.resizable() or not self._is_mapped(storage.data_ptr())):
            self._private.add(key)
        return key in self._private

    def _block(self, memory: Any) -> list[int]:
        self._cost += memory.nbytes / _HASHED_PER_BATCH
        return [xxhash.xxh3_64_intdigest(memory)]

    def _is_mapped(self, address: int) -> bool:
        """A file, or memory that is shared, is not this process's own."""
        return bisect.bisect(self._mapped, address) % 2 == 1

    @functools.cached_property
    def _mapped(self) -> list[int]:
        """The start and the end of each such range."""
        self._cost += 4
        with open("/proc/self/maps", errors="replace") as maps:
            ranges = [line.split()[0] for line in maps if " /" in line]
        return [int(end, 16) for each in ranges for end in each.split("-")]


class _Pickler(pickle.Pickler):
    """Writes any other object as a list of what is inside it."""

    def __init__(self, hasher: ContentHasher) -> None:
        super().__init__(hasher, protocol=4)
        self._hasher = hasher

    def reducer_override(self, thing: Any) -> Any:
        if thing is list or thing is bytearray:  # pickle itself names these.
            return NotImplemented
        return list, (), None, iter(self._hasher.inside(thing))
