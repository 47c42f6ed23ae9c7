"""What the calls that have led to a training loop say about it."""

import ast
import functools
import re
from collections.abc import Collection, Iterable
from types import FrameType
from typing import NamedTuple

from torchpass_hpc.source import files, user_code
from torchpass_hpc.source.files import Function, Loop
from torchpass_hpc.stored import stored_as

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_RANK = re.compile(r"rank|master|(is|on)_?(main|primary|chief|root|global_zero)|main_process", re.I)


@stored_as("stack_entry")
class StackEntry(NamedTuple):
    path: str
    function: str
    line: int
    """In the script's own source, the first of the statement."""


Stack = tuple[StackEntry, ...]
"""From the script's outermost frame inwards."""


def of(frame: FrameType | None) -> Stack:
    calls, outermost = list[StackEntry](), 0
    while frame:
        code, line = frame.f_code, frame.f_lineno
        if user_code.is_own_code(code):
            outermost = len(calls) + 1
            line = next((each.lineno for each in _statements_at(code.co_filename, line)), line)
        calls.append(StackEntry(code.co_filename, code.co_name, line))
        frame = frame.f_back
    return tuple(reversed(calls[:outermost]))


def is_for_some_ranks(stack: Stack) -> bool:
    """Whether a test of the rank stands on the way."""
    for call in stack:
        statements = _own_statements(call)
        returns = (
            each
            for function in statements[-1:]
            for each in getattr(function, "body", ())
            if isinstance(each, ast.If) and isinstance(each.body[-1], ast.Return) and each.lineno < call.line
        )
        tests = (each.test for each in (*statements, *returns) if isinstance(each, ast.If))
        if any(_RANK.search(ast.unparse(test)) for test in tests):
            return True
    return False


def trains_again(stack: Stack, ended: Iterable[Stack], running: Collection[StackEntry]) -> StackEntry | None:
    """The statement that has run an ended loop and now runs this one, and holds the result in no variable.

    A plain loop around it has stored the result, unless it is a `running` one, which is in one iteration.
    """
    for earlier in ended:
        pairs = list(zip(stack, earlier, strict=False))
        shared = next((depth for depth, (new, old) in enumerate(pairs) if new != old), len(pairs))
        if shared < len(pairs) and stack[shared][:2] == earlier[shared][:2]:
            continue
        own = [
            (call, found) for call in stack[: min(shared, len(stack) - 1)] if (found := _own_statements(call))
        ]
        for call, (statement, *_) in own:
            if any(isinstance(each, _COMPREHENSIONS) for each in _heading(statement)):
                return call
        loops = (
            call._replace(line=each.lineno)
            for call, found in own
            for each in found[1:]
            if isinstance(each, Loop)
        )
        if own and all(each in running for each in loops):
            return own[-1][0]
    return None


def _heading(statement: ast.stmt) -> Iterable[ast.AST]:
    parts = (each for each in ast.iter_child_nodes(statement) if isinstance(each, ast.expr))
    return (node for part in parts for node in ast.walk(part))


def _own_statements(call: StackEntry) -> tuple[ast.stmt, ...]:
    return _statements_at(call.path, call.line) if user_code.is_own_file(call.path) else ()


@functools.cache
def _statements_at(path: str, line: int) -> tuple[ast.stmt, ...]:
    """From the innermost out to its function."""
    file, found = files.read(path), list[ast.stmt]()
    for node in ast.walk(file.tree) if file else ():
        if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0):
            found = [node] if isinstance(node, Function) else [node, *found]
    return tuple(found)
