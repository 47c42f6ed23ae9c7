"""Where the script's source has a name."""

import ast
import functools
import sys
from collections.abc import Iterable, Iterator

from torchpass_hpc.source import files
from torchpass_hpc.source.files import File, last_name

_BY_COMPUTED_NAME = ("vars", "__dict__", "attrgetter", "methodcaller", "__getattribute__", "eval", "exec")


def may_be_read(name: str) -> bool:
    """Whether anything in the source could get at an attribute of that name once training has begun."""
    return any(name in _read_late(file) or _computes_names(file) for file in files.indexed)


def is_assigned_attribute(name: str) -> bool:
    return any(name in _assigned_attributes(file) for file in files.indexed)


def is_used_as_attribute(name: str) -> bool:
    return name in _all_attributes(tuple(files.indexed))


def is_given_a_fileno(name: str) -> bool:
    return name in _given_filenos(tuple(files.indexed))


def assigned_from_outside() -> frozenset[str]:
    """The attributes that are assigned on anything but `self`."""
    return _assigned_from_outside(tuple(files.indexed))


def assigned_in_modules() -> Iterator[tuple[tuple[str, str], str]]:
    """For `a.b.c = ...` under `import a`: the module, the way from there to the owner, and the attribute.

    `setattr(a.b, "c", ...)` counts too.
    """
    for file in files.indexed:
        for owner, name in (*((node.value, node.attr) for node in _stores(file)), *_setattr_calls(file)):
            parts = full_name(file, owner).split(".")
            module = next((n for n in range(len(parts), 0, -1) if ".".join(parts[:n]) in sys.modules), 0)
            if module:
                yield (".".join(parts[:module]), ".".join(parts[module:])), name


def used_for_effect() -> list[str]:
    """The imported names that are called as a statement or a decorator, or whose items are set."""
    return sorted({name for file in files.indexed for name in _used_for_effect(file)})


def full_name(file: File, node: ast.expr) -> str:
    """Of `nn.Linear` after `from torch import nn`, "torch.nn.Linear". Empty if it is no imported name."""
    if isinstance(node, ast.Attribute):
        owner = full_name(file, node.value)
        return owner and f"{owner}.{node.attr}"
    found = _imports(file).get(node.id, set()) if isinstance(node, ast.Name) else set()
    return next(iter(found)) if len(found) == 1 else ""


def where_assigned(name: str, path: str | None, scope: ast.AST | None, line: int) -> str:
    """Of a variable, its last assignment in `scope` before that line. Of an attribute, its first."""
    if path and scope:
        lines = _assignments(files.in_scope(scope), name, ast.Name)
        defined = (node for node in files.in_scope(scope) if isinstance(node, files.Function | ast.ClassDef))
        lines = lines or [node.lineno for node in defined if node.name == name]
        earlier = [each for each in lines if each <= line]
        first = lines[0] if lines else getattr(scope, "lineno", line or 1)
        return f"{path} line {earlier[-1] if earlier else first}"
    for file in files.indexed:
        if lines := _assignments(ast.walk(file.tree), name, ast.Attribute):
            return f"{file.path} line {lines[0]}"
    return ""


def _assignments(nodes: Iterable[ast.AST], name: str, kind: type[ast.Name | ast.Attribute]) -> list[int]:
    stored = (node for node in nodes if isinstance(node, kind) and isinstance(node.ctx, ast.Store))
    return sorted(node.lineno for node in stored if last_name(node) == name)


@functools.cache
def _imports(file: File) -> dict[str, set[str]]:
    found: dict[str, set[str]] = {}
    for node in ast.walk(file.tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                name = alias.name if alias.asname else alias.name.partition(".")[0]
                found.setdefault(alias.asname or name, set()).add(name)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                full = "" if node.level else f"{node.module}.{alias.name}"
                found.setdefault(alias.asname or alias.name, set()).add(full)
    return found


@functools.cache
def _used_for_effect(file: File) -> set[str]:
    found: list[ast.expr] = []
    for node in ast.walk(file.tree):
        match node:
            case ast.Expr(value=ast.Call(func=used)) | ast.Subscript(value=used, ctx=ast.Store() | ast.Del()):
                found.append(used)
            case ast.FunctionDef(decorator_list=decorators) | ast.ClassDef(decorator_list=decorators):
                found += decorators
    for each in found:
        if isinstance(each, ast.Subscript | ast.Call):
            found.append(each.value if isinstance(each, ast.Subscript) else each.func)
    return {full_name(file, each) for each in found} - {""}


@functools.cache
def _read_late(file: File) -> frozenset[str]:
    """The set-up may call a method of an attribute. Any other use of it may hand it on."""
    repeated = (
        each
        for each in ast.walk(file.tree)
        if isinstance(each, files.Loop | files.Function | ast.Lambda)
        and getattr(each, "name", "") != "__init__"
    )
    late = {node for each in repeated for node in ast.walk(each)}
    calls = (node.func for node in ast.walk(file.tree) if isinstance(node, ast.Call) and node not in late)
    used_in_setup = {each.value for each in calls if isinstance(each, ast.Attribute)}
    return frozenset(
        node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else last_name(node)
        for node in ast.walk(file.tree)
        if not isinstance(getattr(node, "ctx", None), ast.Store) and node not in used_in_setup
    )


@functools.cache
def _computes_names(file: File) -> bool:
    for node in ast.walk(file.tree):
        if isinstance(node, ast.Call) and last_name(node.func) == "getattr":
            if not any(isinstance(each, ast.Constant) for each in node.args[1:2]):
                return True
        elif last_name(node) in _BY_COMPUTED_NAME and (
            last_name(node) != "eval" or isinstance(node, ast.Name)
        ):
            return True
    return False


@functools.cache
def _stores(file: File) -> list[ast.Attribute]:
    attributes = (node for node in ast.walk(file.tree) if isinstance(node, ast.Attribute))
    return [node for node in attributes if isinstance(node.ctx, ast.Store)]


def _setattr_calls(file: File) -> Iterator[tuple[ast.expr, str]]:
    for node in ast.walk(file.tree):
        match node:
            case ast.Call(func=ast.Name(id="setattr"), args=[owner, ast.Constant(value=str(name)), _]):
                yield owner, name


@functools.cache
def _assigned_attributes(file: File) -> frozenset[str]:
    return frozenset(node.attr for node in _stores(file))


@functools.cache
def _attributes(file: File) -> frozenset[str]:
    return frozenset(node.attr for node in ast.walk(file.tree) if isinstance(node, ast.Attribute))


@functools.lru_cache(1)
def _all_attributes(indexed: tuple[File, ...]) -> frozenset[str]:
    """Each snapshot asks for each class, and a large project has hundreds of both classes and files."""
    return frozenset[str]().union(*map(_attributes, indexed))


@functools.lru_cache(1)
def _assigned_from_outside(indexed: tuple[File, ...]) -> frozenset[str]:
    return frozenset(
        node.attr for file in indexed for node in _stores(file) if last_name(node.value) != "self"
    )


@functools.lru_cache(1)
def _given_filenos(indexed: tuple[File, ...]) -> frozenset[str]:
    return frozenset(
        last_name(target)
        for file in indexed
        for node in ast.walk(file.tree)
        if isinstance(node, ast.Assign) and last_name(getattr(node.value, "func", node)) == "fileno"
        for target in node.targets
    )
