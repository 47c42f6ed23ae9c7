"""Finds the calls that read the clock, the pid or the system's random bytes in order to make a seed."""

import ast
import functools
import linecache
from types import FrameType

from torchpass_hpc.setup.clock_uses import name_of

_SOURCES = frozenset({"time", "time_ns", "getpid", "urandom"})
_SEEDING = frozenset(
    {"Random", "RandomState", "default_rng", "SeedSequence", "PCG64", "seed", "manual_seed", "set_seed"}
)
_COARSE = (ast.Div, ast.FloorDiv, ast.Sub, ast.RShift)
"""With these the script may mean the day, or the time since some event."""


def makes_seed(caller: FrameType) -> bool:
    code = caller.f_code
    return not _SEEDING.isdisjoint(code.co_names) and caller.f_lineno in _lines(code.co_filename)


@functools.cache
def _lines(path: str) -> set[int]:
    """Those on which every such call is for a seed."""
    try:
        tree = ast.parse("".join(linecache.getlines(path)))
    except (SyntaxError, ValueError, RecursionError):
        return set()
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    calls = [node for node in parents if isinstance(node, ast.Call) and name_of(node.func) in _SOURCES]
    return {call.lineno for call in calls} - {
        call.lineno for call in calls if not _is_for_seed(call, parents)
    }


def _is_for_seed(node: ast.AST, parents: dict[ast.AST, ast.AST]) -> bool:
    """It is a part of a seeding call, or of a variable that is named as a seed and given to one."""
    while not isinstance(node, ast.stmt):
        node = parents[node]
        if _is_seeding(node):
            return True
        if _needs_true_value(node):
            return False
    if not isinstance(node, ast.Assign) or "seed" not in (name := name_of(node.targets[0])).lower():
        return False
    is_local = isinstance(node.targets[0], ast.Name)
    while not isinstance(node, ast.FunctionDef | ast.Module):
        node = parents[node]
    is_local &= not any(isinstance(each, ast.Global | ast.Nonlocal) for each in ast.walk(node))
    uses = filter(_needs_true_value, ast.walk(node) if is_local else parents)
    if any(name_of(part) == name for each in uses for part in ast.walk(each)):
        return False
    arguments = (each for call in filter(_is_seeding, ast.walk(node)) for each in _arguments(call))
    return any(name_of(part) == name for each in arguments for part in ast.walk(each))


def _needs_true_value(node: ast.AST) -> bool:
    if isinstance(node, ast.Compare):
        return not isinstance(node.ops[0], ast.Is | ast.IsNot)
    return isinstance(node, ast.Subscript) or isinstance(getattr(node, "op", None), _COARSE)


def _is_seeding(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and name_of(node.func) in _SEEDING


def _arguments(call: ast.AST) -> list[ast.AST]:
    return list(ast.iter_child_nodes(call))[1:]
