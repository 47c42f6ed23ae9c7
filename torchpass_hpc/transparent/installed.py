"""The globals, class attributes and closures of installed libraries, which are carried once they change.

There are too many to put into every picture, so they are compared with a baseline from the end of the set-up.
"""

import functools
import importlib
import importlib.metadata
import io
import logging
import re
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from importlib.machinery import SourceFileLoader
from typing import Any

import torch

from torchpass_hpc.loop.data import frozen
from torchpass_hpc.refusal import Refusal
from torchpass_hpc.state import digest
from torchpass_hpc.transparent.cached_generators import CachedGenerators
from torchpass_hpc.transparent.graph import baseline, forms, kinds, naming, own_values, undo
from torchpass_hpc.transparent.graph.anchors import Anchors
from torchpass_hpc.transparent.graph.baseline import ATTRIBUTE, CODE, Baseline, Sort
from torchpass_hpc.transparent.graph.forms.base import MISSING
from torchpass_hpc.transparent.graph.forms.code import global_generator_name
from torchpass_hpc.transparent.graph.forms.frames import Roots
from torchpass_hpc.transparent.graph.nodes import is_special
from torchpass_hpc.transparent.source import mentions, ownership

Address = tuple[Any, ...]
"""Of a variable: a module's name, the keys that lead to its namespace, and its own name."""

_NOW, _AT_FIRST, _CACHED = "libraries", "libraries at first", "cached generators"
_NAMESPACES = (*CODE, types.CellType)
_REMADE = (logging.Logger, type(threading.Lock()), type(threading.RLock()), threading.Event)
"""A picture can make these anew, so they are no reason to leave out what lies beside them."""
_DEFAULTS = ("__defaults__", "__kwdefaults__")
# Beside the frameworks, the standard library and what `kinds` leaves to each process.
_TOOLS = """
    datasets pandas polars scipy PIL omegaconf hydra google numba setuptools pkg_resources _distutils_hack
    pytest _pytest xdist coverage debugpy IPython
""".split()  # noqa: SIM905

_watchers: "weakref.WeakSet[Libraries]" = weakref.WeakSet()
_thread = threading.local()


class Libraries:
    """What has changed in them since the set-up, or since they were imported."""

    def __init__(self, anchors: Anchors) -> None:
        self._anchors = anchors
        self._baseline = Baseline(_is_watched_code, _may_advance)
        self._modules: dict[int, str] = {}
        self._first: dict[int, dict[str, Any]] = {}
        """By a namespace's id: what was in it."""
        self._reversals: dict[int, list[undo.Reversal]] = {}
        self._assigned: dict[Address, Any] = {}
        """The variables that the script assigns in namespaces that are not watched as a whole."""
        self._carried: dict[Address, Any] = {}
        """The namespace of each variable."""
        self._left: set[Address] = set()
        self._cached = CachedGenerators()
        self._lock = threading.RLock()

    def end_setup(self) -> None:
        _follow_imports()
        _watchers.add(self)
        self.watch(list(sys.modules))
        self._watch_assigned()

    def watch(self, names: Iterable[str]) -> None:
        found = {name: sys.modules.get(name) for name in sorted(names) if _is_watched(name)}
        modules = {name: each for name, each in found.items() if issubclass(type(each), types.ModuleType)}
        with self._lock:
            for name, module in modules.items():
                self._modules.setdefault(id(module), name)
                self._cached.watch(name, module)
            self._baseline.ignored.update(map(id, vars(sys).values()))  # A library may hold `sys.modules`.
            for thing in self._baseline.add(modules.values()):
                if issubclass(type(thing), _NAMESPACES):
                    self._first[id(thing)] = baseline.attributes(thing)
                else:
                    self._reversals[id(thing)] = undo.of_object(thing)

    def review(self) -> bool:
        """Says whether other variables are carried than before."""
        before = self._carried
        changed = {address: namespace for address, namespace, _ in self._changes()}
        self._carried = self._portable(before | changed)
        return self._carried.keys() != before.keys()

    def addresses(self) -> list[Address]:
        return list(self._carried)

    def follow(self, addresses: Iterable[Address], takes_back_others: bool) -> None:
        """Before a restore. What the picture lacks was then as the set-up had left it."""
        wanted = {address: self._namespace_at(address) for address in addresses}
        if takes_back_others:
            changes = [each for each in self._changes() if each[0] not in wanted]
            portable = self._portable({address: namespace for address, namespace, _ in changes})
            for address, namespace, thing in changes:
                if address in portable:
                    self._take_back(address, namespace, thing)
        self._carried = wanted
        for address, namespace in wanted.items():
            self._holds_resource(self._first[id(namespace)].get(address[-1]))

    def add_to(self, roots: Roots) -> None:
        """The first values come first, so that each is restored in place whoever holds it now."""
        with self._lock:
            roots[_CACHED] = self._cached.read()
        if not self._carried:
            return
        first, now = {}, {}
        for address, namespace in self._carried.items():
            value = self._first[id(namespace)].get(address[-1], MISSING)
            is_patched = address in self._assigned and callable(value)  # Each process has the original.
            # An iterator is always made anew.
            if value is not MISSING and not is_patched and not isinstance(value, Iterator):
                first[_name(address)] = value
            if (value := baseline.attributes(namespace).get(address[-1], MISSING)) is not MISSING:
                now[_name(address)] = value
        roots[_AT_FIRST], roots[_NOW] = first, now

    def put_back(self, roots: Roots) -> None:
        self._cached.write(roots[_CACHED])
        for address, namespace in self._carried.items():
            if (name := _name(address)) in roots[_AT_FIRST]:
                self._first[id(namespace)][address[-1]] = roots[_AT_FIRST][name]
            _assign(namespace, address[-1], roots[_NOW].get(name, MISSING))

    def _watch_assigned(self) -> None:
        """What the script puts into a module or class that is not watched, as in `builtins.STEP = 1`."""
        for module, name in mentions.assigned_in_modules():
            namespace = own_values.look_up(*module)
            is_library = isinstance(namespace, types.ModuleType | type) and not ownership.is_own_module(
                module[0]
            )
            if is_library and id(namespace) not in self._baseline.parents:
                self._first.setdefault(id(namespace), baseline.attributes(namespace))
                path = [(ATTRIBUTE, each) for each in module[1].split(".") if each]
                self._assigned[(module[0], *path, name)] = namespace

    def _changes(self) -> list[tuple[Address, Any, Any]]:
        """Each variable with its namespace, and the object under it that has changed, or the namespace."""
        changes, parents, left = [], self._baseline.parents, naming.names_to_leave()
        with self._lock:
            changed = list(self._baseline.changed())
        for thing in changed:
            if id(thing) in self._first:
                namespace, names = thing, self._rebound(thing)
            else:
                namespace, key = parents[id(thing)]
                while id(namespace) not in self._first:
                    namespace, key = parents[id(namespace)]
                names = [key[1]]
            names = [each for each in names if each in _DEFAULTS or not (is_special(each) or each in left)]
            if names and (path := self._path_to(namespace)):
                changes += [((*path, name), namespace, thing) for name in names]
        for address, namespace in self._assigned.items():
            value = vars(namespace).get(address[-1], MISSING)
            is_rebound = value is not self._first[id(namespace)].get(address[-1], MISSING)
            is_set = is_rebound and (kinds.is_scalar(value) or _is_patch(value, address[-1]))
            if is_set or type(value) in (list, dict, set, torch.Tensor):
                changes.append((address, namespace, namespace))
        return changes

    def _rebound(self, namespace: Any) -> list[str]:
        """An import is no change, whether of a submodule or of a name that a package gives out lazily."""
        first, now = self._first[id(namespace)], baseline.attributes(namespace)
        names = [name for name in first | now if first.get(name, MISSING) is not now.get(name, MISSING)]
        return [name for name in names if name in first or not _is_imported(now[name])]

    def _path_to(self, namespace: Any) -> Address | None:
        keys = []
        while id(namespace) not in self._modules:
            namespace, key = self._baseline.parents[id(namespace)]
            keys.append(key)
        return None if None in keys else (self._modules[id(namespace)], *reversed(keys))

    def _namespace_at(self, address: Address) -> Any:
        try:
            found = sys.modules.get(address[0]) or importlib.import_module(address[0])
            for key in address[1:-1]:
                first = self._first.get(id(found))
                found = baseline.child(found, key) if first is None else first[key[1]]
        except (ImportError, LookupError) as error:
            raise Refusal(f"`{_name(address)}` has changed during training, and is not there here") from error
        self._first.setdefault(id(found), baseline.attributes(found))
        return found

    def _portable(self, variables: dict[Address, Any]) -> dict[Address, Any]:
        """A library opens its connections again in a new process, if no flag tells it that it has.

        So a flag stays behind too if it has changed along with one.
        """
        values = {
            address: baseline.attributes(namespace).get(address[-1])
            for address, namespace in variables.items()
            if address not in self._left
        }
        with_resources = set()
        for address, value in list(values.items()):
            first = self._first[id(variables[address])].get(address[-1])
            if address in self._assigned and value is first and callable(value):
                del values[address]  # The script has taken its patch off.
            elif address in self._assigned and _is_patch(value, address[-1]):
                continue
            elif self._holds_resource([first, value]):
                self._left.add(address)
                with_resources.add(_package(address[0]))
        flags = (each for each, value in values.items() if type(value) is bool and each not in self._carried)
        self._left.update(each for each in flags if _package(each[0]) in with_resources)
        return {address: variables[address] for address in values if address not in self._left}

    def _holds_resource(self, value: Any) -> bool:
        """Whether it leads to a thread, a socket or the like. If not, what the baseline had is anchored."""
        waiting, seen, known = [(value, False)], {id(value)}, []
        for thing, is_old in waiting:
            kind, is_watched = type(thing), id(thing) in self._baseline.parents
            if kinds.is_scalar(thing) or (id(thing) in self._anchors.numbers and not is_watched):
                continue
            if kind is weakref.ref and self._is_trained(thing()):
                continue
            sort = baseline.sort_of(kind)
            if _is_resource(thing, sort, is_old or is_watched):
                return True
            if (is_watched or (is_old and sort is Sort.IGNORED)) and not isinstance(thing, Iterator):
                known.append(thing)
            if sort is Sort.HOLDER and self._anchors.numbers.get(id(thing), -1) < 0:
                found = [each for _, each in baseline.children(thing) if id(each) not in seen]
                seen.update(map(id, found))
                waiting += ((each, id(each) in self._baseline.ignored) for each in found)
        for thing in known:
            self._anchors.adopt(thing)
        return False

    def _is_trained(self, thing: Any) -> bool:
        """Whether it is a layer or an optimizer that a picture has, and that a weak reference can follow."""
        is_trainer = issubclass(type(thing), torch.nn.Module | torch.optim.Optimizer)
        return is_trainer and id(thing) in self._anchors.numbers and id(thing) not in self._baseline.parents

    def _take_back(self, address: Address, namespace: Any, thing: Any) -> None:
        if thing is namespace:
            _assign(namespace, address[-1], self._first[id(namespace)].get(address[-1], MISSING))
            return
        if not (reversals := self._reversals[id(thing)]):
            raise Refusal(f"`{_name(address)}` has changed for the first time since, and cannot be put back")
        for reverse in reversals:
            reverse()


def _name(address: Address) -> str:
    steps = (f".{key[1]}" if type(key) is tuple else f"[{key!r}]" for key in address[1:-1])
    return f"{address[0]}{''.join(steps)}.{address[-1]}"


def _assign(namespace: Any, name: str, value: Any) -> None:
    """MISSING deletes it."""
    if baseline.attributes(namespace).get(name, MISSING) is not value:
        base: Any = type if isinstance(namespace, type) else object
        base.__delattr__(namespace, name) if value is MISSING else base.__setattr__(namespace, name, value)


def _is_patch(value: Any, name: str) -> bool:
    """The script's own code, or a function from elsewhere. A library may have put its own there."""
    if isinstance(value, functools.partial):
        return _is_patch(value.func, "")
    if not callable(value):
        return False
    module, own_name = getattr(value, "__module__", None), getattr(value, "__name__", name)
    home = value.__globals__.get("__name__") if type(value) is types.FunctionType else module
    is_elsewhere = own_name != name and own_values.look_up(module, own_name) is value
    return ownership.is_own_module(home) or (is_elsewhere and _package(str(module)) == "torch")


def _is_resource(thing: Any, sort: Sort, is_old: bool) -> bool:
    if issubclass(type(thing), (weakref.ref, *weakref.ProxyTypes)) or thing is sys.modules:
        return True
    if issubclass(type(thing), _REMADE) or (type(thing) is types.FunctionType and _is_watched_code(thing)):
        return False
    if sort is Sort.CODE:
        return not (is_old or _is_imported(thing) or ownership.is_own_module(thing.__module__))
    form = forms.form_of(type(thing))
    if isinstance(thing, io.IOBase) or form is forms.NAMED["own"]:
        return not is_old
    is_unreadable = form is forms.NAMED["reduced"] and not _can_reduce(thing)
    return is_unreadable or (form is not None and type(form).__name__ in ("Opaque", "Promise"))


def _can_reduce(thing: Any) -> bool:
    try:
        return isinstance(thing, types.MappingProxyType) or bool(digest.reduce(thing))
    except Exception:
        return False


def _is_imported(value: Any) -> bool:
    return isinstance(value, types.ModuleType) or (
        isinstance(value, CODE) and own_values.is_importable(value)
    )


def _may_advance(native: Any) -> bool:
    kind = type(native)
    if global_generator_name(native):
        return False
    if issubclass(kind, (threading.local, ContextVar)) or kinds.is_pickled(kind):
        return True
    is_data = issubclass(kind, (torch.Tensor, bytearray, *frozen.generator_types()))
    return is_data or issubclass(kind, Iterator) or kinds.is_numeric_array(native) or kind.__name__ == "array"


def _is_watched_code(code: Any) -> bool:
    """A module is watched under its own name, and not where it has been imported."""
    if type(code) is types.FunctionType:
        return _is_watched(code.__globals__.get("__name__"))
    return issubclass(type(code), type) and _is_watched(vars(code).get("__module__"))


def _is_watched(module: object) -> bool:
    if not isinstance(module, str) or _is_trusted(_package(module)) or module.startswith("__"):
        return False
    return not ownership.is_own_module(module)


def _package(module: str) -> str:
    return module.partition(".")[0]


@functools.cache
def _is_trusted(package: str) -> bool:
    """Python, torch, the frameworks and the trackers, with what they require.

    Their globals are caches and resources, but for what `switches`, `generators` and the adapters carry.
    """
    if package in sys.stdlib_module_names or package in ownership.LIBRARIES or package in _TOOLS:
        return True
    if kinds.is_machinery_name(f"{package}."):
        return True
    return _normal(ownership.distribution_of(package) or package) in _required()


@functools.cache
def _required() -> set[str]:
    found: set[str] = set()
    waiting = [*ownership.LIBRARIES, *_TOOLS, *kinds.machinery_packages()]
    for name in waiting:
        if (normal := _normal(name)) not in found and normal not in sys.stdlib_module_names:
            found.add(normal)
            with suppress(importlib.metadata.PackageNotFoundError, ValueError):
                requirements = importlib.metadata.requires(name) or ()
                waiting += (re.split(r"[^\w.-]", each)[0] for each in requirements if "extra" not in each)
    return found


def _normal(distribution: str) -> str:
    return re.sub(r"[-.]", "_", distribution).lower()


@functools.cache
def _follow_imports() -> None:
    """A module that is imported during training gets its baseline before anything can use it."""
    execute: Callable[[Any, types.ModuleType], None] = SourceFileLoader.exec_module

    def exec_module(loader: SourceFileLoader, module: types.ModuleType) -> None:
        imported = vars(_thread).setdefault("imported", [])
        is_outermost = not imported
        imported.append(module.__name__)
        try:
            execute(loader, module)
        finally:
            if is_outermost:
                del _thread.imported
                for watcher in list(_watchers):
                    watcher.watch(imported)

    SourceFileLoader.exec_module = exec_module  # type: ignore[method-assign, assignment]
