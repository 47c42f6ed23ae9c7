"""Saves a generator of the script's that was compiled as it stands, as in a script that uses the library.

It is described as its rewritten form would be, and so comes back as that.
"""

import ast
import functools
import gc
import inspect
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any

from torchpass_hpc.source import files, resumable_generators, rewriting, user_code


def as_rewritten(generator: Any) -> tuple[CodeType, dict[str, Any]] | None:
    """The rewritten code, and the variables that it has beside the script's. None if it has no such form."""
    if not (found := _rewritten(generator.gi_code, generator.gi_code.co_filename)):
        return None
    code, places = found
    if inspect.getgeneratorstate(generator) == inspect.GEN_CREATED:
        return code, {}
    here = [
        (number, each) for number, each in enumerate(places, 1) if generator.gi_frame.f_lineno in each.lines
    ]
    if len(here) != 1 or here[0][1].is_in_handler:
        return None
    number, place = here[0]
    # The iterators of its loops lie on its stack, which the collector lists last.
    held = gc.get_referents(generator if sys.version_info >= (3, 11) else generator.gi_frame)
    stack = [each for each in held if each is not None][-len(place.iterators) :] if place.iterators else []
    if not all(isinstance(each, Iterator) for each in stack):
        return None
    return code, {resumable_generators.PLACE: number, **dict(zip(place.iterators, stack, strict=True))}


@functools.cache
def _rewritten(code: CodeType, path: str) -> tuple[CodeType, list[resumable_generators.Yield]] | None:
    """Code objects of different files can be equal, hence the path."""
    file = files.read(path) if user_code.is_own_code(code) else None
    function = file and file.scope(code.co_name, code.co_firstlineno)
    if not (file and isinstance(function, ast.FunctionDef)):
        return None
    rewritten = rewriting.compile_function(file, code, lambda _: None)
    is_alike = (rewritten.co_freevars, rewritten.co_cellvars) == (code.co_freevars, code.co_cellvars)
    return (
        (rewritten, resumable_generators.yields_of(function))
        if is_alike and resumable_generators.is_resumable(rewritten)
        else None
    )
