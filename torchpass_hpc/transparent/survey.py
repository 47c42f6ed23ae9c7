"""Tells from a script's source, before it runs, whether transparent mode has anything to do."""

import ast
import re
from collections.abc import Sequence

from torchpass_hpc import frameworks
from torchpass_hpc.source import files, loop_detection
from torchpass_hpc.source.files import File, Loop

_LIBRARY = "torchpass_hpc"
_LIBRARY_LOOPS = {"epochs", "step", "steps"}
_FRAMEWORKS = "|".join(frameworks.WITH_LOOPS)
_TRAINING = re.compile(
    rf"\b(backward|zero_grad|fit|train|pretrain)\(|Trainer\b|\boptim\b|(from|import) ({_FRAMEWORKS})\b"
)


def uses_library_loops(sources: Sequence[File]) -> bool:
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
    return any(_TRAINING.search(file.text) for file in sources) or any(map(loop_detection.may_train, loops))
