"""What a data source remembers in its attributes: RNGs, counters, lists that it shuffles in place.

RNGs are always saved. Any other attribute is saved only once it has changed, because the rest comes from the
script's set-up and may be particular to the process (a descriptor, a device). Values are kept as bytes, which
compare, stay unchanged and cross processes cheaply.
"""

import io
import pickle
import random
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Any, NamedTuple, cast

import torch

from torchpass_hpc import stored
from torchpass_hpc.data.cursor import PositionError
from torchpass_hpc.data.walk import MemberWatch, Path, attributes_of, forget_classes, is_custom, walk
from torchpass_hpc.setup import process
from torchpass_hpc.stored import stored_as
from torchpass_hpc.values import native_rng, rng, rng_imports, samples, trees
from torchpass_hpc.values.rng import FrozenRng
from torchpass_hpc.values.tensors import memory_at, to_bytes

# A generator, a scalar in a tuple, a frozen container, or None for a change that is not carried.
Value = FrozenRng | tuple[object] | bytes | None
State = dict[Path, Value]

_GLOBAL = "global"
_IMPORTS = (_GLOBAL, "imports")
"""Where the modules that have drawn so far are. A replay imports only those beforehand."""
_SCALARS = frozenset({type(None), bool, int, float})

PLAIN_LIMIT = 32 << 20
_ALWAYS_KEPT = 16


@dataclass
class _Baseline:
    scalars: dict[str, object]
    identities: dict[str, int]
    containers: dict[str, bytes | None] = field(default_factory=dict)
    changed: set[str] = field(default_factory=set)


Baselines = dict[Path, tuple[_Baseline, frozenset[str]]]
"""Each with the attributes that still held the object that they held at first."""

_baselines: dict[int, _Baseline] = {}
_revision = 0
"""Grows with each change to a baseline."""
_frozen: dict[str, tuple[object, FrozenRng]] = {}
"""The latest state of each global generator, with what shows whether it has moved on."""


class _Capture(NamedTuple):
    """Holds until something is given another value. Only the generators have to be read again."""

    watch: MemberWatch
    revision: int
    state: State
    generators: list[tuple[Path, Any]]


class AttributeState:
    """The state of everything under `roots`.

    Roots named in `lookups` (a map-style dataset, a collate function) hold data rather than a position.
    Their containers are never read, and an object among them that rebinds anything but a scalar is taken for
    a cache, whose counters would be wrong without the rest. Other containers are read only when `deep`.
    """

    def __init__(
        self, roots: Mapping[str, object], lookups: Iterable[str] = (), skip: Iterable[object] = ()
    ) -> None:
        self._roots, self._lookups, self._skip = roots, frozenset(lookups), tuple(skip)
        self._captures = 0
        self._latest: _Capture | None = None

    def objects(self) -> dict[Path, Any]:
        return dict(walk(self._roots, self._skip))

    def capture(self, deep: bool = False) -> State:
        """A cursor calls it several times for each batch, so it walks the objects only if it has to."""
        latest = None if deep else self._latest
        if latest and latest.revision == _revision and latest.watch.holds():
            return latest.state | {path: rng.freeze(each) for path, each in latest.generators}
        state: State = {}
        kinds, found = rng.rng_types(), list(walk(self._roots, self._skip))
        for path, thing in found:
            if isinstance(thing, kinds):
                state[path] = rng.freeze(thing)
            elif attributes_of(thing):
                for name, value in self._changes(path, thing, deep).items():
                    state[(*path, name)] = value
        self._captures += 1
        # Most are made for one use. Others count their batches, and are never the same for long.
        self._latest = None
        if (
            not deep
            and self._captures > 1
            and (self._captures < _ALWAYS_KEPT or not self._captures % _ALWAYS_KEPT)
        ):
            generators = [(path, thing) for path, thing in found if isinstance(thing, kinds)]
            self._latest = _Capture(
                MemberWatch(thing for _, thing in found), _revision, dict(state), generators
            )
        return state

    def capture_with_globals(self, deep: bool = False) -> State:
        return capture_globals() | self.capture(deep)

    def restore(self, state: State, deep: bool = False) -> None:
        """Also takes back the changes that this process has made and the captured one had not."""
        undo: State = {}
        for path, thing in self.objects().items():
            if not attributes_of(thing) or (first := _baseline(thing)) is None:
                continue
            for name in self._changes(path, thing, deep):
                if name in first.scalars:
                    undo[(*path, name)] = (first.scalars[name],)
                elif deep:
                    undo[(*path, name)] = first.containers.get(name)
        self.apply(undo | state)

    def apply(self, state: State) -> None:
        """Sets what `state` names, global generators included, and nothing else."""
        restore_globals(state)
        objects = self.objects()
        for path, value in state.items():
            if path[0] == _GLOBAL or value is None:
                continue
            owner, name = objects.get(path[:-1]), path[-1]
            if isinstance(value, FrozenRng):
                _set_generator(path, objects.get(path), owner, value)
            elif attributes_of(owner) and not self._is_cache(path, owner):
                _set_attribute(owner, str(name), value)

    def baselines(self) -> Baselines:
        found: Baselines = {}
        for path, thing in walk(self._roots, self._skip):
            if (members := attributes_of(thing)) and (first := _baseline(thing)):
                same = (name for name, each in members.items() if first.identities.get(name) == id(each))
                found[path] = first, frozenset(same)
        return found

    def rebase(self, earlier: Baselines) -> None:
        """These objects have been made copies of others, and now count as having begun as those did."""
        for path, thing in self.objects().items():
            if path in earlier and (members := attributes_of(thing)):
                first, same = earlier[path]
                if (own := _baseline(thing)) and own is not first:
                    identities = {name: id(members.get(name)) * (name in same) for name in first.identities}
                    _baselines[id(thing)] = replace(first, identities=identities)
                    _revise()

    def _changes(self, path: Path, thing: object, deep: bool) -> dict[str, Value]:
        if (first := _baseline(thing)) is None:
            return {}
        deep = deep and path[0] not in self._lookups
        # The script may have loaded such an object before it was first seen, so no scalar counts as set-up.
        loadable = path[0] not in self._lookups and hasattr(type(thing), "load_state_dict")
        changes: dict[str, Value] = {}
        for name, value in list(attributes_of(thing).items()):
            if type(value) in _SCALARS:
                if loadable or name in first.changed or first.scalars.get(name, first) != value:
                    changes[name] = (value,)
            elif deep and not isinstance(value, str) and (data := self._freeze(value)) is not None:
                reference = first.containers.setdefault(name, data if name in first.identities else None)
                if name in first.changed or data != reference:
                    changes[name] = data
            elif name in first.changed or first.identities.get(name) != id(value):
                changes[name] = None
        if new := {name for name, value in changes.items() if value is not None} - first.changed:
            first.changed.update(new)
            _revise()
        return dict.fromkeys(changes) if changes and self._is_cache(path, thing) else changes

    def _freeze(self, value: object) -> bytes | None:
        is_root = any(value is root for root in (*self._roots.values(), *self._skip))
        return None if is_root else freeze_plain(value)

    def _is_cache(self, path: Path, thing: object) -> bool:
        if path[0] not in self._lookups or (first := _baseline(thing)) is None:
            return False
        carried = (*_SCALARS, *rng.rng_types())
        return any(
            first.identities.get(name) != id(value) and not isinstance(value, carried)
            for name, value in attributes_of(thing).items()
        )


def capture_globals() -> State:
    """What `rng.capture` gives. A state that has not moved since the last call is not pickled again."""
    python = bytes(samples.python_generator()), random._inst.gauss_next  # type: ignore[attr-defined]
    state: State = {
        (_GLOBAL, "random"): _freeze_global("random", python, random.getstate),
        (_GLOBAL, "torch"): rng.freeze_state("torch", torch.get_rng_state()),
    }
    for name, each in (*native_rng.capture().items(), (rng.UNSEEDED, process.unseeded_draws())):
        state[_GLOBAL, name] = _freeze_global(name, each, lambda: each)  # noqa: B023
    if get_state := getattr(sys.modules.get("numpy.random"), "get_state", None):
        state[_GLOBAL, "numpy"] = _freeze_global(
            "numpy", _numpy_memory(get_state), lambda: get_state(legacy=False)
        )
    if torch.cuda.is_initialized():
        state[_GLOBAL, "cuda"] = rng.freeze_state("cuda", torch.cuda.get_rng_state_all())
    return state | {_IMPORTS: (imports,)} if (imports := rng_imports.so_far()) else state


def capture_unseeded() -> State:
    """Where the seeds of a loader's new workers come from."""
    return {(_GLOBAL, rng.UNSEEDED): rng.freeze_state(rng.UNSEEDED, process.unseeded_draws())}


def _freeze_global(name: str, sign: object, read: Callable[[], Any]) -> FrozenRng:
    if (known := _frozen.get(name)) is None or known[0] != sign:
        known = _frozen[name] = sign, rng.freeze_state(name, read())
    return known[1]


def _numpy_memory(get_state: Any) -> object:
    """The spare number of a normal pair lies in the `RandomState` itself."""
    bits, owner, head = samples.numpy_generator(), getattr(get_state, "__self__", None), object.__basicsize__
    if not (bits and type(owner).__name__ == "RandomState"):
        return object()
    return bytes(bits), bytes(memory_at(id(owner) + head, type(owner).__basicsize__ - head))


def _revise() -> None:
    global _revision
    _revision += 1


def restore_globals(state: State) -> None:
    if isinstance(imports := state.get(_IMPORTS), tuple):
        rng_imports.repeat(cast(tuple[str, ...], imports[0]))
    states = {
        str(path[1]): rng.thaw_state(value)
        for path, value in state.items()
        if path[0] == _GLOBAL and isinstance(value, FrozenRng)
    }
    if states:
        rng.restore(rng.capture() | states)


def only_rngs(state: State) -> State:
    return {path: value for path, value in state.items() if isinstance(value, FrozenRng) or path == _IMPORTS}


def take_all_as_set_up() -> None:
    _baselines.clear()
    _revise()
    forget_classes()


def _baseline(thing: object) -> _Baseline | None:
    if id(thing) not in _baselines:
        if not type(thing).__weakrefoffset__:
            return None
        weakref.finalize(thing, _baselines.pop, id(thing), None)
        members = attributes_of(thing).items()
        _baselines[id(thing)] = _Baseline(
            {name: value for name, value in members if type(value) in _SCALARS},
            {name: id(value) for name, value in members if type(value) not in _SCALARS},
        )
    return _baselines[id(thing)]


def _set_generator(path: Path, generator: object, owner: Any, draws: FrozenRng) -> None:
    if isinstance(generator, rng.rng_types()):
        rng.set_frozen(generator, draws)
    elif isinstance(owner, dict | list):
        members: Any = owner
        members[path[-1]] = rng.from_frozen(draws)
    elif is_custom(owner) and str(path[-1]).isidentifier():
        object.__setattr__(owner, str(path[-1]), rng.from_frozen(draws))
    else:
        raise PositionError(
            f"the generator at {'.'.join(map(str, path))} was made on first use, where the new process "
            "cannot put it back. Make it in __init__ or in worker_init_fn."
        )


def _set_attribute(owner: object, name: str, carried: tuple[object] | bytes) -> None:
    members = attributes_of(owner)
    if (first := _baseline(owner)) is not None:
        first.changed.add(name)
        _revise()
    if isinstance(carried, tuple):
        members[name] = carried[0]
        return
    old: Any = members.get(name)
    new: Any = stored.loads(carried)
    if type(old) is type(new) and isinstance(old, dict | set | list):
        trees.refill(old, new)
    elif freeze_plain(old) != carried:
        members[name] = new


def freeze_plain(value: object, limit: int = PLAIN_LIMIT) -> bytes | None:
    """None unless the value is made only of numbers, text, containers and arrays, and fits the limit."""
    sink = _LimitedSink()
    pickler = _PlainPickler(sink, protocol=4)
    sink.limit = pickler.limit = limit
    pickler.fast = True  # without the memo, equal values give equal bytes
    try:
        pickler.dump(value)
    except (pickle.PicklingError, AttributeError, RuntimeError, ValueError):
        return None
    return sink.getvalue()


class _LimitedSink(io.BytesIO):
    limit: int

    def write(self, data: Any) -> int:
        if self.tell() + len(data) > self.limit:
            raise pickle.PicklingError("too large")
        return super().write(data)


class _PlainPickler(pickle.Pickler):
    limit: int

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is torch.Tensor and value.is_cpu and not value.requires_grad and value.nbytes <= self.limit:
            return _tensor, (to_bytes(value), value.dtype, tuple(value.shape))
        if isinstance(value, type | torch.dtype | range | deque | dict | PurePath) or value is _tensor:
            return NotImplemented
        numpy = sys.modules.get("numpy")
        if numpy and (kind is numpy.ndarray or isinstance(value, numpy.generic | numpy.dtype)):
            if getattr(value, "nbytes", 0) <= self.limit:
                return NotImplemented
        elif callable(value) and getattr(value, "__name__", "") in ("_reconstruct", "scalar"):
            return NotImplemented  # how NumPy rebuilds the above
        raise pickle.PicklingError("not plain")


@stored_as("plain_tensor")
def _tensor(data: bytes, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    if not data:
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(bytearray(data), dtype=dtype).reshape(shape).clone()
