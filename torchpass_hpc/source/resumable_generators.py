"""Rewrites a generator so that a new one can be sent straight to any of its `yield`s.

While `SKIP` names a yield, every statement before it is passed over. The iterators of its loops are kept in
variables, so that its variables are all there is to a generator that waits there.
"""

import ast
import dis
from types import CodeType
from typing import NamedTuple

from torchpass_hpc.source import files
from torchpass_hpc.source.templates import CALLS, expression, fill

PLACE = "__torchpass_yield__"
_SKIP = "__torchpass_skip__"
_FOR = dis.opmap["FOR_ITER"]
_ITEM = "__torchpass_item__"
_HARMLESS_DECORATORS = ("staticmethod", "classmethod", "no_grad", "inference_mode", "override")


class _Unsuitable(Exception):
    pass


class Yield(NamedTuple):
    lines: range
    iterators: tuple[str, ...]
    """The variables for the iterators of the loops around it, from the outermost."""
    is_in_handler: bool


def yields_of(function: ast.FunctionDef) -> list[Yield]:
    """Of one that can be made resumable, in the order of their numbers."""
    rewriter = _Rewriter()
    rewriter.block(function.body)
    return rewriter.yields


def is_resumable(code: CodeType) -> bool:
    """A generator expression with one `for` is so by itself: all its state is in its iterator."""
    return PLACE in code.co_varnames or (code.co_name == "<genexpr>" and code.co_code[::2].count(_FOR) == 1)


def is_generator(node: ast.AST) -> bool:
    return any(isinstance(each, ast.Yield | ast.YieldFrom) for each in files.in_scope(node))


def make_resumable(function: ast.FunctionDef) -> bool:
    """Leaves alone one that yields inside `with`, under `finally` or in the middle of an expression."""
    if not all(
        ast.unparse(each).removesuffix("()").endswith(_HARMLESS_DECORATORS)
        for each in function.decorator_list
    ):
        return False
    declarations = [each for each in files.in_scope(function) if isinstance(each, ast.Global | ast.Nonlocal)]
    head = function.body[:1] if ast.get_docstring(function) is not None else []
    try:
        body = _Rewriter().block(function.body[len(head) :])
    except _Unsuitable:
        return False
    if any(each not in function.body for each in declarations):
        return False
    function.body = [*head, *declarations, *fill(f"{_SKIP} = {CALLS}.arrival()", function), *body]
    return True


class _Rewriter:
    """Numbers the yields from 1, in the order of the source. The original statements are not changed."""

    def __init__(self) -> None:
        self.yields: list[Yield] = []
        self._iterators = 0
        self._open: list[str] = []
        self._handlers = 0

    @property
    def _yields(self) -> int:
        return len(self.yields)

    def _note_yield(self, node: ast.stmt, *delegate: str) -> None:
        lines = range(node.lineno, (node.end_lineno or node.lineno) + 1)
        self.yields.append(Yield(lines, (*self._open, *delegate), self._handlers > 0))

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        result: list[ast.stmt] = []
        for statement in statements:
            if isinstance(statement, ast.Global | ast.Nonlocal):
                continue
            if isinstance(statement, files.Function | ast.ClassDef) or not is_generator(statement):
                result += fill(f"if not {_SKIP}: BODY", statement, BODY=[statement])
            else:
                body = self._statement(statement)
                result += fill(f"if {_SKIP} <= {self._yields}: BODY", statement, BODY=body)
        return result

    def _statement(self, node: ast.stmt) -> list[ast.stmt]:
        match node:
            case ast.Expr(ast.Yield(value)) | ast.Assign(_, ast.Yield(value)):
                return self._yield(node, value or expression("None", node))
            case ast.Expr(ast.YieldFrom(value)):
                return self._delegation(node, value)
            case ast.If():
                return self._branch("if", node, node.test, [])
            case ast.While():
                return self._branch("while", node, node.test, [])
            case ast.For():
                return self._for(node)
            case ast.Try(finalbody=[]):
                return self._try(node)
        raise _Unsuitable

    def _yield(self, node: ast.Expr | ast.Assign, value: ast.expr) -> list[ast.stmt]:
        self._note_yield(node)
        new = expression(f"(yield ({_SKIP} := 0) if {_SKIP} else VALUE)", node, VALUE=_plain(value))
        statement = ast.Assign(node.targets, new) if isinstance(node, ast.Assign) else ast.Expr(new)
        return [*fill(f"{PLACE} = {self._yields}", node), ast.copy_location(statement, node)]

    def _delegation(self, node: ast.stmt, source: ast.expr) -> list[ast.stmt]:
        iterator = self._new_iterator()
        self._note_yield(node, iterator)
        template = f"""
{PLACE} = {self._yields}
if {_SKIP}:
    yield ({_SKIP} := 0)
else:
    {iterator} = {CALLS}.iterate(SOURCE)
yield from {iterator}
del {iterator}"""
        return fill(template, node, SOURCE=_plain(source))

    def _branch(
        self, keyword: str, node: ast.If | files.Loop, test: ast.expr, first: list[ast.stmt]
    ) -> list[ast.stmt]:
        body, last = [*first, *self.block(node.body)], self._yields
        if isinstance(node, ast.For):
            self._open.pop()
        template = f"{keyword} {_SKIP} <= {last} if {_SKIP} else TEST: BODY\nelse: OTHERWISE"
        return fill(template, node, TEST=_plain(test), BODY=body, OTHERWISE=self.block(node.orelse))

    def _for(self, node: ast.For) -> list[ast.stmt]:
        iterator = self._new_iterator()
        self._open.append(iterator)
        test = expression(f"({_ITEM} := {CALLS}.fetch({iterator})) is not {CALLS}.END", node)
        first = fill(f"if not {_SKIP}: TARGET = {_ITEM}", node, TARGET=node.target)
        template = f"if not {_SKIP}: {iterator} = {CALLS}.iterate(SOURCE)\nLOOP\n{iterator} = None"
        return fill(template, node, SOURCE=_plain(node.iter), LOOP=self._branch("while", node, test, first))

    def _try(self, node: ast.Try) -> list[ast.stmt]:
        """A handler is entered by raising its exception."""
        body, handlers = self.block(node.body), []
        for handler in node.handlers:
            self._handlers += 1
            before, handled = self._yields, self.block(handler.body)
            self._handlers -= 1
            if self._yields > before:
                if not isinstance(handler.type, ast.Name) or len(node.handlers) > 1:
                    raise _Unsuitable
                body += fill(f"if {before} < {_SKIP} <= {self._yields}: raise {handler.type.id}", node)
            handlers.append(
                ast.copy_location(ast.ExceptHandler(handler.type, handler.name, handled), handler)
            )
        return [ast.copy_location(ast.Try(body, handlers, self.block(node.orelse), []), node)]

    def _new_iterator(self) -> str:
        self._iterators += 1
        return f"_iterator_{self._iterators}_"


def _plain(value: ast.expr) -> ast.expr:
    if is_generator(ast.Expr(value)):
        raise _Unsuitable
    return value
