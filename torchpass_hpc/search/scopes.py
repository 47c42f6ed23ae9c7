"""The roots of a graph: the script's running functions and its modules."""

import functools
import re
import sys
from collections.abc import Mapping
from types import CellType, CodeType, FrameType, FunctionType, ModuleType

from torchpass_hpc.search.codecs.variables import Roots, Scope
from torchpass_hpc.source import liveness, user_code

foreign: dict[str, tuple[ModuleType, re.Pattern[str]]] = {}
"""A framework's modules, each with the names of the globals to carry."""

_known: tuple[int, dict[str, ModuleType]] = (0, {})


def roots(
    frame: FrameType | None, loop_line: int = 0, cells: Mapping[FrameType, tuple[CellType, ...]] = {}
) -> Roots:
    """`frame` is between two iterations of the loop on `loop_line`, or else in a call.

    A module that trains as it is imported is carried whole, since its importer may read any of it.
    """
    found, functions = Roots(), []
    modules = {name: Scope(module) for name, module in own_modules().items()}
    while frame:
        code = frame.f_code
        if user_code.is_own_code(code) or code in user_code.adopted:
            line = loop_line or frame.f_lineno
            dead = liveness.dead_variables(code, line, is_at_loop_top=bool(loop_line))
            if code.co_name != "<module>":
                functions.append(Scope(frame, dead, line, cells=cells.get(frame, ())))
            elif frame.f_globals is vars(sys.modules["__main__"]):
                modules["__main__"] = Scope(sys.modules["__main__"], dead - _used_by_strangers(frame), line)
        frame, loop_line = frame.f_back, 0
    for depth, scope in enumerate(reversed(functions)):
        found[f"frame {depth}"] = scope
    for name in sorted(modules, key=lambda name: (name != "__main__", name)):
        found[f"module {name}"] = modules[name]
    for name, (module, pattern) in foreign.items():
        found[f"module {name}"] = Scope(module, only=pattern)
    return found


def _used_by_strangers(frame: FrameType) -> set[str]:
    """The globals of functions that are not in the module's source, since `exec` has made them."""
    members = list(frame.f_globals.values())
    members += [each for kind in members if type(kind) is type for each in vars(kind).values()]
    functions = (
        each for each in members if type(each) is FunctionType and each.__globals__ is frame.f_globals
    )
    strangers = (each.__code__ for each in functions if each.__code__.co_filename != frame.f_code.co_filename)
    return {name for code in strangers for name in _globals_of(code)}


@functools.cache
def _globals_of(code: CodeType) -> frozenset[str]:
    return frozenset(liveness.globals_used(code))


def own_modules() -> dict[str, ModuleType]:
    global _known
    if _known[0] != (count := len(sys.modules) + len(user_code.loaded) + len(user_code.callers)):
        listed = (module for name, module in list(sys.modules.items()) if user_code.is_own_module(name))
        _known = count, {module.__name__: module for module in (*user_code.loaded.values(), *listed)}
    return _known[1]
