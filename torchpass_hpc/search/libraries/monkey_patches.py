"""Finds what the script, or another library, puts into the modules and classes of trusted packages.

What those packages assign there themselves is caches and flags of the process, and stays with it.
"""

import functools
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchpass_hpc.catalog import kinds, trust
from torchpass_hpc.search.graph import addresses, baseline, process_local
from torchpass_hpc.search.graph.baseline import ATTRIBUTE
from torchpass_hpc.search.graph.nodes import MISSING, is_special
from torchpass_hpc.search.libraries import bytecode
from torchpass_hpc.source import user_code
from torchpass_hpc.values import rng

Path = tuple[Any, ...]
"""A module's name, and the key of a class in it."""

_GROUP, _GROUP_WITH_VERSIONS = 128, 1 << 14
_OURS = ("torchpass_hpc", "torchpass_launcher")
_STREAMS = ("stdin", "stdout", "stderr")
_DATA = (list, dict, set, tuple, deque, types.SimpleNamespace, torch.Tensor, torch.nn.Module)
_HEAP_TYPE = 1 << 9


class Namespace:
    """A module or a class."""

    __slots__ = ("first", "latest", "owner", "path", "variables")

    def __init__(self, path: Path, owner: Any) -> None:
        self.path, self.owner = path, owner
        self.variables: dict[str, Any] = baseline.namespace_of(owner) or {}
        self.first = self.latest = dict(self.variables)


class MonkeyPatches:
    """There are tens of thousands of namespaces, so only those whose dicts have been written to are read."""

    def __init__(self) -> None:
        self._namespaces: dict[int, Namespace] = {}
        self._groups: list[_Group] = []
        self._rebound: dict[tuple[Namespace, str], bool] = {}
        self._is_foreign = functools.cache(_is_assigned_by_others)

    def watch(self, modules: dict[str, Any]) -> None:
        found = []
        for name, module in modules.items():
            if trust.package(name) not in _OURS and id(module) not in self._namespaces:
                found.append(whole := Namespace((name,), module))
                found += (
                    Namespace((name, (ATTRIBUTE, variable)), each)
                    for variable, each in whole.first.items()
                    if issubclass(type(each), type) and _is_defined_in(each, name)
                )
        new = [each for each in found if self._namespaces.setdefault(id(each.owner), each) is each]
        size = _GROUP_WITH_VERSIONS if addresses.has_dict_versions() else _GROUP
        self._groups += (_Group(new[at : at + size]) for at in range(0, len(new), size))

    def note_changes(self, is_by_import: bool = False) -> None:
        for space in (space for group in self._groups for space in group.written()):
            before, now = space.latest, dict(space.variables)
            space.latest = now
            for name in before | now:
                if before.get(name, MISSING) is not now.get(name, MISSING) and _may_be_set(space, name):
                    self._rebound[space, name] = is_by_import

    def take_changes(self) -> Iterator[tuple[Namespace, str, bool]]:
        """The variables that others have set since the last call, and whether an import did."""
        self.note_changes()
        rebound, self._rebound = self._rebound, {}
        for (space, name), is_by_import in rebound.items():
            first, value = space.first.get(name, MISSING), space.latest.get(name, MISSING)
            if _is_made_by(_inner(first, value), user_code.is_own_module):
                is_foreign = True
            elif any(_is_made_by(each, _is_foreign_module) for each in (first, _inner(first, value))):
                is_foreign = len(space.path) > 1 or not bytecode.assigns_global(space.path[0], name)
            else:
                is_candidate = (is_data(value) or _is_moved(value, name)) and not _is_lazy_import(space, name)
                is_foreign = is_candidate and self._is_foreign(space, name)
            if is_foreign:
                yield space, name, is_by_import

    def with_memory(self) -> Iterator[tuple[Path, Any]]:
        """The closures and objects that others have put there already."""
        is_foreign = functools.cache(_is_foreign_module)
        is_foreign_class = kinds.per_type(lambda kind: is_foreign(kinds.module_of(kind)))
        for space in self._namespaces.values():
            for name, each in space.first.items():
                if type(each) is types.FunctionType:
                    is_found = is_foreign(each.__globals__.get("__name__"))
                else:
                    is_found = bool(type(each).__flags__ & _HEAP_TYPE) and is_foreign_class(type(each))
                if is_found and not issubclass(type(each), baseline.CODE[:2]) and _may_be_set(space, name):
                    yield (*space.path, (ATTRIBUTE, name)), each


def is_patch_or_its_end(first: Any, value: Any, name: str) -> bool:
    """The code of the script or of another library, or a function from elsewhere in torch."""
    if _is_wrapper(value) and value.__wrapped__ is first and not _is_made_by(value, _is_foreign_module):
        return False
    is_foreign = any(_is_made_by(each, _is_foreign_module) for each in (first, _inner(first, value)))
    return is_foreign or _is_moved(value, name)


def _is_made_by(code: Any, is_maker: Callable[[object], bool]) -> bool:
    kind = type(code)
    if issubclass(kind, functools.partial):
        return _is_made_by(code.func, is_maker)
    if kind in (types.MethodType, staticmethod, classmethod):
        return _is_made_by(code.__func__, is_maker)
    if kind is types.FunctionType:
        return is_maker(code.__globals__.get("__name__"))
    return callable(code) and is_maker((code if issubclass(kind, type) else kind).__module__)


def _is_wrapper(value: Any) -> bool:
    return type(value) is types.FunctionType and "__wrapped__" in vars(value)


def _inner(first: Any, value: Any) -> Any:
    """The new function under a trusted decorator, such as `torch.no_grad()`."""
    is_decorated = _is_wrapper(value) and not _is_made_by(value, _is_foreign_module)
    return value.__wrapped__ if is_decorated and value.__wrapped__ is not first else value


def _is_moved(value: Any, name: str) -> bool:
    """As in `F.relu = F.gelu`."""
    if issubclass(type(value), functools.partial):
        return _is_moved(value.func, "")
    if not issubclass(type(value), types.FunctionType | types.BuiltinFunctionType | type):
        return False
    is_elsewhere = value.__name__ != name and trust.package(kinds.module_of(value)) == "torch"
    return is_elsewhere and process_local.look_up(kinds.module_of(value), value.__name__) is value


def is_data(value: Any) -> bool:
    kind = type(value)
    is_plain = kinds.is_scalar(value) or kinds.is_numeric_array(value) or kinds.is_atom(kind)
    return (
        is_plain or issubclass(kind, (*_DATA, *rng.rng_types())) or _is_foreign_module(kinds.module_of(kind))
    )


def _is_foreign_module(name: object) -> bool:
    """Cython's own modules have no file."""
    has_file = type(name) is str and "__file__" in (baseline.namespace_of(sys.modules.get(name)) or ())
    return user_code.is_own_module(name) or (has_file and trust.is_watched(name))


def _is_defined_in(kind: type, module: str) -> bool:
    return (
        bool(kind.__flags__ & _HEAP_TYPE) and (baseline.namespace_of(kind) or {}).get("__module__") == module
    )


def _may_be_set(space: Namespace, name: object) -> bool:
    """Each process has its own output, and Python and torch.compile keep theirs under names like `__x`."""
    if type(name) is not str or is_special(name) or (space.owner is sys and name in _STREAMS):
        return False
    is_method = len(space.path) > 1 and name.endswith("__") and callable(space.latest.get(name))
    return is_method or not name.startswith("__")


def _is_lazy_import(space: Namespace, name: str) -> bool:
    is_lazy = "__getattr__" in space.latest or hasattr(type(space.owner), "__getattr__")
    if name in space.first or len(space.path) > 1 or not is_lazy:
        return False
    others = (
        baseline.namespace_of(each) or {} for each in list(sys.modules.values()) if each is not space.owner
    )
    return any(each.get(name, MISSING) is space.latest[name] for each in others)


def _is_assigned_by_others(space: Namespace, name: str) -> bool:
    """Nothing tells who has assigned a value. It is the package's own only if trusted code can have."""
    modules, home = list(sys.modules), space.path[0]
    own_name = space.path[1][1] if len(space.path) > 1 else home.rpartition(".")[2]
    for module in filter(trust.is_watched, modules):
        for owner in bytecode.owners_assigned(module, name):
            if owner == own_name or baseline.attributes(sys.modules[module]).get(owner) is space.owner:
                return True
    if len(space.path) == 1 and bytecode.assigns_global(home, name):
        return False
    bases = [kinds.module_of(base) for base in space.owner.__mro__] if len(space.path) > 1 else [home]
    trusted = [*bases, *filter(trust.is_trusted_module, modules)]
    return not any(True for module in trusted for _ in bytecode.owners_assigned(module, name))


class _Group:
    def __init__(self, spaces: list[Namespace]) -> None:
        self._spaces = spaces
        self._dicts = [each.variables for each in spaces]
        self._versions = addresses.DictVersions(self._dicts) if addresses.has_dict_versions() else None
        self._stamp = 0 if self._versions else baseline.addresses_in(self._dicts)

    def written(self) -> list[Namespace]:
        if self._versions:
            return [self._spaces[each] for each in self._versions.written()]
        before, self._stamp = self._stamp, baseline.addresses_in(self._dicts)
        return [] if before == self._stamp else self._spaces
