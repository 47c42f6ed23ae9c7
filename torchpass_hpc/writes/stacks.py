"""Tells from a thread's stack, innermost frame first, what it is waiting for."""

import ast
import functools
import linecache
import queue
import threading
from types import CodeType, FrameType

_PUT, _GET = queue.Queue.put.__code__, queue.Queue.get.__code__
_RESTS = ("sleep", "wait")


def waits_to_put(stack: list[FrameType]) -> bool:
    return len(stack) > 1 and _is_waiting(stack[0]) and stack[1].f_code is _PUT


def waits_to_get(stack: list[FrameType]) -> bool:
    return len(stack) > 1 and _is_waiting(stack[0]) and stack[1].f_code is _GET


def waits_without_timeout(stack: list[FrameType]) -> bool:
    return bool(stack) and _is_waiting(stack[0]) and stack[0].f_locals.get("timeout") is None


def rests_between_turns(stack: list[FrameType]) -> bool:
    """Whether it sleeps in a `while` loop after which it calls nothing more, as a monitor does."""
    places = _places(stack)
    if not places or not _is_rest(*places[0]):
        return False
    positions = [_position(*place) for place in places]
    return any(is_in_loop for is_in_loop, _ in positions) and all(is_last for _, is_last in positions)


def is_mere_loop(stack: list[FrameType]) -> bool:
    """Whether the thread's function begins with the loop that it is in, so that it can be begun again."""
    return any(_is_in_first_loop(*place) for place in _places(stack)[-1:])


def _places(stack: list[FrameType]) -> list[tuple[CodeType, int]]:
    return [
        (each.f_code, each.f_lineno or 0) for each in stack if each.f_code.co_filename != threading.__file__
    ]


@functools.cache
def _is_in_first_loop(code: CodeType, line: int) -> bool:
    for node in _nodes(code):
        match node:
            case ast.Global() | ast.Nonlocal() | ast.Expr(value=ast.Constant()) | ast.Constant():
                continue
            case ast.While() | ast.For(iter=ast.Call(func=ast.Name(id="iter"), args=[_, _])):
                return _covers(node, line)
        break
    return False


def _is_waiting(frame: FrameType) -> bool:
    return frame.f_code is threading.Condition.wait.__code__


@functools.cache
def _is_rest(code: CodeType, line: int) -> bool:
    calls = (node for node in _nodes(code) if isinstance(node, ast.Call) and _covers(node, line))
    return any(getattr(call.func, "attr", getattr(call.func, "id", "")) in _RESTS for call in calls)


@functools.cache
def _position(code: CodeType, line: int) -> tuple[bool, bool]:
    """Whether the line is in a `while` loop, and whether no call follows that loop, or else the line."""
    nodes = _nodes(code)
    loops = [node for node in nodes if isinstance(node, ast.While) and _covers(node, line)]
    end = max((loop.body[-1].end_lineno or line for loop in loops), default=line)
    is_followed = any(isinstance(node, ast.Call) and node.lineno > end for node in nodes)
    is_repeated = any(isinstance(node, ast.For) and _covers(node, line) for node in nodes)
    is_followed = is_followed or any(_is_amid_turn(loop, line) for loop in loops)
    return bool(loops), bool(nodes) and not is_followed and (bool(loops) or not is_repeated)


def _is_amid_turn(loop: ast.While, line: int) -> bool:
    """Whether one turn of the loop makes calls both before the line and after it."""
    sides = set()
    for node in ast.walk(loop):
        for block in (getattr(node, name, None) for name in ("body", "orelse", "finalbody")):
            if isinstance(block, list) and any(_covers(each, line) for each in block):
                if isinstance(block[-1], ast.Continue):  # The turn ends with this block.
                    return any(_has_call(each) for each in block if each.lineno > line)
                others = (each for each in block if _has_call(each) and not _covers(each, line))
                sides |= {each.lineno < line for each in others}
    return len(sides) == 2


def _has_call(node: ast.AST) -> bool:
    return any(isinstance(each, ast.Call) for each in ast.walk(node))


def _covers(node: ast.stmt | ast.expr, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)


@functools.cache
def _nodes(code: CodeType) -> list[ast.AST]:
    """Of the function. Empty if its source cannot be read."""
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    except (SyntaxError, ValueError):
        return []
    wanted = code.co_name, code.co_firstlineno
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and (node.name, _first_line(node)) == wanted:
            return [inner for statement in node.body for inner in ast.walk(statement)]
    return []


def _first_line(function: ast.FunctionDef) -> int:
    return min([function.lineno, *(each.lineno for each in function.decorator_list)])
