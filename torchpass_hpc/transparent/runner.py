"""Turns transparent mode on in a worker, and rewrites the script's files as they are loaded."""

import ast
import importlib.util
import os
import sys
import traceback
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from types import CodeType, FrameType, ModuleType
from typing import TYPE_CHECKING, Literal

from torchpass_hpc import attach, frameworks
from torchpass_hpc.setup import main_module
from torchpass_hpc.source import calls, files, rewriting, user_code
from torchpass_hpc.transparent import survey

if TYPE_CHECKING:
    from torchpass_hpc.loop.runtime import Runtime

_state: Literal["off", "watching", "on"] = "off"
"""While it is watching, nothing has shown that the script trains, and its files run as they are."""
_is_hooked = _is_by_default = False
_started_in = ""
_address: dict[str, str] = {}


def prepare(main_files: list[str], insists: bool, module: str = "") -> None:
    """Before the script's first line. Unless the user insists, its source decides, or the name after -m."""
    global _state, _is_by_default
    _hook_imports()
    if insists:
        _turn_on()
        return
    _state, _is_by_default = "watching", True
    _survey(main_files)
    if _state == "watching" and module.partition(".")[0] in frameworks.WITH_LOOPS:
        _turn_on()
    elif _state == "watching":
        frameworks.when_loop_is_imported(lambda: _turn_on() if _state == "watching" else None)


def claim_module(name: str) -> list[str]:
    """The package that -m names is the script's own. Returns the files that Python will run first."""
    with suppress(ImportError, ValueError):  # Python will have its own complaint.
        if (top := importlib.util.find_spec(name.partition(".")[0])) is not None:
            for place in top.submodule_search_locations or filter(None, [top.origin]):
                user_code.claim(place)
    return files.of_module(name)


def rewritten(path: str) -> CodeType | None:
    """None if the file is to run as it is."""
    if _state == "watching":
        _survey([path])
    if _state != "on":
        return None
    try:
        files.forget_if_changed(path)
        # A file with the library's loops may be imported in a way that the survey could not follow.
        if not (file := files.index(path)) or (_is_by_default and survey.is_left_to_library([file])):
            return None
        file.has_run = True
        return rewriting.compile_file(file)
    except (SyntaxError, RecursionError):  # Too deeply nested. If it trains, that will be refused by name.
        return None


def run_again(caller: FrameType) -> None:
    """From the start of a script that is running already, in its place."""
    if _state == "on":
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
    global _is_by_default
    _is_by_default, is_module = False, arguments[0] == "-m"
    sys.argv[:] = arguments[is_module:]
    _hook_imports()
    _turn_on()
    main_module.run(_find_module if is_module else _find_script)


def _survey(paths: list[str]) -> None:
    global _state
    known = set(files.indexed)
    with suppress(RecursionError):
        for path in paths:
            files.index(path)
        new = [each for each in files.indexed if each not in known]
        if new and survey.is_left_to_library(files.indexed):
            _state = "off"
            files.forget_all()  # The library reads the files later, when the set-up may have changed them.
        elif survey.may_train(new):
            _turn_on()


def _turn_on() -> None:
    global _state
    if _state == "on":
        return
    _state = "on"
    calls.install_builtin()
    attach.when_started(_follow_loops)
    frameworks.attach_on_import()


def _follow_loops(runtime: "Runtime") -> None:
    """Once the script has imported torch, as these modules do."""
    runtime.worker.protection.set_guess(_is_by_default and not survey.names_library(files.indexed))
    importlib.import_module("torchpass_hpc")  # Wakes the runtime.
    from torchpass_hpc.comms import groups
    from torchpass_hpc.transparent.loops import LoopStack

    groups.redirect_init_process_group(_address)
    calls.send_loops_to(LoopStack(runtime.worker, _started_in))


def _find_script(path: str, script: ModuleType) -> CodeType:
    code = main_module.from_script(path, script)
    return rewritten(code.co_filename) or code


def _find_module(name: str, script: ModuleType) -> CodeType:
    claim_module(name)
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


def _hook_imports() -> None:
    """Also notes what the script may change before transparent mode is on."""
    global _is_hooked, _started_in
    if _is_hooked:
        return
    _is_hooked, _started_in, stock = True, os.getcwd(), SourceFileLoader.get_code
    _address.update({name: os.environ[name] for name in ("MASTER_ADDR", "MASTER_PORT") if name in os.environ})

    def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        path, code = os.fspath(loader.path), stock(loader, name)  # That also settles which text runs.
        if _state == "off" or not user_code.is_own_file(path):
            return code
        _note_if_loaded_by_path(loader)
        return rewritten(path) or code

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]


def _note_if_loaded_by_path(loader: SourceFileLoader) -> None:
    """Takes the module from its loader's frame. A wrapper around `exec_module` would show in tracebacks."""
    callers = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    frame = next((each for each in callers if each.f_code.co_name == "exec_module"), None)
    module = frame.f_locals.get("module") if frame and frame.f_locals.get("self") is loader else None
    if isinstance(module, ModuleType) and sys.modules.get(module.__name__) is not module:
        user_code.loaded[module.__name__] = module
