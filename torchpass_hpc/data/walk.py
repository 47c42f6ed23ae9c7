"""Finds the objects that a source is made of, under paths that are the same in every process."""

import functools
import random
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from operator import is_
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from torchpass_hpc.catalog import kinds, trust
from torchpass_hpc.source.user_code import is_own_module
from torchpass_hpc.values import trees
from torchpass_hpc.values.rng import rng_types

Path = tuple[str | int, ...]

LRU_CACHE: Any = type(functools.cache(len))

_DEEPEST = 12
_WIDEST = 64  # a longer container holds samples, unless it starts with a dataset, a sampler or a generator
_LEAVES = frozenset({type(None), bool, int, float, str, bytes, torch.Tensor})
_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, LRU_CACHE)
_FOREIGN = (type, types.ModuleType, torch.Tensor, torch.optim.Optimizer)


def walk(roots: Mapping[str, object], skip: Iterable[object] = ()) -> Iterator[tuple[Path, Any]]:
    """Each object once, nearest first. The global generators are left out."""
    generators = rng_types()

    def children(path: Path, thing: Any) -> trees.Children:
        if isinstance(thing, generators):
            return None if isinstance(thing, random.SystemRandom) else ()
        is_followed_itself = isinstance(thing, DataLoader) and len(path) > 1
        if is_followed_itself or len(path) >= _DEEPEST or (members := _members(thing, generators)) is None:
            return None
        return [(name, part) for name, part in members if type(part) not in _LEAVES]

    return trees.reachable(roots.items(), children, (*skip, *global_generators()))


class MemberWatch:
    """Tells quickly that a walk would find the same objects with the same members as it has just found."""

    def __init__(self, things: Iterable[Any]) -> None:
        self._containers: list[Any] = []
        self._names: list[tuple[Mapping[str, Any], str]] = []
        self._slow: list[Any] = []
        self._kinds = rng_types()
        for thing in things:
            if not isinstance(thing, self._kinds):
                self._watch(thing)
        self._seen = self._read()

    def holds(self) -> bool:
        now = self._read()
        return len(now) == len(self._seen) and all(map(is_, now, self._seen))

    def _watch(self, thing: Any) -> None:
        kind: Any = type(thing)
        if kind is types.FunctionType and not thing.__closure__:
            self._names += [(thing.__globals__, name) for name in global_names(thing.__code__)]
            self._names += globals_reached(thing)
        elif (members := attributes_of(thing)) and not _class_members(kind)[0]:
            self._containers += [members, members.values()]
            self._names += [*_class_members(kind)[1], *globals_reached(kind)]
        else:
            self._containers += [members, members.values()] if members else []
            self._slow.append(thing)

    def _read(self) -> list[Any]:
        values = [space.get(name) for space, name in self._names]
        for each in self._containers:
            values += each
            values.append(MemberWatch)
        for thing in self._slow:
            values += [part for _, part in _members(thing, self._kinds) or ()]
            values.append(MemberWatch)
        return values


def attributes_of(thing: object) -> dict[str, Any]:
    """The instance's own dictionary if the script or a library defined its class, else an empty one."""
    return vars(thing) if type(thing).__dictoffset__ and is_custom(thing) else {}


def is_custom(thing: object) -> bool:
    return _is_custom_module(kinds.module_of(type(thing)))


def is_followed(module: object) -> bool:
    """The script's own code, and any library's that may keep state in its globals."""
    return is_own_module(module) or trust.is_watched(module)


def _members(thing: Any, generators: tuple[type, ...]) -> Iterable[tuple[str | int, Any]] | None:
    kind: Any = type(thing)
    if kind in (list, tuple) or (isinstance(thing, dict) and not attributes_of(thing)):
        first = next(iter(thing.values() if isinstance(thing, dict) else thing), None)
        if len(thing) > _WIDEST and not isinstance(first, (Dataset, Sampler, *generators)):
            return None
        if isinstance(thing, dict):
            return [(key, part) for key, part in thing.items() if type(key) in (str, int)]
        return enumerate(thing)
    if kind is types.MethodType:
        return [("__self__", thing.__self__)]
    if kind is functools.partial:
        return [("func", thing.func), ("args", thing.args), ("keywords", thing.keywords)]
    if kind is types.FunctionType:
        named = _named_generators(thing.__code__, thing.__globals__)
        return [*_closure(thing), *named, *_distant_generators(thing, generators)]
    if kind is types.GeneratorType:
        frame = thing.gi_frame
        return [*frame.f_locals.items(), *_named_generators(frame.f_code, frame.f_globals)] if frame else None
    if kind is types.SimpleNamespace:
        return list(vars(thing).items())
    if not is_custom(thing) or isinstance(thing, _FOREIGN) or _is_model(thing):
        return None
    if isinstance(thing, DataLoader):  # a subclass that iterates in its own way: only its own counters
        return []
    slots, shared = _class_members(kind)
    return [
        *attributes_of(thing).items(),
        *((name, getattr(thing, name, None)) for name in slots),
        *(
            (f"shared {name}", space[name])
            for space, name in shared
            if isinstance(space.get(name), generators)
        ),
        *_distant_generators(kind, generators),
    ]


def _distant_generators(code: Any, generators: tuple[type, ...]) -> list[tuple[str, Any]]:
    """Those that it gets at through a helper, a global transform, or another module."""
    found = ((f"shared {space['__name__']}.{name}", space.get(name)) for space, name in globals_reached(code))
    return [
        (name, each)
        for name, each in found
        if isinstance(each, generators)
        or (callable(each) and is_own_module(type(each).__module__))
        or (trust.is_watched(type(each).__module__) and not isinstance(each, _CODE))
    ]


def globals_named(roots: Mapping[str, object]) -> Iterator[tuple[dict[str, Any], str]]:
    """The globals that the code of anything under `roots` may get at, each with its namespace."""
    for _, thing in walk(roots):
        code: Any = thing if type(thing) is types.FunctionType else type(thing)
        yield from globals_reached(code)


@functools.lru_cache(256)
def globals_reached(code: Any) -> list[tuple[dict[str, Any], str]]:
    """The globals that a function or a class's methods name, and so on for the code among those.

    Of a library's, only the values are listed.
    """
    found: dict[tuple[int, str], tuple[dict[str, Any], str]] = {}

    def code_behind(each: Any) -> Iterator[Any]:
        if isinstance(each, type):
            own = (base for base in each.__mro__ if is_followed(base.__module__))
            yield from (member for base in own for member in vars(base).values())
        elif type(each) in (staticmethod, classmethod, LRU_CACHE):
            yield each.__wrapped__
        elif type(each) is types.FunctionType and is_followed(each.__globals__.get("__name__")):
            names, spaces = global_names(each.__code__), [each.__globals__]
            for space in spaces:
                for name in names:
                    if name in space and not name.startswith("__"):
                        yield (value := space[name])
                        if not issubclass(type(value), _CODE) or is_own_module(space.get("__name__")):
                            found[id(space), name] = space, name
                        is_open = type(value) is types.ModuleType and is_followed(value.__name__)
                        if is_open and not any(vars(value) is other for other in spaces):
                            spaces.append(vars(value))

    list(trees.reachable([(None, code)], lambda _, each: enumerate(code_behind(each))))
    return list(found.values())


def _is_model(thing: object) -> bool:
    """Transforms are modules too, but have nothing to train."""
    return isinstance(thing, torch.nn.Module) and next(thing.parameters(), None) is not None


@functools.cache
def _is_custom_module(module: str) -> bool:
    package = module.partition(".")[0]
    return package == "__main__" or package not in (
        *sys.stdlib_module_names,
        "numpy",
        "torchpass_hpc",
        "tqdm",
    )


@functools.cache
def _class_members(kind: type) -> tuple[list[str], list[tuple[Mapping[str, Any], str]]]:
    """Slot names, and the class attributes and methods' globals that are generators or may become one."""
    slots = []
    shared: list[tuple[Mapping[str, Any], str]] = []
    for base in kind.__mro__:
        for name, member in vars(base).items():
            if isinstance(member, types.MemberDescriptorType) and "__slots__" in vars(base):
                slots.append(name)
            elif isinstance(member, types.FunctionType):
                shared += [(member.__globals__, each) for each in global_names(member.__code__)]
            else:
                shared.append((vars(base), name))
    possible = (type(None), *rng_types())
    return slots, [(space, name) for space, name in shared if isinstance(space.get(name, kind), possible)]


def forget_classes() -> None:
    _class_members.cache_clear()
    globals_reached.cache_clear()


def _named_generators(code: types.CodeType, namespace: dict[str, Any]) -> list[tuple[str, Any]]:
    generators = rng_types()
    names = [name for name in global_names(code) if isinstance(namespace.get(name), generators)]
    return [(f"shared {name}", namespace[name]) for name in names]


@functools.cache
def global_names(code: types.CodeType) -> tuple[str, ...]:
    inner = [global_names(const) for const in code.co_consts if isinstance(const, types.CodeType)]
    return tuple(dict.fromkeys(name for names in (code.co_names, *inner) for name in names))


def _closure(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # not assigned yet
            continue


def global_generators() -> list[object]:
    numpy = sys.modules.get("numpy.random")
    draws = [random.getstate, *([numpy.get_state] if numpy else [])]
    return [torch.default_generator, *(getattr(draw, "__self__", None) for draw in draws)]
