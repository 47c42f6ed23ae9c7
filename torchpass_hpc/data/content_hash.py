"""Hashes what the script's data and code hold in this process's own memory, to notice a change."""

import array
import bisect
import functools
import gc
import io
import itertools
import os
import pickle
import queue
import sys
import types
import warnings
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch
import xxhash
from torch.utils.data import Dataset

from torchpass_hpc.catalog import kinds, trust
from torchpass_hpc.data.walk import LRU_CACHE
from torchpass_hpc.source.user_code import is_own_module
from torchpass_hpc.values import digest, rng, tensors, trees
from torchpass_hpc.values.torch_internals import storage_id

# About half a millisecond's work each.
_PICKLED_PER_BATCH, _HASHED_PER_BATCH, _OBJECTS_PER_BATCH = 1 << 16, 1 << 22, 256
_MOST_OF_LIBRARIES, _PIXELS_AS_AN_OBJECT = 1 << 13, 1 << 13
_HEAP_TYPE = 1 << 9
_OPENED = (torch.nn.Module, Dataset, ChainMap, UserDict, UserList)
_ADDED_LATE = ("__slotnames__", "__annotations__")
_CONTAINERS = (dict, list, tuple, set, frozenset, deque)
_WRAPPERS = (
    *(types.MethodType, types.CellType, types.SimpleNamespace, functools.partial, staticmethod, classmethod),
    LRU_CACHE,
)


class ContentHasher:
    """Runs none of the script's code. It does not look into `skip`, nor into resources such as files."""

    def __init__(
        self,
        skip: Iterable[object] = (),
        private: set[tuple[int, int]] | None = None,
        find_carried: Callable[[], Iterable[object]] = tuple,
        opens_libraries: bool = True,
    ) -> None:
        """`private` keeps, from one hasher to the next, the storages that have been found private.

        `find_carried` gives the generators that are saved anyway. Without `opens_libraries`, a hash is as
        archives before version 7 have it.
        """
        self._opens_libraries = opens_libraries
        self.has_met_native = False
        """Whether the latest value holds a native object whose state cannot be read."""
        self._opened = 0
        self._find_carried = find_carried
        self._private = set() if private is None else private
        self._skip = set(map(id, skip))
        self._digest = xxhash.xxh3_64()
        self._cost = 0.0
        self._is_own = functools.cache(is_own_module)
        self._is_watched = functools.cache(trust.is_watched)

    @property
    def has_given_up(self) -> bool:
        """Whether the latest value holds so many of libraries' objects that only some were read."""
        return self._opened > _MOST_OF_LIBRARIES

    def hash(self, value: object) -> int:
        """New each time if it cannot be read. pickle walks plain containers far faster than Python could."""
        self._digest.reset()
        self.has_met_native, self._opened = False, 0
        try:
            _Pickler(self).dump(value)
        except Exception:  # It is nested too deeply, say. That must not stop the training.
            self._digest.update(os.urandom(8))
        return self._digest.intdigest()

    def is_unreadable(self, thing: object) -> bool:
        """Whether it is itself a third party's native object, whose state cannot be read."""
        if not self._is_of_third_party(kinds.native_base(type(thing))):
            return False
        self.hash(thing)
        return self.has_met_native

    def batches_to_pay(self) -> int:
        """Over how many batches the work so far should be spread."""
        return int(self._cost)

    def write(self, data: bytes) -> None:
        self._cost += memoryview(data).nbytes / _PICKLED_PER_BATCH
        self._digest.update(data)

    def inside(self, thing: Any) -> list[Any]:
        self._cost += 1 / _OBJECTS_PER_BATCH
        kind, numpy = type(thing), sys.modules.get("numpy")
        if self._opens_libraries and issubclass(kind, getattr(sys.modules.get("PIL.Image"), "Image", ())):
            return self._pixels(thing)
        if id(thing) in self._skip:
            return []
        if self._opens_libraries and issubclass(kind, rng.rng_types()):
            return [] if id(thing) in self._carried else [rng.freeze(thing).data]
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
            own = (base for base in thing.__mro__ if self._is_own(kinds.module_of(base)))
            # Python adds some names of its own when they are first used.
            return [each for base in own for name, each in vars(base).items() if name not in _ADDED_LATE]
        if issubclass(kind, _CONTAINERS + _WRAPPERS):
            return gc.get_referents(thing)
        if self._is_own(kinds.module_of(kind)):
            return self._members(thing)
        is_open = self._opens_libraries and not kinds.is_process_local(kind)
        return self._inside_of_librarys(thing) if is_open else []

    def _inside_of_librarys(self, thing: Any) -> list[Any]:
        kind = type(thing)
        module = kinds.module_of(kind)
        if module.startswith("numpy.random"):  # A bit generator, or a sequence of seeds.
            return [getattr(thing, "state", None)]
        if kind is types.GeneratorType:
            return [frame.f_lasti, *gc.get_referents(thing)] if (frame := thing.gi_frame) else []
        if issubclass(kind, queue.Queue):
            return [vars(thing).get("queue")]
        if module in ("builtins", "itertools") and issubclass(kind, Iterator):
            return self._reduced(thing)
        if _is_table(kind):
            return self._arrays(thing)
        is_opened = issubclass(kind, _OPENED) or self._is_of_third_party(kind)
        return self._members(thing) if is_opened and self._may_open() else []

    def _may_open(self, weight: int = 1) -> bool:
        self._opened += weight
        return not self.has_given_up

    def _is_of_third_party(self, kind: type) -> bool:
        """Rust's and SWIG's classes often name no module."""
        if kind.__module__ == "builtins":
            return bool(kind.__flags__ & _HEAP_TYPE) or kind.__name__ == "SwigPyObject"
        return self._is_watched(kinds.module_of(kind)) and not issubclass(kind, io.IOBase | types.ModuleType)

    def _members(self, thing: Any) -> list[Any]:
        kind = type(thing)
        if kind.__dictoffset__:  # Python lists the attributes in another way once it has made this.
            with suppress(AttributeError):
                object.__getattribute__(thing, "__dict__")
        base = kinds.native_base(kind)
        if base is object or not self._is_of_third_party(base):
            return gc.get_referents(thing)
        if base is kind:
            return self._reduced(thing)
        self.has_met_native = True
        return gc.get_referents(thing)

    def _reduced(self, native: Any) -> list[Any]:
        """What pickle would save of it."""
        with suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python 3.12 warns that itertools will stop pickling.
            reduction = digest.reduce(native)
            return [] if isinstance(reduction, str) else list(reduction[1:3])
        self.has_met_native = True
        return []

    def _pixels(self, image: Any) -> list[Any]:
        """To read an image that is only opened would load it."""
        if not getattr(image, "tile", None):
            with suppress(ValueError):  # It is closed.
                if self._may_open(1 + image.width * image.height // _PIXELS_AS_AN_OBJECT):
                    return self._block(memoryview(image.tobytes()))
        return []

    def _arrays(self, table: Any) -> list[Any]:
        """The numbers in a data frame or the like. The rest has caches, which change as it is read."""

        def children(_: trees.Path, each: Any) -> trees.Children:
            is_open = type(each) in (dict, list, tuple) or _is_table(type(each))
            if is_open and self._may_open():
                return enumerate(each.blocks if hasattr(type(each), "blocks") else gc.get_referents(each))
            return () if kinds.is_numeric_array(each) else None

        found = trees.reachable([(None, table)], children)
        return [each for _, each in found if kinds.is_numeric_array(each)]

    @functools.cached_property
    def _carried(self) -> set[int]:
        return set(map(id, self._find_carried()))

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


def _is_table(kind: type) -> bool:
    """A frame's index cannot be changed, and builds tables as it is used."""
    module = kinds.module_of(kind)
    is_index = issubclass(kind, getattr(sys.modules.get("pandas"), "Index", ()))
    return f"{module}.".startswith(("pandas.", "scipy.sparse.")) and not is_index


class _Pickler(pickle.Pickler):
    """Writes any other object as a list of what is inside it."""

    def __init__(self, hasher: ContentHasher) -> None:
        super().__init__(hasher, protocol=4)
        self._hasher = hasher

    def reducer_override(self, thing: Any) -> Any:
        if thing is list or thing is bytearray:  # pickle itself names these.
            return NotImplemented
        return list, (), None, iter(self._hasher.inside(thing))
