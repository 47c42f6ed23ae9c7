"""Finds the functions that a variable may hold: one that was assigned, handed over, wrapped or returned."""

import ast
import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from torchpass_hpc.source import files
from torchpass_hpc.source.files import File, Function, last_name


class Value(NamedTuple):
    node: ast.AST
    place: ast.AST | None
    """The statement or function in which its names are looked up."""


def held_by(callee: ast.expr, place: ast.AST | None) -> list[Value]:
    """Functions and lambdas. A global function or a method that is called by its own name is left out.

    So are classes, which a library of models passes about in great numbers.
    """
    _project.update()
    return _search(tuple(_origins(callee, place)), len(files.indexed))


@functools.cache
def _search(origins: tuple[Value, ...], files_known: int) -> list[Value]:
    waiting, seen = list(origins), dict[Value, None]()  # In the same order in every process.
    while waiting:
        if (value := waiting.pop()) not in seen:
            seen[value] = None
            waiting += _known_sources(value, files_known)
    return [each for each in seen if isinstance(each.node, Function | ast.Lambda)]


@functools.cache
def _known_sources(value: Value, _files_known: int) -> list[Value]:
    return list(_sources(*value))


def _sources(node: ast.AST, place: ast.AST | None) -> Iterator[Value]:
    if isinstance(node, ast.Name | ast.Attribute):
        yield from _origins(node, place)
        if not isinstance(_binder(node, place), Function):
            yield from (Value(each, each) for each in _named(node) if each.name != "__init__")
    elif isinstance(node, ast.IfExp):
        yield from (Value(each, place) for each in (node.body, node.orelse))
    elif isinstance(node, ast.Call):
        makers = _named(node.func) if not _is_of_torch(node.func) else []
        for maker in makers:
            yield from _scope(maker).results
        if not makers:  # A library's wrapper, such as `partial` or `torch.compile`.
            yield from (Value(each, place) for each in node.args[:1])


def _is_of_torch(callee: ast.expr) -> bool:
    return isinstance(callee, ast.Attribute) and last_name(callee.value) == "torch"


def _named(node: ast.AST) -> list[Function]:
    is_method = isinstance(node, ast.Attribute) and last_name(node.value) not in files.modules
    return (files.methods if is_method else files.functions).get(last_name(node), [])


def _origins(node: ast.AST, place: ast.AST | None) -> Iterator[Value]:
    """What is assigned to a variable or an attribute, or passed for a parameter."""
    name = last_name(node)
    if isinstance(node, ast.Attribute) and name not in files.methods:
        assigned = _project.attributes
        owner = _class_of(place) if last_name(node.value) == "self" else None
        yield from assigned.get((owner, name)) or assigned.get((None, name), [])
    elif scope := _binder(node, place):
        yield from _scope(scope).variables[name]
        if isinstance(scope, Function):
            yield from _arguments(scope, name)


def _class_of(place: ast.AST | None) -> ast.AST | None:
    while place and not isinstance(place, ast.ClassDef):
        place = files.holders.get(place)
    return place


def _binder(node: ast.AST, place: ast.AST | None) -> Function | ast.Module | None:
    while place and isinstance(node, ast.Name):
        if isinstance(place, Function | ast.Module) and node.id in _scope(place).variables:
            return place
        place = files.holders.get(place)
    return None


def _arguments(function: Function, name: str) -> Iterator[Value]:
    holder, signature = files.holders.get(function), function.args
    names = [each.arg for each in (*signature.posonlyargs, *signature.args)]
    if name not in (*names, *(each.arg for each in signature.kwonlyargs)):
        return
    called = function.name
    if isinstance(holder, ast.ClassDef):
        names = names["staticmethod" not in map(last_name, function.decorator_list) :]
        called = holder.name if called == "__init__" else called
    for call, place in _project.calls.get(called, ()):
        passed = (*zip(names, call.args, strict=False), *((each.arg, each.value) for each in call.keywords))
        yield from (Value(value, place) for key, value in passed if key == name)


def _assignments(statement: ast.AST) -> Iterator[tuple[ast.expr, Value]]:
    if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
        for target in statement.targets if isinstance(statement, ast.Assign) else [statement.target]:
            yield target, Value(statement.value, statement)


class _Scope:
    def __init__(self, scope: Function | ast.Module) -> None:
        self.variables: dict[str, list[Value]] = defaultdict(list)
        self.results: list[Value] = []
        if isinstance(scope, Function):
            parameters = (*scope.args.posonlyargs, *scope.args.args, *scope.args.kwonlyargs)
            self.variables.update((each.arg, []) for each in parameters)
        for _, statement in files.statements(scope, is_deep=False):
            if isinstance(statement, ast.Return) and statement.value:
                self.results.append(Value(statement.value, statement))
            elif isinstance(statement, Function) and isinstance(scope, Function):
                self.variables[statement.name].append(Value(statement, statement))
            for target, value in _assignments(statement):
                if isinstance(target, ast.Name):
                    self.variables[target.id].append(value)


_scope = functools.cache(_Scope)


class _Project:
    """Only the calls that make up a statement are noted, since reading every expression takes long."""

    def __init__(self) -> None:
        self.attributes: dict[tuple[ast.AST | None, str], list[Value]] = defaultdict(list)
        """By the class that assigns them, and all of a name under None."""
        self.calls: dict[str, list[tuple[ast.Call, ast.AST]]] = defaultdict(list)
        self._files: list[File] = []

    def update(self) -> None:
        if self._files != files.indexed:
            if self._files != files.indexed[: len(self._files)]:
                self.attributes.clear()
                self.calls.clear()
                self._files.clear()
            for file in files.indexed[len(self._files) :]:
                self._add(file)

    def _add(self, file: File) -> None:
        self._files.append(file)
        for _, statement in files.statements(file.tree):
            for target, value in _assignments(statement):
                if isinstance(target, ast.Attribute):
                    for owner in {None, _class_of(statement)}:
                        self.attributes[owner, target.attr].append(value)
            call = getattr(statement, "value", None)
            while isinstance(call, ast.Call):
                self.calls[last_name(call.func)].append((call, statement))
                call = getattr(call.func, "value", None)


_project = _Project()
