"""Builds new statements that take the line of the one that they stand for, so that tracebacks stay true."""

import ast
from typing import Any

CALLS = "__torchpass__"
"""The builtin through which rewritten code reaches `transparent.calls`."""


def fill(template: str, at: ast.stmt | ast.expr | ast.excepthandler, **holes: Any) -> list[ast.stmt]:
    """A name in capitals stands for the expression, or the list of statements, that `holes` gives it."""
    tree = ast.parse(template)
    for node in ast.walk(tree):
        if "lineno" in node._attributes:
            vars(node).update(lineno=at.lineno, end_lineno=at.lineno)
            vars(node).update(col_offset=at.col_offset, end_col_offset=at.col_offset)
    filled: ast.Module = _Filler(holes).visit(tree)
    return filled.body


def expression(template: str, at: ast.stmt | ast.expr, **holes: Any) -> ast.expr:
    (statement,) = fill(template, at, **holes)
    assert isinstance(statement, ast.Expr)
    return statement.value


class _Filler(ast.NodeTransformer):
    def __init__(self, holes: dict[str, Any]) -> None:
        self._holes = holes

    def visit_Expr(self, node: ast.Expr) -> Any:
        hole = self._holes.get(getattr(node.value, "id", ""))
        if isinstance(hole, list):
            return hole or ast.copy_location(ast.Pass(), node)
        return self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> Any:
        return self._holes.get(node.id, node)
