"""Compiles a file with its training loops and generators made resumable. All other code stays as it is."""

import ast
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType
from typing import Any

from torchpass_hpc.source import files, loop_detection, resumable_generators
from torchpass_hpc.source.files import File, Function, Loop
from torchpass_hpc.source.loop_detection import Role
from torchpass_hpc.source.templates import CALLS, expression, fill

_WRAPPING = ("enumerate", "zip", "islice", "itertools.islice")


@dataclass(eq=False)
class Site:
    """A loop that may train."""

    file: File
    node: Loop
    name: str
    """The same in every process."""
    role: Role | None = None
    is_judged: bool = False

    def __str__(self) -> str:
        return f"{self.file.path} line {self.node.lineno}"


sites: list[Site] = []

Choice = Callable[[Loop], Role | None]


def compile_file(file: File) -> CodeType | None:
    """None if there is nothing to rewrite."""
    rewriter, tree = _Rewriter(file, None), file.parse_again()
    rewriter.visit(tree)
    return compile(tree, file.path, "exec", dont_inherit=True) if rewriter.has_changed else None


def compile_function(file: File, code: CodeType, choose: Choice) -> CodeType:
    """One function of a file that is not the script's. `choose` says which of its loops train."""
    tree, place = file.parse_again(), (code.co_name, code.co_firstlineno)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and (node.name, files.first_line(node)) == place:
            _Rewriter(file, choose).visit(node)
            break
    waiting = [compile(tree, file.path, "exec", dont_inherit=True)]
    while (waiting[-1].co_name, waiting[-1].co_firstlineno) != place:
        waiting += [each for each in waiting.pop().co_consts if isinstance(each, CodeType)]
    return waiting[-1]


class _Rewriter(ast.NodeTransformer):
    def __init__(self, file: File, choose: Choice | None) -> None:
        self.has_changed = False
        self._file = file
        self._choose = choose
        self._originals = {
            _place(node): node for node in ast.walk(file.tree) if isinstance(node, Loop | ast.Try)
        }
        self._scope = "<module>"
        self._shared = ""
        self._count = 0
        self._depth = 0
        self._is_generator = False

    def visit_FunctionDef(self, node: Function) -> Any:
        # The compiler must see the model as it is under torchrun.
        decorators = "".join(map(ast.unparse, node.decorator_list))
        if node.name == "forward" or "compile" in decorators or "jit" in decorators:
            return node
        outer = self._scope, self._depth, self._is_generator, self._shared
        self._shared = ", ".join(_shared_names(node))
        self._scope, self._depth, self._is_generator = node.name, 0, resumable_generators.is_generator(node)
        self.generic_visit(node)
        if self._is_generator and isinstance(node, ast.FunctionDef):
            self.has_changed |= resumable_generators.make_resumable(node)
        self._scope, self._depth, self._is_generator, self._shared = outer
        return node

    def visit_AsyncFunctionDef(self, node: Function) -> Any:
        return node

    def visit_For(self, node: ast.For) -> Any:
        if (number := self._enter(node)) is None:
            return node
        loop = f"__torchpass_{number}__"
        template = f"""
with {CALLS}.loop({number}, SOURCE, lambda: [{self._shared}]) as {loop}:
    for TARGET in {loop}:
        with {loop}.turn: BODY
    else: OTHERWISE"""
        holes = {"TARGET": node.target, "BODY": node.body, "OTHERWISE": node.orelse}
        return fill(template, node, SOURCE=_readable(node.iter), **holes)

    def visit_While(self, node: ast.While) -> Any:
        if (number := self._enter(node)) is None:
            return node
        loop = f"__torchpass_{number}__"
        template = f"""
with {CALLS}.loop({number}, {CALLS}.Forever(), lambda: [{self._shared}]) as {loop}:
    for __torchpass_turn__ in {loop}:
        with {loop}.turn:
            if TEST: BODY
            else: __torchpass_turn__.end()
    else: OTHERWISE"""
        return fill(template, node, TEST=node.test, BODY=node.body, OTHERWISE=node.orelse)

    def visit_Try(self, node: ast.Try) -> Any:
        """A handler that skips a bad batch, or saves in an emergency, is not meant for a peer's failure."""
        original = self._originals[_place(node)]
        self.generic_visit(node)
        if self._depth or loop_detection.trains(original.body):
            for handler in node.handlers:
                handler.body[:0] = fill(f"{CALLS}.pass_on_fault()", handler)
                self.has_changed = True
        return node

    def visit_Call(self, node: ast.Call) -> Any:
        name, is_single = getattr(node.func, "id", ""), len(node.args) == 1 and not node.keywords
        if name == "next" and node.args and ast.unparse(node.args[0]).startswith("iter("):
            return node
        self.generic_visit(node)
        if name == "iter" and is_single and not isinstance(node.args[0], ast.Starred):
            node.args = [expression(f"{CALLS}.readable(SOURCE)", node, SOURCE=node.args[0])]
            self.has_changed = True
        return node

    def visit_Assign(self, node: ast.Assign) -> Any:
        """Reading a frame's variables refreshes the dict that `locals()` has given out."""
        self.generic_visit(node)
        is_locals = isinstance(node.value, ast.Call) and getattr(node.value.func, "id", "") == "locals"
        if is_locals and self._scope != "<module>":
            node.value = expression("VALUE.copy()", node, VALUE=node.value)
            self.has_changed = True
        return node

    def _enter(self, node: Loop) -> int | None:
        """Rewrites what is inside. Returns the number of the loop's site, if it gets one."""
        original = self._originals[_place(node)]
        assert isinstance(original, Loop)
        role = self._choose(original) if self._choose else None
        may_train = not self._is_generator and bool(
            role if self._choose else loop_detection.may_train(original)
        )
        self._depth += may_train
        self.generic_visit(node)
        self._depth -= may_train
        if not may_train:
            return None
        self._count += 1
        self.has_changed = True
        name = f"{self._file.path.rpartition('/')[2]} {self._scope} {self._count}"
        sites.append(Site(self._file, original, name, role, is_judged=role is not None))
        return len(sites) - 1


def _shared_names(function: Function) -> list[str]:
    """Those of its variables that a function, lambda or generator expression in it mentions."""
    own = list(files.in_scope(function))
    inner = (
        each
        for node in own
        if isinstance(node, Function | ast.Lambda | ast.GeneratorExp)
        for each in ast.walk(node)
    )
    bound = {node.id for node in own if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    bound |= {node.arg for node in own if isinstance(node, ast.arg)}
    return sorted(bound.intersection(node.id for node in inner if isinstance(node, ast.Name)))


def _place(node: ast.stmt) -> tuple[int, int]:
    return node.lineno, node.col_offset


def _readable(source: ast.expr) -> ast.expr:
    """`enumerate(x)` would open `x` before the loop could."""
    if isinstance(source, ast.Call) and (name := ast.unparse(source.func)) in _WRAPPING:
        count = len(source.args) if name == "zip" else 1
        source.args[:count] = [
            each if isinstance(each, ast.Starred) else _readable(each) for each in source.args[:count]
        ]
        return source
    return expression(f"{CALLS}.readable(SOURCE, True)", source, SOURCE=source)
