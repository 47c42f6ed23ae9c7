"""Which of a frame's variables the script will never read again, before it has given them new values.

Those need not be carried: the last batch and its logits, and whatever only the set-up used.
"""

import ast
import dis
import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from types import CodeType

from torchpass_hpc.source import files, name_usage
from torchpass_hpc.source.files import File, Function, Loop, last_name

Names = frozenset[str]

_EVERYTHING = "*"
_BY_NAME = ("locals", "globals", "eval", "exec")
_FRAMES = ("f_locals", "f_globals", "__globals__")
# Context managers that are known to let every exception through.
_STRICT = ("torch.", "contextlib.nullcontext", "tqdm.", "torchpass_hpc.")
_STRICT_METHODS = ("no_sync", "autocast", "accumulate")
_NONE: Names = frozenset()


def dead_variables(code: CodeType, line: int, is_at_loop_top: bool) -> Names:
    """For a frame that waits in a call on that line, or between two iterations of the loop there."""
    is_module = code.co_name == "<module>"
    if any(_looks_into_frames(file) or (is_module and _looks_into_main(file)) for file in files.indexed):
        return _NONE
    return _dead(code.co_filename, code, line, is_at_loop_top)


def globals_used(code: CodeType) -> Iterator[str]:
    """By that code, and by the functions in it."""
    for each in dis.get_instructions(code):
        if each.opname in ("LOAD_GLOBAL", "LOAD_NAME", "DELETE_GLOBAL", "STORE_GLOBAL"):
            yield each.argval
    yield from _globals_read(code)


@functools.cache
def _dead(path: str, code: CodeType, line: int, is_at_loop_top: bool) -> Names:
    file = files.read(path)
    if not (scope := file and file.scope(code.co_name, code.co_firstlineno)):
        return _NONE
    assert file
    flow = _Flow(file, line, is_at_loop_top)
    flow.block(scope.body, _NONE, _Exits())
    shared = {*code.co_cellvars, *code.co_freevars} if isinstance(scope, Function) else {*_globals_read(code)}
    if flow.found is None or _EVERYTHING in flow.found or shared.intersection(_BY_NAME):
        return _NONE
    known = {name for node in ast.walk(scope) for name in _bound(node)}
    return frozenset(known - flow.found - shared)


def _globals_read(code: CodeType) -> Iterator[str]:
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from globals_used(inner)


@functools.cache
def _looks_into_frames(file: File) -> bool:
    return any(isinstance(node, ast.Attribute) and node.attr in _FRAMES for node in ast.walk(file.tree))


@functools.cache
def _looks_into_main(file: File) -> bool:
    """As with `import __main__` or `sys.modules[__name__]`, but not `__name__ == "__main__"`."""
    nodes = list(ast.walk(file.tree))
    compared = {
        each for node in nodes if isinstance(node, ast.Compare) for each in ast.iter_child_nodes(node)
    }
    for node in nodes:
        if "__main__" in (getattr(node, field, None) for field in ("name", "module", "value")):
            if node not in compared:
                return True
        elif isinstance(node, ast.Subscript | ast.Call):
            target = node.value if isinstance(node, ast.Subscript) else node.func
            is_lookup = name_usage.full_name(file, target).startswith(
                ("sys.modules", "importlib.import_module")
            )
            if is_lookup and any(last_name(each) in ("__name__", "__module__") for each in ast.walk(node)):
                return True
    return False


def _may_swallow(file: File, manager: ast.expr, depth: int = 0) -> bool:
    """Whether `with manager:` may go on after an exception in its block."""
    if isinstance(manager, ast.IfExp):
        return _may_swallow(file, manager.body, depth) or _may_swallow(file, manager.orelse, depth)
    if isinstance(manager, ast.Name):
        values = _values_of(file, manager.id)
        return (
            depth > 1 or not values or any(not each or _may_swallow(file, each, depth + 1) for each in values)
        )
    if not isinstance(manager, ast.Call):
        return True
    name = last_name(manager.func)
    if full_name := name_usage.full_name(file, manager.func):
        is_rebound = isinstance(manager.func, ast.Name) and _values_of(file, name)
        return bool(is_rebound) or not full_name.startswith(_STRICT)
    if isinstance(manager.func, ast.Name):
        return name != "open" or bool(_values_of(file, name))
    return name not in _STRICT_METHODS or bool(files.methods.get(name) or files.functions.get(name))


@functools.cache
def _values_of(file: File, name: str) -> list[ast.expr | None]:
    """All that the file binds to the name, imports aside. None stands for a value that cannot be told."""
    nodes = list(ast.walk(file.tree))
    assigned = {each: node.value for node in nodes if isinstance(node, ast.Assign) for each in node.targets}
    return [
        assigned.get(node) if isinstance(node, ast.Name) else None
        for node in nodes
        if (isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Store))
        or (isinstance(node, ast.arg) and node.arg == name)
        or (isinstance(node, Function | ast.ClassDef) and node.name == name)
    ]


@dataclass(frozen=True)
class _Exits:
    """What is live where each kind of jump lands."""

    on_break: Names = _NONE
    on_continue: Names = _NONE
    on_error: Names = _NONE


class _Flow:
    """Goes backwards: from what is live after a statement to what is live before it."""

    def __init__(self, file: File, line: int, is_at_loop_top: bool) -> None:
        self._file = file
        self.found: Names | None = None
        self._line = line
        self._is_at_loop_top = is_at_loop_top

    def block(self, statements: list[ast.stmt], live: Names, exits: _Exits) -> Names:
        for statement in reversed(statements):
            after, live = live, self._statement(statement, live, exits) | exits.on_error
            if self._line in _own_lines(statement) and not (
                self._is_at_loop_top and isinstance(statement, Loop)
            ):
                self._note(live | after)
        return live

    def _note(self, live: Names) -> None:
        self.found = live | (self.found or _NONE)

    def _statement(self, node: ast.stmt, after: Names, exits: _Exits) -> Names:
        match node:
            case ast.Break():
                return exits.on_break
            case ast.Continue():
                return exits.on_continue
            case ast.For() | ast.While():
                return self._loop(node, after, exits)
            case ast.If():
                return (
                    _read(node.test)
                    | self.block(node.body, after, exits)
                    | self.block(node.orelse, after, exits)
                )
            case ast.With():
                swallows = any(_may_swallow(self._file, item.context_expr) for item in node.items)
                live = self.block(
                    node.body, after, replace(exits, on_error=exits.on_error | after) if swallows else exits
                )
                for item in reversed(node.items):
                    live = live - _assigned(item.optional_vars) | _read(item)
                # The first manager may swallow an exception from the second, before that has given its value.
                live |= after if swallows and len(node.items) > 1 else _NONE
                return live
            case ast.Try():
                last = self.block(node.finalbody, _NONE, exits)
                # Again, for a frame that waits in it: any way out may follow.
                self.block(node.finalbody, after | exits.on_break | exits.on_continue, exits)
                exits = replace(exits, on_error=exits.on_error | last)
                handled = _NONE.union(
                    *(_read(each.type) | self.block(each.body, after | last, exits) for each in node.handlers)
                )
                rest = self.block(node.orelse, after | last, exits)
                return self.block(node.body, rest, replace(exits, on_error=exits.on_error | handled))
            case ast.Assign():
                return after.difference(*map(_assigned, node.targets)) | _read(node)
            case ast.AnnAssign() if node.value:
                return after - _assigned(node.target) | _read(node)
            case ast.FunctionDef() | ast.Import() | ast.ImportFrom():
                return after.difference(_bound(node)) | _read(node)
        jumps = any(isinstance(each, ast.Break | ast.Continue) for each in ast.walk(node))
        return after | _read(node) | (exits.on_break | exits.on_continue if jumps else _NONE)

    def _loop(self, node: Loop, after: Names, exits: _Exits) -> Names:
        top = self.block(node.orelse, after, exits)
        for _ in range(2):  # The second round sees what an iteration leaves for the next.
            turn = self.block(node.body, top, replace(exits, on_break=after, on_continue=top))
            if isinstance(node, ast.For):
                top |= turn - _assigned(node.target) | _read(node.target)
            else:
                top |= turn | _read(node.test)
        if self._is_at_loop_top and self._line in _own_lines(node):
            self._note(top | after | exits.on_error)
        return top | (_read(node.iter) if isinstance(node, ast.For) else _NONE)


def _own_lines(node: ast.stmt) -> range:
    """Without those of the statements in it that `_Flow` visits."""
    if isinstance(node, Loop | ast.If | ast.With | ast.Try):
        return range(node.lineno, max(node.lineno + 1, node.body[0].lineno))
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


@functools.cache
def _read(node: ast.AST | None) -> Names:
    if node is None:
        return _NONE
    if isinstance(node, ast.Name):
        name = _EVERYTHING if node.id in _BY_NAME else node.id
        return _NONE if isinstance(node.ctx, ast.Store) else frozenset([name])
    if isinstance(node, Function | ast.Lambda):  # What its body reads is shared, and never dead.
        return _read(node.args).union(*map(_read, getattr(node, "decorator_list", ())))
    names = _NONE.union(*map(_read, ast.iter_child_nodes(node)))
    if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        return names | {node.target.id}
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        is_by_name = node.func.id in ("vars", "dir") and not node.args
        return names | {_EVERYTHING} if is_by_name else names
    if isinstance(node, ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp):
        own = _NONE.union(*(_assigned(each.target) for each in node.generators))
        return names - own | _read(node.generators[0].iter)
    return names


def _assigned(target: ast.expr | None) -> Names:
    if isinstance(target, ast.Tuple | ast.List):
        return _NONE.union(*map(_assigned, target.elts))
    if isinstance(target, ast.Starred):
        return _assigned(target.value)
    return frozenset([target.id]) if isinstance(target, ast.Name) else _NONE


def _bound(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Name):
        return [node.id]
    if isinstance(node, ast.arg):
        return [node.arg]
    if isinstance(node, ast.Import | ast.ImportFrom):
        return [alias.asname or alias.name.partition(".")[0] for alias in node.names]
    return [node.name] if isinstance(node, Function) else []
