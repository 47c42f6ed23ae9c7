"""What the code of an installed library does with a name, read from its bytecode."""

import dis
import functools
import itertools
import sys
import threading
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torchpass_hpc.search.graph import baseline
from torchpass_hpc.values import trees

_WRAPPED = ("__wrapped__", "__func__", "fget", "fset")
_WRAPPERS = (types.FunctionType, staticmethod, classmethod, property, type(functools.cache(int)))
_COPIES = ("COPY", "DUP_TOP", "DUP_TOP_TWO")
_SETTERS = ("set_", "enable_", "disable_", "use_")


class Uses(NamedTuple):
    """Of an attribute, or of a dict's key."""

    is_added_to: bool
    is_read: bool
    """Other than to add to it."""
    is_returned: bool


def of_module(name: str) -> tuple[types.CodeType, ...]:
    """Its functions and methods, and those inside them."""
    module = sys.modules.get(name)
    return _of_module(module) if issubclass(type(module), types.ModuleType) else ()


def of_package(package: str) -> tuple[types.CodeType, ...]:
    names = (name for name in list(sys.modules) if name.partition(".")[0] == package)
    return tuple(code for name in names for code in of_module(name))


def mentions(code: types.CodeType) -> set[str]:
    return {*code.co_names, *code.co_freevars, *(each for each in code.co_consts if type(each) is str)}


def reached(start: Iterable[types.CodeType], package: str) -> list[types.CodeType]:
    """Those, and the package's code that they may call. A name stands for every function that has it."""
    by_name: dict[str, list[types.CodeType]] = {}
    for code in of_package(package):
        by_name.setdefault(code.co_name, []).append(code)
    found = list(start)
    for code in found:
        found += _inner(code)
        for name in code.co_names:
            found += by_name.pop(name, ())
    return found


def are_used_together(first: str, second: str, package: str) -> bool:
    """Whether a function that names one of them names the other too, or calls one that does."""
    codes = of_package(package)
    return any(
        other in mentions(code)
        for one, other in ((first, second), (second, first))
        for code in reached((each for each in codes if one in mentions(each)), package)
    )


def uses(name: str, package: str) -> Uses:
    is_added_to = is_read = is_returned = False
    for code in of_package(package):
        steps = _steps(code) if name in code.co_names or name in code.co_consts else []
        for at, step in enumerate(steps):
            if step.argval != name or step.opname not in ("LOAD_ATTR", "LOAD_CONST"):
                continue
            is_key = step.opname == "LOAD_CONST"
            if steps[at + 1 if is_key else at - 1].opname in _COPIES:
                is_added_to = True
            elif not is_key or steps[at + 1].opname.startswith("BINARY_") or "get" in code.co_names:
                is_read = True
                ends = (
                    each.opname for each in steps[at:] if each.opname.startswith(("STORE", "POP", "RETURN"))
                )
                is_returned |= next(ends, "") == "RETURN_VALUE"
    return Uses(is_added_to, is_read, is_returned)


def threads_of(package: str) -> tuple[types.CodeType, ...]:
    """The package's code that running threads have begun with."""
    starts = (
        getattr(each, "__func__", each)
        for thread in threading.enumerate()
        for each in (type(thread).run, vars(thread).get("_target"), vars(thread).get("function"))
    )
    functions = (each for each in starts if type(each) is types.FunctionType)
    return tuple(
        each.__code__
        for each in functions
        if str(each.__globals__.get("__name__")).partition(".")[0] == package
    )


@functools.lru_cache(64)
def assigned_by(start: tuple[types.CodeType, ...], package: str) -> frozenset[str]:
    """The attributes that this code, or what it calls, assigns."""
    codes = reached(start, package) if start else ()
    return frozenset(step.argval for code in codes for step in _steps(code) if step.opname == "STORE_ATTR")


@functools.lru_cache(64)
def used_by(start: tuple[types.CodeType, ...], package: str) -> frozenset[str]:
    """The names in this code, and in what it calls."""
    return frozenset(name for code in (reached(start, package) if start else ()) for name in mentions(code))


@functools.lru_cache(64)
def is_taken_from(name: str, threads: tuple[types.CodeType, ...], package: str) -> bool:
    """Whether code that those threads do not run has `name.get()`."""
    codes = {code for code in of_package(package) if name in mentions(code)} - set(reached(threads, package))
    pairs = (pair for code in codes for pair in itertools.pairwise(_steps(code)))
    return any(first.argval == name and second.argval in ("get", "get_nowait") for first, second in pairs)


@functools.cache
def globals_of(function: types.CodeType) -> tuple[set[str], set[str]]:
    """The names that it and its inner functions use, and the globals that they assign."""
    codes = [function]
    for code in codes:
        codes += _inner(code)
    stores = (step.argval for code in codes for step in _steps(code) if step.opname == "STORE_GLOBAL")
    return {name for code in codes for name in code.co_names}, set(stores)


def assigns_global(module: str, name: str) -> bool:
    """Other than in a function such as `set_mode(mode)`, which does nothing else and is there for users."""
    for code in of_module(module):
        steps = _steps(code) if name in code.co_names else []
        if any(step.opname == "STORE_GLOBAL" and step.argval == name for step in steps):
            is_setter = code.co_name.startswith(_SETTERS) and not any("CALL" in each.opname for each in steps)
            if not is_setter:
                return True
    return False


def owners_assigned(module: str, name: str) -> Iterator[str]:
    """For each `x.name = ...` in the module but `self.name`: the last name in x. Empty for `setattr`."""
    for code in of_module(module):
        if name in code.co_names:
            steps = _steps(code)
            for at, step in enumerate(steps):
                if step.opname == "STORE_ATTR" and step.argval == name:
                    yield from filter("self".__ne__, [_owner(steps, at)])
        if "setattr" in code.co_names and name in mentions(code):
            yield ""


def _owner(steps: list[dis.Instruction], store: int) -> str:
    if steps[store - 1].opname in ("SWAP", "ROT_TWO"):  # As in `x.name += 1`.
        copies = (at for at in range(store, 0, -1) if steps[at].argval == steps[store].argval)
        store = next((at - 1 for at in copies if steps[at - 1].opname in _COPIES), store)
    owner = steps[store - 1].argval
    return str(owner[-1] if type(owner) is tuple and owner else owner)  # Python 3.13 loads two at once.


def _steps(code: types.CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]


def _inner(code: types.CodeType) -> list[types.CodeType]:
    return [each for each in code.co_consts if type(each) is types.CodeType]


@functools.cache
def _of_module(module: types.ModuleType) -> tuple[types.CodeType, ...]:
    variables = object.__getattribute__(module, "__dict__")

    def children(_: trees.Path, each: Any) -> trees.Children:
        if type(each) in _WRAPPERS:
            return ((name, getattr(each, name, None)) for name in _WRAPPED)
        members = baseline.attributes(each) if issubclass(type(each), type) else {}
        return members.items() if members.get("__module__") == variables.get("__name__") else ()

    found = (each for _, each in trees.reachable(list(variables.items()), children))
    codes = [
        each.__code__ for each in found if type(each) is types.FunctionType and each.__globals__ is variables
    ]
    for code in codes:
        codes += _inner(code)
    return tuple(codes)
