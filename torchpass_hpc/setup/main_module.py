"""Runs a script as `python` would, for when Python cannot be left to read the file itself."""

import builtins
import os
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from types import CodeType, ModuleType

from torchpass_hpc.setup import process


def run(find_code: Callable[[str, ModuleType], CodeType]) -> None:
    """`find_code` gets `sys.argv[0]`, and the new `__main__` to fill in."""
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
