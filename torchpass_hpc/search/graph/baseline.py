"""Finds which of many objects have changed, exactly, and much faster than a graph could.

A container or a Python object is unchanged while it holds the very objects that it held. The garbage
collector lists those at the speed of C. They are kept alive, so that an equal address means the same object.
Tensors, arrays and other native objects are hashed.
"""

import enum
import functools
import gc
import io
import queue
import sys
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
import xxhash

from torchpass_hpc.catalog import kinds
from torchpass_hpc.search.graph import addresses, hashing
from torchpass_hpc.search.graph.pages import WrittenPages
from torchpass_hpc.values import digest, rng, tensors

Key = Any
"""An item's index or key, `(ATTRIBUTE, name)`, or None where there is no way to name it."""

ATTRIBUTE = "attribute"
CODE = (types.ModuleType, type, types.FunctionType)

_GROUP = 256
_SMALL_BYTES = 1 << 16
_SEPARATOR = (object(),)
_SEQUENCES = (list, tuple, deque)
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    types.CellType: ("cell_contents",),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
}


class Sort(enum.Enum):
    """How objects of a type are watched."""

    IGNORED = enum.auto()
    CODE = enum.auto()
    HOLDER = enum.auto()
    NATIVE = enum.auto()


@kinds.per_type
def sort_of(kind: type) -> Sort:
    if issubclass(kind, CODE):
        return Sort.CODE
    if not isinstance(kind.__module__, str):  # One of Cython's own.
        return Sort.IGNORED
    if issubclass(kind, (torch.Tensor, threading.local, ContextVar, *rng.rng_types())):
        return Sort.NATIVE
    is_value = kind in kinds.ATOMS or kind is int or kinds.is_atom(kind) or issubclass(kind, enum.Enum)
    if is_value or kinds.is_process_local(kind) or issubclass(kind, (io.IOBase, weakref.ref)):
        return Sort.IGNORED
    base = kinds.native_base(kind)
    is_open = base in (object, types.SimpleNamespace, *_PARTS) or issubclass(
        base, (dict, set, frozenset, *_SEQUENCES)
    )
    return Sort.HOLDER if is_open and not kinds.is_pickled(kind) else Sort.NATIVE


class Baseline:
    """All that some objects led to when they were added."""

    def __init__(
        self,
        opens_code: Callable[[Any], bool] = lambda _: False,
        hashes: Callable[[Any], bool] = lambda _: True,
    ) -> None:
        """These choose the modules, classes and functions to look into, and the native objects to hash."""
        self.parents: dict[int, tuple[Any, Key]] = {}
        """By an object's id: the first that was found to hold it, and under which key."""
        self.ignored: set[int] = set()
        """The ids of the code and the resources that those hold, and that are not watched."""
        self._opens_code = opens_code
        self._hashes = hashes
        self._groups: list[_Group] = []
        self._natives: list[_Native] = []
        self._samples: list[_Samples] = []

    def add(self, roots: Iterable[Any]) -> list[Any]:
        """Returns the objects that are newly watched."""
        found = [each for each in roots if id(each) not in self.parents]
        self.parents.update((id(each), (None, None)) for each in found)
        holders = []
        small: dict[type, list[Any]] = {}
        for thing in found:
            if sort_of(type(thing)) is Sort.NATIVE:
                if _is_small_block(thing):
                    small.setdefault(type(thing), []).append(thing)
                else:
                    self._natives.append(_Native(thing))
                continue
            holders.append(thing)
            for key, child in children(thing):
                if kinds.is_scalar(child) or id(child) in self.parents or id(child) in self.ignored:
                    continue
                if self._is_watched(child):
                    self.parents[id(child)] = thing, key
                    found.append(child)
                elif type(child) is not tuple:
                    self.ignored.add(id(child))
        self._groups += (_Group(holders[start : start + _GROUP]) for start in range(0, len(holders), _GROUP))
        for alike in small.values():
            self._samples += (_Samples(alike[at : at + _GROUP]) for at in range(0, len(alike), _GROUP))
        return found

    def changed(self) -> Iterator[Any]:
        for group in self._groups:
            yield from group.changed()
        for samples in self._samples:
            yield from samples.changed()
        yield from [each.thing for each in self._natives if each.has_changed()]

    def _is_watched(self, thing: Any) -> bool:
        sort = sort_of(type(thing))
        if sort is Sort.HOLDER:
            return type(thing) is not tuple or not kinds.are_scalars(thing)
        return self._opens_code(thing) if sort is Sort.CODE else sort is Sort.NATIVE and self._hashes(thing)


def children(thing: Any) -> Iterator[tuple[Key, Any]]:
    """It may leave out plain values. None of the script's code is run."""
    kind = type(thing)
    if issubclass(kind, dict):
        if not (kinds.are_scalars(dict.values(thing)) and kinds.are_scalars(dict.keys(thing))):
            for key, each in list(dict.items(thing)):
                yield from [(key, each)] if type(key) in (int, str) else [(None, key), (None, each)]
    elif issubclass(kind, (set, frozenset, *_SEQUENCES)):
        items = list(kinds.native_base(kind).__iter__(thing))
        keys = range(len(items)) if issubclass(kind, _SEQUENCES) else [None] * len(items)
        yield from () if kinds.are_scalars(items) else zip(keys, items, strict=True)
    for name, each in attributes(thing).items():
        yield (ATTRIBUTE, name), each


def attributes(thing: Any) -> dict[str, Any]:
    kind = type(thing)
    found = dict(namespace_of(thing) or ())
    if kind is types.FunctionType:
        cells = zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True)
        found.update((f"cell {name}", cell) for name, cell in cells)
        found.update(__defaults__=thing.__defaults__, __kwdefaults__=thing.__kwdefaults__)
    for name, slot in _slots(kind).items():
        try:
            found[name] = slot.__get__(thing)
        except (AttributeError, ValueError):  # It is empty.
            continue
    return found


def child(thing: Any, key: Key) -> Any:
    """Raises LookupError if there is none."""
    if type(key) is tuple:
        return attributes(thing)[key[1]]
    if isinstance(thing, dict):
        if not dict.__contains__(thing, key):
            raise KeyError(key)
        return dict.__getitem__(thing, key)
    return (kinds.native_base(type(thing)) if isinstance(thing, _SEQUENCES) else type(thing)).__getitem__(
        thing, key
    )


@kinds.per_type
def _slots(kind: type) -> dict[str, Any]:
    base = kinds.native_base(kind)
    return kinds.slots_of(kind) | {name: vars(base)[name] for name in _PARTS.get(base, ())}


def namespace_of(thing: Any) -> dict[str, Any] | None:
    if issubclass(type(thing), type):
        namespace: dict[str, Any] = gc.get_referents(type.__dict__["__dict__"].__get__(thing))[0]
        return namespace
    try:
        return object.__getattribute__(thing, "__dict__") if type(thing).__dictoffset__ else None
    except AttributeError:
        return None


class _Group:
    """Some holders, which are compared in one go."""

    def __init__(self, holders: list[Any]) -> None:
        self._holders = holders
        self._parts = list(map(_parts_of, holders))
        self._all = [part for parts in self._parts for part in (*parts, _SEPARATOR)]
        self._dicts = [each for each in self._all if issubclass(type(each), dict)]
        self._kept = _contents(self._all, self._dicts)
        self._addresses = _addresses(self._kept)
        self._each = [addresses_in(parts) for parts in self._parts] if len(holders) > 1 else [-1]

    def changed(self) -> list[Any]:
        if _addresses(_contents(self._all, self._dicts)) == self._addresses:
            return []
        each = zip(self._holders, self._parts, self._each, strict=True)
        return [holder for holder, parts, before in each if addresses_in(parts) != before]


def _parts_of(holder: Any) -> list[Any]:
    """What to ask the garbage collector about. It would list much else for a module or a class."""
    namespace = namespace_of(holder)
    if issubclass(type(holder), (types.ModuleType, type)):
        return [namespace]
    return [holder] if namespace is None else [holder, namespace]


def _contents(parts: list[Any], dicts: list[Any]) -> list[Any]:
    """The garbage collector passes over keys that are strings."""
    contents = gc.get_referents(*parts)
    contents.extend(chain.from_iterable(map(dict.keys, dicts)))
    return contents


def addresses_in(parts: list[Any]) -> int:
    return _addresses(_contents(parts, [each for each in parts if issubclass(type(each), dict)]))


def _addresses(things: list[Any]) -> int:
    """A hash of the list's own array of pointers."""
    return xxhash.xxh3_128_intdigest(addresses.of(things))


def _is_small_block(thing: Any) -> bool:
    if type(thing) is torch.Tensor:
        is_block = tensors.is_plain(thing) and thing.is_cpu and thing.is_contiguous() and thing.data_ptr()
    else:
        is_block = kinds.is_numeric_array(thing) and thing.flags.c_contiguous and thing.dtype.kind in "biufc"
    return bool(is_block) and thing.nbytes <= _SMALL_BYTES


class _Samples:
    """Small tensors, or small arrays, of which a data set may have very many. No Python runs for each."""

    def __init__(self, things: list[Any]) -> None:
        self._things = things
        self._is_of_tensors = type(things[0]) is torch.Tensor
        self._memory = things
        if self._is_of_tensors:  # The storages keep the memory alive if a tensor is given another.
            self._storages = [each.untyped_storage() for each in things]
            self._memory = [tensors.memory_at(each.data_ptr(), each.nbytes) for each in things]
        self._layouts = self._read_layouts()
        self._digests = list(map(xxhash.xxh3_128_intdigest, self._memory))

    def changed(self) -> list[Any]:
        if self._read_layouts() != self._layouts:  # Their memory may be gone.
            return self._things
        digests = list(map(xxhash.xxh3_128_intdigest, self._memory))
        if digests == self._digests:
            return []
        each = zip(self._things, digests, self._digests, strict=True)
        return [thing for thing, now, before in each if now != before]

    def _read_layouts(self) -> list[list[Any]]:
        readers: list[Any] = [attrgetter("shape"), attrgetter("dtype")]
        if self._is_of_tensors:
            readers += (torch.Tensor.data_ptr, torch.Tensor.is_contiguous)
        else:
            readers.append(attrgetter("strides"))
        return [list(map(read, self._things)) for read in readers]


class _Native:
    def __init__(self, thing: Any) -> None:
        self.thing = thing
        self._has_changed = False
        self._pages = WrittenPages.of(thing)
        self._state = state_of(thing)

    def has_changed(self) -> bool:
        if not (self._has_changed or (self._pages and self._pages.are_untouched(self.thing))):
            self._has_changed = state_of(self.thing) != self._state
        return self._has_changed


def state_of(thing: Any) -> object:
    if isinstance(thing, torch.Tensor):
        is_plain = type(thing) in (torch.Tensor, torch.nn.Parameter) and tensors.is_strided(thing)
        if is_plain and not thing.untyped_storage().nbytes():
            return thing.shape
        return hashing.of_tensor(thing) if is_plain else digest.digest(thing)
    if isinstance(thing, threading.local | ContextVar):
        held = {"": thing.get(None)} if isinstance(thing, ContextVar) else vars(thing)
        return [(name, hashing.fingerprint(each) or id(each)) for name, each in held.items()]
    if isinstance(thing, queue.SimpleQueue):
        return [hashing.fingerprint(each) or id(each) for each in queued(thing)]
    if isinstance(thing, types.GeneratorType):
        frame = thing.gi_frame
        inside = (each for each in gc.get_referents(thing) if not isinstance(each, CODE))
        return frame and (frame.f_lasti, [hashing.fingerprint(each) for each in inside])
    if isinstance(thing, rng.rng_types()):
        return digest.digest(tuple(rng.freeze(thing)))
    return hashing.fingerprint(thing)


def queued(channel: Any) -> list[Any]:
    """What waits in a queue, apart from None. Before Python 3.13 a SimpleQueue keeps it in a list."""
    if isinstance(channel, queue.Queue):
        held = gc.get_referents(vars(channel).get("queue"))
    else:
        held = [each for each in gc.get_referents(channel) if each is not type(channel)]
        held = held if sys.version_info >= (3, 13) else gc.get_referents(*held)
    return [each for each in held if each is not None and not isinstance(each, type)]
