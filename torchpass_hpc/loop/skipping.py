"""Keeps the statements after a block that was cut short from running.

`with` can swallow an exception, but cannot `continue`. A trace function can: at the next line of the loop's
frame, it jumps to the top of the loop's body and gives the loop's variables the repeated step's values.
"""

import ast
import functools
import linecache
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

_VALUE = "__torchpass_value__"
_PASS_THROUGH = ("tqdm", "track")


@dataclass(frozen=True)
class Way:
    """From one block to the top of the `for` loop that it stands in."""

    block: range
    first_line: int
    assignment: CodeType
    iterable_name: str | None

    def leads_to(self, steps: CodeType, frame: FrameType) -> bool:
        """Whether the loop runs over a generator with that code, or over a progress bar around one."""
        if self.iterable_name is None:
            return True
        iterable = {**frame.f_globals, **frame.f_locals}.get(self.iterable_name)
        return getattr(getattr(iterable, "iterable", iterable), "gi_code", None) is steps


def find_way(frame: FrameType) -> Way | None:
    """None unless the block stands in a loop over `tp.steps`, under nothing but `if`."""
    return _find_way(frame.f_code, frame.f_lineno)


def skip(frame: FrameType, way: Way, advance: Callable[[], Any], give_up: Callable[[], object]) -> None:
    """Takes effect once the block has been left."""
    tracer, frame_tracer = sys.gettrace(), frame.f_trace

    def at_next_line(frame: FrameType, event: str, _: object) -> Any:
        if event == "exception" or (event == "line" and frame.f_lineno in way.block):
            return at_next_line
        if event != "line":
            give_up()
        if frame.f_lineno >= way.first_line:  # Otherwise nothing follows, and the loop goes round by itself.
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # From 3.12 a jump sets unbound variables to None.
                    frame.f_lineno = way.first_line  # type: ignore[misc]
            except ValueError:
                give_up()
            _assign(frame, way.assignment, advance())
        sys.settrace(tracer)
        frame.f_trace = frame_tracer
        return frame_tracer

    frame.f_trace = at_next_line
    sys.settrace(tracer or (lambda *_: None))


def _assign(frame: FrameType, assignment: CodeType, value: Any) -> None:
    names = {_VALUE: value}
    exec(assignment, {}, names)
    del names[_VALUE]
    code, variables = frame.f_code, frame.f_locals
    for name, each in names.items():
        is_local = name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
        (variables if is_local else frame.f_globals)[name] = each


@functools.cache
def _find_way(code: CodeType, line: int) -> Way | None:
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    except (SyntaxError, ValueError):
        return None
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    for block in parents:
        if isinstance(block, ast.With) and block.lineno <= line < block.body[0].lineno + (
            block.lineno == line
        ):
            loop = parents[block]
            while isinstance(loop, ast.If):
                loop = parents[loop]
            if isinstance(loop, ast.For) and _is_plain(loop, block):
                lines = range(block.lineno, (block.end_lineno or line) + 1)
                name = loop.iter.id if isinstance(loop.iter, ast.Name) else None
                return Way(lines, _top(loop), _assignment(loop), name)
    return None


def _is_plain(loop: ast.For, block: ast.With) -> bool:
    has_names_only = not any(
        isinstance(node, (ast.Attribute, ast.Subscript)) for node in ast.walk(loop.target)
    )
    is_in_body = block.lineno <= (loop.body[-1].end_lineno or 0)
    is_ours = any(_called(item.context_expr) == "step" for item in block.items)
    return has_names_only and is_in_body and is_ours and _yields_steps(loop.iter)


def _yields_steps(expression: ast.expr) -> bool:
    """Whether the loop may get what `tp.steps` yields, unchanged. Of a name, only its value can tell."""
    if isinstance(expression, ast.Call) and _called(expression) in _PASS_THROUGH and expression.args:
        return _called(expression.args[0]) == "steps"
    return isinstance(expression, ast.Name) or _called(expression) == "steps"


def _called(expression: ast.expr) -> str:
    return ast.unparse(expression.func).rpartition(".")[2] if isinstance(expression, ast.Call) else ""


def _top(loop: ast.For) -> int:
    first = loop.body[0]
    return min([first.lineno, *(each.lineno for each in getattr(first, "decorator_list", ()))])


def _assignment(loop: ast.For) -> CodeType:
    return compile(f"{ast.unparse(loop.target)} = {_VALUE}", "<tp.steps>", "exec")
