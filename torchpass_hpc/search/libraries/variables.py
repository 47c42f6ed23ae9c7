"""The globals, class attributes and closures of installed libraries, which are carried once they change.

There are too many to put into every graph, so they are compared with a baseline from the end of the set-up.
A variable that leads to a resource, such as a connection, is opened: its members count as variables.
"""

import enum
import functools
import importlib
import queue
import sys
import threading
import types
import weakref
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import torch

from torchpass_hpc import refusal
from torchpass_hpc.catalog import kinds, trust
from torchpass_hpc.refusal import Refusal
from torchpass_hpc.search import undo
from torchpass_hpc.search.codecs.base import Unsaved
from torchpass_hpc.search.codecs.code import global_generator_name
from torchpass_hpc.search.codecs.variables import Roots
from torchpass_hpc.search.environment import Environment
from torchpass_hpc.search.graph import baseline, process_local
from torchpass_hpc.search.graph.baseline import ATTRIBUTE, CODE, Baseline, Sort
from torchpass_hpc.search.graph.nodes import MISSING
from torchpass_hpc.search.graph.setup_objects import SetupObjects
from torchpass_hpc.search.libraries import bytecode, late_imports, monkey_patches, registries, resources
from torchpass_hpc.search.libraries.caches import LibraryCaches
from torchpass_hpc.search.libraries.counters import UnsavedCounters
from torchpass_hpc.search.libraries.namespaces import (
    Address,
    assign,
    can_open,
    is_variable,
    name_for,
    name_of,
    value_in,
    variables_in,
    word_for,
)
from torchpass_hpc.source import name_usage, user_code
from torchpass_hpc.values import rng

Change = tuple[Address, Any, Any]
"""A variable, its namespace, and the object under it that has changed, or the namespace."""

_NOW, _AT_FIRST, _CACHED = "libraries", "libraries at first", "library caches"
_CACHE = type(functools.cache(int))
_NAMESPACES = (*CODE, types.CellType)


class LibraryVariables:
    """What has changed in them since the set-up, or since they were imported."""

    def __init__(self, setup: SetupObjects) -> None:
        self._setup = setup
        self._baseline = Baseline(trust.is_watched_code, _may_advance)
        self._paths: dict[int, Address] = {}
        """By the id of each object from which the baseline starts."""
        self._namespaces: set[int] = set()
        self._first: dict[int, dict[Any, Any]] = {}
        """By the id of a namespace, or of an object that can be opened: what was in it."""
        self._reversals: dict[int, list[undo.Reversal]] = {}
        self._patches = monkey_patches.MonkeyPatches()
        self._assigned: dict[Address, Any] = {}
        """The variables that others assign in namespaces that are not watched as a whole."""
        self._by_import: set[Address] = set()
        self._carried: dict[Address, Any] = {}
        """The namespace of each variable."""
        self._left: set[Address] = set()
        self._aliased: dict[int, Any] = {}
        """The watched objects that carried values lead to. Each is found again through its own variable."""
        self._cached = LibraryCaches(setup, self._holds_resource)
        self._counters = UnsavedCounters(setup)
        self._unsaved: dict[str, Unsaved] = {}
        self._environment = Environment()
        self._has_small_values_only = False
        self._lock = threading.RLock()

    def end_setup(self) -> None:
        late_imports.report_to(self)
        self._environment = Environment()
        self.watch(list(sys.modules))
        self._add(list(self._patches.with_memory()))
        self._watch_assigned()

    def begin_import(self) -> None:
        with self._lock:
            self._patches.note_changes()

    def watch(self, names: Iterable[str]) -> None:
        found = {name: sys.modules.get(name) for name in sorted(names)}
        modules = {name: each for name, each in found.items() if issubclass(type(each), types.ModuleType)}
        with self._lock:
            self._patches.note_changes(is_by_import=True)
            self._patches.watch(
                {name: each for name, each in modules.items() if trust.is_trusted_module(name)}
            )
            self._baseline.ignored.update(map(id, vars(sys).values()))  # A library may hold `sys.modules`.
            self._add([((name,), each) for name, each in modules.items() if trust.is_watched(name)])
            self._watch_registries()

    def review(self) -> bool:
        """Says whether other variables are carried, or refused, than before."""
        before = set(self._carried), set(self._unsaved)
        self._aliased = {}
        with self._lock:
            self._cached.read(self._changing())
        self._carried, changes = self._sort_out(self._carried, self._aliased)
        self._look_for_counters(
            {address: namespace for address, namespace, _ in changes if address in self._left}
        )
        return (set(self._carried), set(self._unsaved)) != before

    def addresses(self) -> list[Address]:
        return list(self._carried)

    def follow(self, addresses: Iterable[Address], takes_back_others: bool) -> None:
        """Before a restore. What the graph lacks was then as the set-up had left it."""
        wanted = {address: self._namespace_at(address) for address in addresses}
        self._assigned |= {at: each for at, each in wanted.items() if id(each) not in self._baseline.parents}
        self._has_small_values_only = not takes_back_others
        if takes_back_others:
            portable, changes = self._sort_out({}, {})
            for address, namespace, thing in changes:
                if address in portable and address not in wanted:
                    self._take_back(address, namespace, thing)
        self._carried, self._unsaved = wanted, {}
        for address, namespace in wanted.items():
            self._holds_resource(self._first[id(namespace)].get(address[-1]))

    def add_to(self, roots: Roots) -> None:
        """The first values come first, so that each is restored in place whoever holds it now."""
        with self._lock:
            roots[_CACHED] = self._cached.read(self._changing())
        if self._unsaved:
            roots["installed"] = self._unsaved
        if not self._carried:
            return
        first, now = {}, {}
        for address, namespace in self._carried.items():
            value = self._first[id(namespace)].get(address[-1], MISSING)
            # Each process has the original. A patch may call it, and one in C is found only by its place.
            is_patched = address in self._assigned and callable(value)
            if is_patched and type(value) is types.BuiltinFunctionType:
                self._setup.adopt(value)
                is_patched = False
            # An iterator is always made anew.
            if value is not MISSING and not is_patched and not isinstance(value, Iterator):
                first[name_of(address)] = value
            if (value := value_in(namespace, address[-1])) is not MISSING:
                now[name_of(address)] = value
        roots[_AT_FIRST], roots[_NOW] = first, now

    def put_back(self, roots: Roots) -> None:
        if self._has_small_values_only:
            self._cached.write_generators(roots[_CACHED])
        else:
            self._cached.write(roots[_CACHED], self._changing())
        for address, namespace in self._carried.items():
            if (name := name_of(address)) in roots[_AT_FIRST]:
                self._first[id(namespace)][address[-1]] = roots[_AT_FIRST][name]
            assign(namespace, address[-1], roots[_NOW].get(name, MISSING))

    def _changing(self) -> set[str]:
        return {address[-1] for address in self._carried} | self._environment.changes().keys()

    def _add(self, starts: list[tuple[Address, Any]]) -> None:
        for path, start in starts:
            if id(start) not in self._baseline.parents:
                self._paths.setdefault(id(start), path)
        self._note_first(self._baseline.add({id(start): start for _, start in starts}.values()))

    def _note_first(self, things: list[Any]) -> None:
        for thing in things:
            if issubclass(type(thing), _NAMESPACES) or id(thing) in self._paths:
                self._namespaces.add(id(thing))
            else:
                self._reversals[id(thing)] = undo.of_object(thing)
                if not can_open(thing):
                    continue
            members = self._first[id(thing)] = variables_in(thing)
            for name, each in members.items():
                cache = each.__func__ if type(each) in (staticmethod, classmethod) else each
                cache = cache.fget if type(cache) is property else cache
                if type(cache) is _CACHE and (way := self._path_to(thing)):
                    self._cached.watch((way[0], name_of((*way, name))), cache)

    def _watch_assigned(self) -> None:
        """What the script puts into a module or class that is not watched, as in `builtins.STEP = 1`."""
        for module, name in name_usage.assigned_in_modules():
            namespace = process_local.look_up(*module)
            is_library = isinstance(namespace, types.ModuleType | type) and not user_code.is_own_module(
                module[0]
            )
            if is_library and id(namespace) not in self._baseline.parents:
                self._first.setdefault(id(namespace), baseline.attributes(namespace))
                path = [(ATTRIBUTE, each) for each in module[1].split(".") if each]
                self._assigned[(module[0], *path, name)] = namespace

    def _watch_registries(self) -> None:
        """Of a trusted package, only what the script's source may change is watched."""
        for (*path, name), namespace, is_assigned in registries.changed_by_script():
            members = baseline.namespace_of(namespace) or {}
            if not is_assigned and id(members[name]) in self._baseline.parents:
                continue
            if id(namespace) not in self._first:
                self._first[id(namespace)] = dict(members)
            if is_assigned:
                self._assigned.setdefault((*path, name), namespace)
            else:
                registry = members[name]
                self._namespaces.add(id(namespace))
                self._paths.setdefault(id(namespace), tuple(path))
                found = self._baseline.add([registry])
                self._baseline.parents[id(registry)] = namespace, (ATTRIBUTE, name)
                self._note_first(found)

    def _note_patches(self) -> None:
        for space, name, is_by_import in self._patches.take_changes():
            known = (at for at, each in self._assigned.items() if each is space.owner and at[-1] == name)
            address = next(known, (*space.path, name))
            self._first.setdefault(id(space.owner), dict(space.first))
            self._assigned[address] = space.owner
            if is_by_import:
                self._by_import.add(address)

    def _sort_out(
        self, known: dict[Address, Any], aliased: dict[int, Any]
    ) -> tuple[dict[Address, Any], list[Change]]:
        """Those of the known and the changed variables that can be carried, and all the changes."""
        with self._lock:
            changed = list(self._baseline.changed())
            self._note_patches()
        newly_left: set[Address] = set()
        while True:
            count, things = len(aliased), [*changed, *aliased.values()]
            changes = [*(each for thing in things for each in self._changes_in(thing)), *self._assignments()]
            variables = known | {address: namespace for address, namespace, _ in changes}
            found = {at for at, each in variables.items() if at not in self._left and self._stays(at, each)}
            if not found and len(aliased) == count:
                break
            self._left |= found
            newly_left |= found
        for resource in newly_left.intersection(address for address, _, _ in changes) - self._assigned.keys():
            self._left.update(at for at, each in variables.items() if self._is_flag_of(resource, at, each))
        carried = {at: each for at, each in variables.items() if at not in self._left}
        return {at: each for at, each in carried.items() if not self._is_unpatched(at, each)}, changes

    def _changes_in(self, thing: Any) -> Iterator[Change]:
        way, inner, left = [], thing, refusal.names_to_leave()
        while id(inner) not in self._namespaces:
            holder, key = self._baseline.parents[id(inner)]
            way.append((holder, key, inner))
            inner = holder
        if not (path := self._path_to(inner)):
            return
        for holder, key, inner in reversed(way):
            if not is_variable(name := name_for(key), left):
                return
            if not self._is_opened(address := (*path, name), holder, inner):
                yield address, holder, thing
                return
            path = (*path, key)
        for name in self._rebound(thing):
            if is_variable(name, left):
                yield (*path, name), thing, thing

    def _is_opened(self, address: Address, holder: Any, inner: Any) -> bool:
        """Only an object from the set-up can be, since a new process must have it."""
        if address not in self._left or id(inner) not in self._first or not can_open(inner):
            return False
        if issubclass(type(inner), queue.Queue) and bytecode.threads_of(trust.package(address[0])):
            return False
        is_resized = (
            issubclass(type(inner), list) and variables_in(inner).keys() != self._first[id(inner)].keys()
        )
        return value_in(holder, address[-1]) is inner and not is_resized

    def _assignments(self) -> Iterator[Change]:
        left = refusal.names_to_leave()
        for address, namespace in self._assigned.items():
            name = address[-1]
            first, value = self._first[id(namespace)].get(name, MISSING), value_in(namespace, name)
            is_set = value is not first and (
                monkey_patches.is_data(value) or monkey_patches.is_patch_or_its_end(first, value, name)
            )
            if name not in left and (is_set or type(value) in (list, dict, set, torch.Tensor)):
                yield address, namespace, namespace

    def _rebound(self, namespace: Any) -> list[Any]:
        """An import is no change, whether of a submodule or of a name that a package gives out lazily."""
        first, now = self._first[id(namespace)], variables_in(namespace)
        names = [name for name in first | now if first.get(name, MISSING) is not now.get(name, MISSING)]
        return [name for name in names if name in first or not resources.is_imported(now[name])]

    def _path_to(self, thing: Any) -> Address | None:
        keys = []
        while id(thing) not in self._paths:
            thing, key = self._baseline.parents[id(thing)]
            keys.append(key)
        return None if None in keys else (*self._paths[id(thing)], *reversed(keys))

    def _namespace_at(self, address: Address) -> Any:
        try:
            found = sys.modules.get(address[0]) or importlib.import_module(address[0])
            for key in address[1:-1]:
                first = self._first.get(id(found))
                found = baseline.child(found, key) if first is None else first[name_for(key)]
        except (ImportError, LookupError) as error:
            raise Refusal(
                f"`{name_of(address)}` has changed during training, and is not there here"
            ) from error
        with self._lock:
            self._note_patches()
        self._first.setdefault(id(found), variables_in(found))
        return found

    def _stays(self, address: Address, namespace: Any) -> bool:
        """Whether it leads to a resource, or follows the clock because a thread of the library's sets it."""
        first, value = self._first[id(namespace)].get(address[-1]), value_in(namespace, address[-1])
        value = None if value is MISSING else value
        if address in self._assigned and (callable(first) or callable(value)):
            is_librarys = trust.is_watched_code(value if isinstance(value, CODE) else type(value))
            return is_librarys and self._holds_resource(value, old=first)
        if id(namespace) not in self._namespaces and address not in self._assigned:
            package = trust.package(address[0])
            if address[-1] in bytecode.assigned_by(bytecode.threads_of(package), package):
                return True
        return self._holds_resource([first, value])

    def _is_unpatched(self, address: Address, namespace: Any) -> bool:
        first = self._first[id(namespace)].get(address[-1])
        return address in self._assigned and callable(first) and value_in(namespace, address[-1]) is first

    def _is_flag_of(self, resource: Address, address: Address, namespace: Any) -> bool:
        """A library opens its connections again in a new process, if no flag tells it that it has.

        So a flag stays behind if it has changed along with one, and the library's code uses them together.
        """
        package, kind = trust.package(address[0]), type(value_in(namespace, address[-1]))
        is_flag = kind is bool or (
            id(namespace) not in self._namespaces and issubclass(kind, str | enum.Enum)
        )
        if not is_flag or address in self._carried or package != trust.package(resource[0]):
            return False
        return bytecode.are_used_together(word_for(address), word_for(resource), package)

    def _look_for_counters(self, left: dict[Address, Any]) -> None:
        values = {(at[0], name_of(at)): value_in(namespace, at[-1]) for at, namespace in left.items()}
        if self._cached.left:
            names = refusal.names_to_leave()
            values |= {at: each for at, each in self._cached.left.items() if at[1] not in names}
        self._unsaved = {}
        for (module, name), value in values.items():
            is_watched = trust.is_watched(module)
            if is_watched and (counter := self._counters.find(name, value, trust.package(module))):
                self._unsaved[counter] = Unsaved(
                    "changes, and is kept with a connection or a thread that a new process would lack",
                    "have the library make that in the set-up; or, if it has no bearing on the training, set "
                    f"{refusal.LEAVE_VARIABLE}={counter.rpartition('.')[2]}",
                )

    def _holds_resource(self, value: Any, old: object = None) -> bool:
        """Whether it leads to a thread, a socket or the like. If not, its old parts become set-up objects."""
        waiting, seen, known = [(value, False)], {id(value), id(old)}, []
        for thing, is_old in waiting:
            kind, is_watched = type(thing), id(thing) in self._baseline.parents
            if kinds.is_scalar(thing) or (id(thing) in self._setup.numbers and not is_watched):
                continue
            if kind is weakref.ref and self._can_follow(thing()):
                continue
            sort = baseline.sort_of(kind)
            if resources.is_resource(thing, sort, is_old or is_watched):
                return True
            if (is_watched or (is_old and sort in (Sort.IGNORED, Sort.CODE))) and not isinstance(
                thing, Iterator
            ):
                known.append(thing)
            is_closure = kind is types.FunctionType and not (
                is_watched or is_old or resources.is_imported(thing)
            )
            is_open = sort is Sort.HOLDER or (is_closure and trust.is_watched_code(thing))
            if is_open and self._setup.numbers.get(id(thing), -1) < 0:
                found = [each for _, each in baseline.children(thing) if id(each) not in seen]
                seen.update(map(id, found))
                # A new process finds a resource from the set-up only in the place that it had then.
                old_ones = self._baseline.ignored if is_watched or thing is value else ()
                waiting += ((each, id(each) in old_ones) for each in found)
        for thing in known:
            self._setup.adopt(thing)
            holder = self._baseline.parents.get(id(thing), (None,))[0]
            if holder is not None and id(holder) not in seen and id(thing) not in self._namespaces:
                self._aliased[id(thing)] = thing
        return False

    def _can_follow(self, target: Any) -> bool:
        """Whether a graph has the target of a weak reference."""
        return id(target) in self._setup.numbers and id(target) not in self._baseline.parents

    def _take_back(self, address: Address, namespace: Any, thing: Any) -> None:
        if address in self._by_import:
            raise Refusal(f"`{name_of(address)}` has been set since by an import, which cannot be taken back")
        if thing is namespace:
            assign(namespace, address[-1], self._first[id(namespace)].get(address[-1], MISSING))
            return
        if not (reversals := self._reversals[id(thing)]):
            raise Refusal(
                f"`{name_of(address)}` has changed for the first time since, and cannot be put back"
            )
        for reverse in reversals:
            reverse()


def _may_advance(native: Any) -> bool:
    kind = type(native)
    if global_generator_name(native):
        return False
    if issubclass(kind, (threading.local, ContextVar, queue.SimpleQueue)) or kinds.is_pickled(kind):
        return True
    is_data = issubclass(kind, (torch.Tensor, bytearray, *rng.rng_types()))
    return is_data or issubclass(kind, Iterator) or kinds.is_numeric_array(native) or kind.__name__ == "array"
