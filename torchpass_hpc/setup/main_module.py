"""Runs a script as `python` would, for when Python cannot be left to read the file itself."""

import builtins
import os
import runpy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from torchpass_hpc.setup import process


@contextmanager
def as_when_running(script: str) -> Iterator[None]:
    """While Python starts: puts first on the import path what Python is about to put there."""
    before = list(sys.path)
    if os.path.isdir(script):
        sys.path.insert(0, os.path.abspath(script))
    elif not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, os.getcwd() if script == "-m" else os.path.dirname(os.path.realpath(script)))
    try:
        yield
    finally:
        sys.path[:] = before


def run_in_place(path: str, source: CodeType | bytes) -> None:
    """While Python starts: has it run `source` as `__main__`, and not open the script at `path`.

    Python asks the path hooks whether its script is an archive, and if so calls a function of `runpy`.
    """
    stock = vars(runpy)["_run_module_as_main"]

    def take_for_archive(entry: str) -> Any:
        if os.path.abspath(entry) != os.path.abspath(path):
            raise ImportError
        sys.path_hooks.remove(take_for_archive)
        return object()

    def run_main(*_: object) -> None:
        vars(runpy)["_run_module_as_main"] = stock
        sys.path_importer_cache[sys.path.pop(0)] = None
        if not getattr(sys.flags, "safe_path", False):
            sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
        members = vars(sys.modules["__main__"])
        members.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
        try:
            exec(compile(source, path, "exec") if isinstance(source, bytes) else source, members)
        except BaseException as error:
            # A bare `raise` adds no frame, so the traceback begins in the script.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise

    sys.path_hooks.insert(0, take_for_archive)
    vars(runpy)["_run_module_as_main"] = run_main


def run(find_code: Callable[[str, ModuleType], CodeType]) -> None:
    """Where another `__main__` runs already. `find_code` gets `sys.argv[0]`, and the new one to fill in."""
    script = ModuleType("__main__")
    vars(script).update(__builtins__=builtins, __annotations__={})
    try:
        code = find_code(sys.argv[0], script)
        script.__torchpass_runner__, sys.modules["__main__"] = sys.modules["__main__"], script  # type: ignore[attr-defined]
        exec(code, vars(script))
    except Exception as error:
        trace = error.__traceback__
        while trace and trace.tb_frame.f_globals.get("__name__", "").startswith("torchpass_hpc."):
            trace = trace.tb_next
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        sys.exit(1)


def from_script(path: str, script: ModuleType) -> CodeType:
    is_on_path = not getattr(sys.flags, "safe_path", False)
    if os.path.isdir(path):
        sys.path[:is_on_path] = [path]
        path = os.path.join(path, "__main__.py")
    elif is_on_path:
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    path = os.path.join(os.getcwd(), path)
    vars(script).update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
    return compile(process.sources().load(os.path.abspath(path)), path, "exec", dont_inherit=True)
