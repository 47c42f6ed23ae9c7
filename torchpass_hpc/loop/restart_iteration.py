"""Keeps the statements after a block that was cut short from running.

`with` can swallow an exception, but cannot `continue`. A trace function can: at the next line of the loop's
frame, it jumps to the top of the loop's body and gives the loop's variables the repeated step's values.
"""

import ast
import functools
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from torchpass_hpc.source import files

_VALUE = "__torchpass_value__"


@dataclass(frozen=True)
class JumpTarget:
    """From one block to the top of the `for` loop that it stands in."""

    block: range
    first_line: int
    assignment: CodeType


def find_target(frame: FrameType, loop_line: int) -> JumpTarget | None:
    """For a frame that is leaving a block. None unless that is in the `for` on that line, under only `if`."""
    return _find_target(frame.f_code.co_filename, frame.f_lineno, loop_line)


def jump(
    frame: FrameType, target: JumpTarget, advance: Callable[[], Any], give_up: Callable[[], object]
) -> None:
    """Takes effect once the block has been left."""
    tracer, frame_tracer = sys.gettrace(), frame.f_trace

    def at_next_line(frame: FrameType, event: str, _: object) -> Any:
        if event == "exception" or (event == "line" and frame.f_lineno in target.block):
            return at_next_line
        if event != "line":
            give_up()
        if frame.f_lineno >= target.first_line:  # Otherwise the loop goes round by itself.
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # From 3.12 a jump sets unbound variables to None.
                    frame.f_lineno = target.first_line  # type: ignore[misc]
            except ValueError:
                give_up()
            _assign(frame, target.assignment, advance())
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
def _find_target(path: str, line: int, loop_line: int) -> JumpTarget | None:
    file = files.read(path)
    for loop in ast.walk(file.tree) if file else ():
        if isinstance(loop, ast.For) and loop.lineno <= loop_line < loop.body[0].lineno:
            has_names_only = not any(
                isinstance(node, ast.Attribute | ast.Subscript) for node in ast.walk(loop.target)
            )
            if has_names_only and (block := _block_at(loop.body, line)):
                lines = range(block.lineno, (block.end_lineno or line) + 1)
                return JumpTarget(lines, _top(loop), _assignment(loop))
    return None


def _block_at(statements: list[ast.stmt], line: int) -> ast.With | None:
    for each in statements:
        if isinstance(each, ast.With) and each.lineno <= line < max(each.body[0].lineno, each.lineno + 1):
            return each
        if isinstance(each, ast.If) and (found := _block_at([*each.body, *each.orelse], line)):
            return found
    return None


def _top(loop: ast.For) -> int:
    first = loop.body[0]
    return min([first.lineno, *(each.lineno for each in getattr(first, "decorator_list", ()))])


def _assignment(loop: ast.For) -> CodeType:
    return compile(f"{ast.unparse(loop.target)} = {_VALUE}", "<tp.steps>", "exec")
