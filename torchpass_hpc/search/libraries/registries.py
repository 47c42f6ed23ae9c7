"""Finds the variables of trusted packages that the script changes: a registry, or what a setter assigns."""

import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any

from torchpass_hpc.catalog import kinds, trust
from torchpass_hpc.search.graph import baseline
from torchpass_hpc.search.graph.baseline import ATTRIBUTE, Sort
from torchpass_hpc.search.libraries import bytecode
from torchpass_hpc.source import name_usage

Variable = tuple[tuple[Any, ...], Any, bool]
"""Its address, its module or class, and whether it is assigned anew rather than changed in place."""

_CARRIED_OTHERWISE = ("torch.cuda", "torchpass_", "importlib")
_DEEPEST_CALL = 2


def changed_by_script() -> Iterator[Variable]:
    for dotted in name_usage.used_for_effect():
        first, *names = dotted.split(".")
        owner = sys.modules.get(first)
        for name in names if owner else ():
            member: Any = _members(owner).get(name)
            member = member.__func__ if type(member) in (staticmethod, classmethod) else member
            if type(member) is types.FunctionType:
                yield from _set_by(member, _DEEPEST_CALL)
            elif issubclass(type(member), types.ModuleType | type):
                owner = member
                continue
            else:
                yield from _variable(owner, name, is_assigned=False)
            break


def _set_by(function: types.FunctionType, depth: int) -> Iterator[Variable]:
    """A call without arguments is not followed: it passes on nothing, and may start a device."""
    home = str(function.__globals__.get("__name__"))
    if type(inner := vars(function).get("__wrapped__")) is types.FunctionType:
        yield from _set_by(inner, depth)
    if not _is_plain(home):
        return
    names, assigned = bytecode.globals_of(function.__code__)
    for name in sorted(names & function.__globals__.keys()):
        each = function.__globals__[name]
        if type(each) is types.FunctionType:
            if depth and any(inspect.getargs(each.__code__)):
                yield from _set_by(each, depth - 1)
        elif issubclass(type(each), type):
            for attribute in sorted(names & _members(each).keys()):
                yield from _variable(each, attribute, is_assigned=False)
        else:
            yield from _variable(sys.modules.get(home), name, name in assigned)


def _variable(owner: Any, name: str, is_assigned: bool) -> Iterator[Variable]:
    is_class, members = issubclass(type(owner), type), _members(owner)
    home = str(members.get("__module__" if is_class else "__name__"))
    if not _is_plain(home) or name.startswith("__") or (owner is sys and name != "path"):
        return
    if is_class and _members(sys.modules.get(home)).get(owner.__name__) is not owner:
        return
    value = members.get(name)
    if is_assigned or (baseline.sort_of(type(value)) is Sort.HOLDER and not callable(value)):
        yield (home, *([(ATTRIBUTE, owner.__name__)] if is_class else []), name), owner, is_assigned


def _is_plain(module: str) -> bool:
    is_left = kinds.is_process_local_name(f"{module}.") or module.startswith(_CARRIED_OTHERWISE)
    return module in sys.modules and trust.is_trusted_module(module) and not is_left


def _members(owner: Any) -> dict[str, Any]:
    """Without `getattr`, which would make a lazy package import something."""
    return baseline.namespace_of(owner) or {}
