"""What a frame that waits in a statement holds outside its variables, where no restore can reach it."""

import ast
import functools
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

from torchpass_hpc.source import files, name_usage
from torchpass_hpc.source.files import File, Function, Loop, last_name

# What these remember is the same each time that they are entered.
_UNCHANGING = ("tqdm.", "contextlib.nullcontext", "torch.autocast", "torch.amp.", "torch.cuda.amp.")
_SCOPES = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp, ast.Lambda)


class Held(NamedTuple):
    """By one of the statements that the frame is in."""

    statement: ast.stmt | None
    obstacle: str = ""
    objects: tuple[str, ...] = ()
    """Expressions for what it has already looked up, such as the list in `losses.append(train())`."""


@functools.cache
def held_by(path: str, code: CodeType, line: int, callee: str | None) -> tuple[Held, ...]:
    """From the outermost statement in. The frame is in a call of `callee`, or else at the top of a loop."""
    file = files.read(path)
    node: ast.AST | None = file.scope(code.co_name, code.co_firstlineno) if file else None
    found: list[Held] = []
    while file and node:
        inside = [each for _, each in files.statements(node, is_deep=False) if _is_child(each, node, line)]
        if len(inside) != 1 or not isinstance(statement := inside[0], ast.stmt):
            break
        body = getattr(statement, "body", None) or getattr(statement, "cases", None)
        if callee is None and isinstance(statement, Loop) and line < _body_line(statement):
            return (*found, Held(statement))
        if callee is not None and (not body or line < getattr(body[0], "lineno", line)):
            return (*found, _in_call(statement, callee))
        if line == statement.lineno:
            break
        found.append(_in_block(file, statement, line))
        node = statement
    return (*found, Held(None, "a statement that cannot be followed"))


@functools.cache
def rebound_shared_variable(path: str, code: CodeType, line: int) -> str:
    """One that an inner function from before that line uses, and that may get a new value afterwards."""
    file = files.read(path)
    if not (scope := file and file.scope(code.co_name, code.co_firstlineno)):
        return ""
    own = list(files.in_scope(scope))
    inner = (each for each in own if isinstance(each, Function | ast.Lambda | ast.GeneratorExp))
    used = [node for each in inner if each.lineno < line for node in ast.walk(each)]
    names = (each for each in own if isinstance(each, ast.Name) and not isinstance(each.ctx, ast.Load))
    rebound = {each.id for each in names if each.lineno >= line}
    rebound.update(name for each in ast.walk(scope) if isinstance(each, ast.Nonlocal) for name in each.names)
    return min(rebound.intersection(code.co_cellvars, map(last_name, used)), default="")


def is_made_in_heading(loop: ast.stmt | None, iterator: object) -> bool:
    """Whether the `for` makes an iterator of that kind itself, so that no variable holds it."""
    nodes = list(ast.walk(loop.iter)) if isinstance(loop, ast.For) else []
    names = (last_name(each.func) for each in nodes if isinstance(each, ast.Call))
    return type(iterator).__name__ in names and not any(isinstance(each, ast.NamedExpr) for each in nodes)


def _is_child(child: ast.AST, node: ast.AST, line: int) -> bool:
    is_around = getattr(child, "lineno", line + 1) <= line <= getattr(child, "end_lineno", 0)
    return is_around and child in ast.iter_child_nodes(node)


def _body_line(loop: Loop) -> int:
    return max(loop.body[0].lineno, loop.lineno + 1)


def _in_block(file: File, statement: ast.stmt, line: int) -> Held:
    match statement:
        case ast.If() | ast.While():
            return Held(statement)
        case ast.Try(finalbody=last) if not (last and line >= last[0].lineno):
            return Held(statement)
        case ast.For() if line <= (statement.body[-1].end_lineno or 0):
            return Held(statement, "a plain `for` loop")
        case ast.With():
            others = [each for each in statement.items if not _is_unchanging(file, each.context_expr)]
            if all(_is_open_file(each) for each in others):
                return Held(statement, "", tuple(ast.unparse(each.optional_vars or each) for each in others))
            return Held(statement, "a `with` block")
    return Held(None, "a statement that cannot be followed")


def _is_unchanging(file: File, manager: ast.expr) -> bool:
    return isinstance(manager, ast.Call) and name_usage.full_name(file, manager.func).startswith(_UNCHANGING)


def _is_open_file(item: ast.withitem) -> bool:
    is_open = isinstance(call := item.context_expr, ast.Call) and last_name(call.func) == "open"
    return is_open and isinstance(item.optional_vars, ast.Name)


def _in_call(statement: ast.stmt, callee: str) -> Held:
    refused = Held(statement, "a statement that has worked out a value before its call")
    match statement:
        case ast.Expr() | ast.Assign() | ast.AnnAssign() | ast.Return():
            value = statement.value
        case ast.If() | ast.While():
            value = statement.test
        case _:
            return refused
    nodes = list(ast.walk(value)) if value else []
    calls = [each for each in nodes if isinstance(each, ast.Call)]
    named = [each for each in calls if last_name(each.func) == callee]
    if not named:  # It is called under another name, unless it is passed to native code.
        return Held(statement) if calls == [value] and callee not in map(last_name, nodes) else refused
    objects = [each for call in named for each in _before(nodes[0], call)]
    return refused if None in objects else Held(statement, "", tuple(filter(None, objects)))


def _before(node: ast.AST, call: ast.Call) -> Iterator[str | None]:
    """The objects that are looked up on the way to the call. None for any other value."""
    while node is not call:
        children = [each for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr | ast.keyword)]
        if isinstance(node, _SCOPES):
            yield None
            return
        inner = next(each for each in children if call in ast.walk(each))
        earlier = children if isinstance(node, ast.Dict) else children[: children.index(inner)]
        for each in () if isinstance(node, ast.IfExp | ast.BoolOp) else earlier:
            if each is getattr(node, "func", None):
                owner = each.value if isinstance(each, ast.Attribute) else each
                yield ast.unparse(owner) if _is_path(owner) else None
            elif each is not inner and not isinstance(each, ast.Constant):
                yield None
        node = inner


def _is_path(node: ast.AST) -> bool:
    if isinstance(node, ast.Subscript):
        return isinstance(node.slice, ast.Constant) and _is_path(node.value)
    return _is_path(node.value) if isinstance(node, ast.Attribute) else isinstance(node, ast.Name)
