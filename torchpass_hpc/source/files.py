"""The parsed files of the script, with those that they import and that have not run yet."""

import ast
import functools
import importlib.util
import os
import sys
import warnings
import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from torchpass_hpc.setup import process
from torchpass_hpc.source.user_code import is_own_file

Function = ast.FunctionDef | ast.AsyncFunctionDef
Loop = ast.For | ast.While


@dataclass(eq=False)
class File:
    path: str
    text: str
    tree: ast.Module
    has_run: bool = False

    def parse_again(self) -> ast.Module:
        """A tree to rewrite."""
        return _parse(self.text, self.path)

    @functools.cached_property
    def checksum(self) -> int:
        """Comments and layout do not count."""
        return zlib.crc32(ast.dump(self.tree).encode())

    def scope(self, name: str, line: int) -> ast.Module | Function | None:
        """By the name and the first line of its code."""
        return self.tree if name == "<module>" else self._functions.get((name, line))

    @functools.cached_property
    def _functions(self) -> dict[tuple[str, int], Function]:
        found = (node for _, node in statements(self.tree) if isinstance(node, Function))
        return {(each.name, first_line(each)): each for each in found}


_files: dict[str, File | None] = {}
indexed: list[File] = []
functions: dict[str, list[Function]] = defaultdict(list)
"""By the name under which they are called. A class's is that of its constructor."""
methods: dict[str, list[Function]] = defaultdict(list)
modules: set[str] = set()
"""Names that stand for one of the script's modules."""
holders: dict[ast.AST, ast.AST] = {}
"""For each statement, the one that it stands in."""


def read(path: str) -> File | None:
    """None if Python will have its own complaint."""
    if path not in _files:
        try:
            text = _text(path)
            _files[path] = File(path, text, _parse(text, path))
        except (OSError, SyntaxError, ValueError, RecursionError):
            _files[path] = None
    return _files[path]


def forget_if_changed(path: str) -> None:
    """The set-up may have written a module after it was indexed."""
    if path in _files and ((file := _files[path]) is None or file.text != _text(path)):
        del _files[path]
        if file in indexed:
            indexed.remove(file)


def index(path: str) -> File | None:
    waiting = [path]
    while waiting:
        if (file := read(waiting.pop())) and file not in indexed:
            indexed.append(file)
            _note_functions(file.tree)
            waiting += _imported(file)
    return read(path)


def forget_all() -> None:
    for known in (_files, indexed, functions, methods, modules, holders):
        known.clear()


def of_module(name: str) -> list[str]:
    """The script's own files among those that `python -m name` would run."""
    parts = [*name.split("."), "__main__"]
    chains = (_chain(root, parts) for root in sys.path)
    return [path for path in next(filter(any, chains), []) if path]


def first_line(function: Function) -> int:
    return min([function.lineno, *(each.lineno for each in function.decorator_list)])


def last_name(node: ast.AST) -> str:
    """The `b` of `a.b` or of `b`. Empty for any other node."""
    return getattr(node, "attr", None) or getattr(node, "id", "")


def in_scope(node: ast.AST) -> Iterator[ast.AST]:
    """What is under the node, without the insides of functions and classes."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, Function | ast.ClassDef | ast.Lambda):
            yield from in_scope(child)


def statements(node: ast.AST, is_deep: bool = True) -> Iterator[tuple[ast.AST, ast.AST]]:
    """Each with what holds it. Passing over the expressions makes a large project many times quicker."""
    for field in ("body", "orelse", "finalbody", "handlers", "cases"):
        for child in getattr(node, field, ()):
            yield node, child
            if is_deep or not isinstance(child, Function | ast.ClassDef):
                yield from statements(child, is_deep)


def _text(path: str) -> str:
    return importlib.util.decode_source(process.sources().read(os.path.abspath(path)))


def _parse(text: str, path: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(text, path)


def _note_functions(tree: ast.Module) -> None:
    for node, child in statements(tree):
        holders[child] = node
        if isinstance(child, Function):
            (methods if isinstance(node, ast.ClassDef) else functions)[child.name].append(child)
            if isinstance(node, ast.ClassDef) and child.name == "__init__":
                functions[node.name].append(child)


def _imported(file: File) -> Iterator[str]:
    for _, node in statements(file.tree):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        is_from = isinstance(node, ast.ImportFrom)
        level, package = (node.level, node.module or "") if isinstance(node, ast.ImportFrom) else (0, "")
        roots = [os.path.normpath(os.path.join(file.path, *[".."] * level))] if level else sys.path
        for alias in node.names:
            parts = f"{package}.{alias.name}".strip(".").split(".")
            chain = next(filter(None, (_chain(root, parts) for root in roots if isinstance(root, str))), [])
            if len(chain) == len(parts):
                modules.add(alias.asname or parts[-1])
            elif chain and is_from and alias.asname:
                functions[alias.asname] = functions[alias.name]
            yield from filter(None, chain)


def _chain(root: str, parts: list[str]) -> list[str]:
    """The files that importing a.b.c would run. A namespace package has an empty name."""
    found: list[str] = []
    stem, sources = os.path.abspath(root), process.sources()
    if not is_own_file(os.path.join(stem, parts[0], "__init__.py")):
        return found
    for part in parts:
        stem = os.path.join(stem, part)
        path = next(filter(sources.exists, (os.path.join(stem, "__init__.py"), stem + ".py")), "")
        if not (path or os.path.isdir(stem) or sources.is_stored_folder(stem)):
            break
        found.append(path)
    return found
