"""Tells from a script's source, before it runs, whether transparent mode has anything to do."""

import ast
import re
from collections.abc import Sequence

from torchpass_hpc import frameworks
from torchpass_hpc.source import files, loop_detection
from torchpass_hpc.source.files import File, Loop
from torchpass_hpc.source.loop_detection import Role

_LIBRARY = "torchpass_hpc"
_LIBRARY_LOOPS = {"epochs", "step", "steps"}
_FRAMEWORKS = "|".join(frameworks.WITH_LOOPS)
_TRAINER = re.compile(r"Trainer\(")
_TRAINING = re.compile(
    rf"\b(backward|zero_grad|fit|train|pretrain)\(|Trainer\b|\boptim\b|(from|import) ({_FRAMEWORKS})\b"
)
_SURE_TRAINING = re.compile(rf"\.(backward|zero_grad)\(|Trainer\(|(from|import) ({_FRAMEWORKS})\b")
_STARTS_PROGRAM = re.compile(r"\bsubprocess\b|\bos\.(system|popen|exec|spawn|posix_spawn)")


def names_library(sources: Sequence[File]) -> bool:
    return any(_LIBRARY in file.text for file in sources)


def is_left_to_library(sources: Sequence[File]) -> bool:
    """If a plain loop or a framework may train in its place, the first to run decides."""
    return _uses_library_loops(sources) and not any(
        _TRAINER.search(file.text) or _has_plain_step_loop(file.tree, _library_names(file))
        for file in sources
    )


def _library_names(file: File) -> set[str]:
    """With those that the file gives them, as in `guard = tp.step`."""
    names = set(_LIBRARY_LOOPS)
    for _, node in files.statements(file.tree):
        if isinstance(node, ast.Assign):
            for each in node.value.elts if isinstance(node.value, ast.Tuple) else [node.value]:
                if isinstance(each, ast.Attribute) and each.attr in _LIBRARY_LOOPS:
                    names |= {name.id for name in ast.walk(node.targets[0]) if isinstance(name, ast.Name)}
    return names


def _has_plain_step_loop(holder: ast.AST, names: set[str]) -> bool:
    for field in ("body", "orelse", "finalbody", "handlers", "cases"):
        for node in getattr(holder, field, ()):
            if isinstance(node, Loop):
                if any(_is_librarys(each, names) for each in ast.walk(node)):
                    continue
                if loop_detection.role_of(node) is Role.STEPS:
                    return True
            if _has_plain_step_loop(node, names):
                return True
    return False


def _is_librarys(node: ast.AST, names: set[str]) -> bool:
    """Whether it is `for ... in tp.steps(...)`, `with tp.step()` or their like."""
    if isinstance(node, ast.With):
        heads = [item.context_expr for item in node.items]
    else:
        heads = [node.iter] if isinstance(node, ast.For) else []
    return any(isinstance(head, ast.Call) and files.last_name(head.func) in names for head in heads)


def _uses_library_loops(sources: Sequence[File]) -> bool:
    """One file may import the library, and another take the name from it."""
    names = set()
    for file in sources:
        for _, node in files.statements(file.tree) if _LIBRARY in file.text else ():
            if isinstance(node, ast.Import):
                names |= {each.asname or _LIBRARY for each in node.names if each.name == _LIBRARY}
            is_from = isinstance(node, ast.ImportFrom) and node.module == _LIBRARY
            if is_from and any(each.name in (*_LIBRARY_LOOPS, "*") for each in getattr(node, "names", ())):
                return True
    return bool(names) and any(
        isinstance(node, ast.Attribute)
        and node.attr in _LIBRARY_LOOPS
        and files.last_name(node.value) in names
        for file in sources
        if any(f"{name}." in file.text for name in names)
        for node in ast.walk(file.tree)
    )


def may_train(sources: Sequence[File]) -> bool:
    """Generous, since the loop may be a framework's, and a file that has run cannot be rewritten later."""
    loops = (node for file in sources for _, node in files.statements(file.tree) if isinstance(node, Loop))
    # A wrapper talks of training too. In transparent mode it would keep the rank from the program it starts.
    signs = _SURE_TRAINING if any(_STARTS_PROGRAM.search(file.text) for file in sources) else _TRAINING
    return any(signs.search(file.text) for file in sources) or any(map(loop_detection.may_train, loops))
