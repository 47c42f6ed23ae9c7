"""Runs a script as `python` would, with its loops rewritten."""

import ast
import functools
import importlib.util
import os
import sys
from contextlib import nullcontext
from importlib.machinery import SourceFileLoader
from types import CodeType, FrameType, ModuleType
from typing import TYPE_CHECKING

from torchpass_hpc import attach, frameworks
from torchpass_hpc.imports import around_each_import
from torchpass_hpc.setup import main_module
from torchpass_hpc.source import calls, files, rewriting, user_code

if TYPE_CHECKING:
    from torchpass_hpc.loop.runtime import Runtime

_has_run = False


def run_again(caller: FrameType) -> None:
    """From the start of a script that is running already, in its place."""
    if _has_run:
        return
    main = sys.modules["__main__"]
    file = files.read(caller.f_code.co_filename) if caller.f_globals is vars(main) else None
    earlier = [each for each in file.tree.body if (each.end_lineno or 0) < caller.f_lineno] if file else []
    is_first = all(
        isinstance(each, ast.Import | ast.ImportFrom)
        or isinstance(getattr(each, "value", None), ast.Constant)
        for each in earlier
    )
    has_own_imports = any(
        user_code.is_own_module(name) for name, module in list(sys.modules.items()) if module is not main
    )
    if not (file and is_first and caller.f_code.co_name == "<module>") or has_own_imports:
        raise RuntimeError(
            "tp.protect() starts the script again, so it must come first in the main script, "
            "before the script's own modules are imported. Move it up, or use torchpass-run --transparent."
        )
    run([*(["-m", main.__spec__.name] if main.__spec__ else sys.argv[:1]), *sys.argv[1:]])
    sys.exit()


def run(arguments: list[str]) -> None:
    global _has_run
    _has_run, is_module = True, arguments[0] == "-m"
    sys.argv[:] = arguments[is_module:]
    calls.install_builtin()
    address = {name: os.environ[name] for name in ("MASTER_ADDR", "MASTER_PORT") if name in os.environ}
    attach.when_started(functools.partial(_follow_loops, address, os.getcwd()))
    frameworks.attach_on_import()
    _rewrite_on_import()
    main_module.run(_find_module if is_module else _find_script)


def _follow_loops(address: dict[str, str], directory: str, runtime: "Runtime") -> None:
    """Once the script has imported torch, as these modules do."""
    from torchpass_hpc.comms import groups
    from torchpass_hpc.transparent.loops import LoopStack

    groups.redirect_init_process_group(address)
    calls.send_loops_to(LoopStack(runtime.worker, directory))


def _find_script(path: str, script: ModuleType) -> CodeType:
    code = main_module.from_script(path, script)
    return _rewritten(code.co_filename) or code


def _find_module(name: str, script: ModuleType) -> CodeType:
    if (top := importlib.util.find_spec(name.partition(".")[0])) is not None:
        for place in top.submodule_search_locations or filter(None, [top.origin]):
            user_code.claim(place)
    spec = importlib.util.find_spec(name)
    if spec and spec.submodule_search_locations is not None:
        spec = importlib.util.find_spec(f"{name}.__main__")
    code: CodeType | None = spec.loader.get_code(spec.name) if spec and spec.loader else None  # type: ignore[attr-defined]
    if not (spec and code):
        sys.exit(f"{sys.executable}: No module named {name}")
    vars(script).update(__file__=spec.origin, __cached__=spec.cached, __loader__=spec.loader)
    vars(script).update(__package__=spec.parent, __spec__=spec)
    sys.argv[0] = str(spec.origin)
    return code


def _rewrite_on_import() -> None:
    stock = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        path, code = os.fspath(loader.path), stock(loader, name)  # That also settles which text runs.
        return (_rewritten(path) if user_code.is_own_file(path) else None) or code

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]
    around_each_import(_note_if_loaded_by_path)


def _note_if_loaded_by_path(module: ModuleType) -> nullcontext[None]:
    path = os.fspath(vars(module).get("__file__") or "")
    if sys.modules.get(module.__name__) is not module and (not path or user_code.is_own_file(path)):
        user_code.loaded[module.__name__] = module
    return nullcontext()


def _rewritten(path: str) -> CodeType | None:
    files.forget_if_changed(path)
    if not (file := files.index(path)):
        return None
    file.has_run = True
    try:
        return rewriting.compile_file(file)
    except (SyntaxError, RecursionError):  # Too deeply nested. If it trains, that will be refused by name.
        return None
