"""What the launcher runs in a worker before Python opens the script, which keeps its own command line."""

import os
import runpy
import sys
from types import CodeType
from typing import Any

from torchpass_hpc import attach
from torchpass_hpc.setup import main_module, process
from torchpass_hpc.source import calls
from torchpass_hpc.source.templates import CALLS
from torchpass_hpc.transparent import runner

MODE_VARIABLE = "TORCHPASS_TRANSPARENT"
"""`auto` or `always`, and then `run-path` under that flag. Unset with --no-transparent."""


def before_script() -> None:
    mode, _, way = os.environ.pop(MODE_VARIABLE, "").partition(" ")
    attach.before_script()
    script, sources = sys.argv[2 if way == "run-path" else 0], process.sources()
    is_file = script != "-m" and sources.exists(script)
    if way == "run-path":
        runner.prepare([script] if is_file else [], insists=mode == "always")
        _rewrite_run_path(script)
        return
    path = os.path.join(os.getcwd(), script)
    is_edited = is_file and sources.is_edited(os.path.abspath(path))
    text = sources.load(os.path.abspath(path)) if is_file else b""
    code = None
    if mode:
        with main_module.as_when_running(script):
            module = sys.orig_argv[-len(sys.argv)] if script == "-m" else ""
            main_file = path if is_file else os.path.join(path, "__main__.py")
            runner.prepare(runner.claim_module(module) if module else [main_file], mode == "always", module)
            code = runner.rewritten(path) if is_file else None
    if code:  # cloudpickle sends a function to another process with the globals that it names.
        vars(sys.modules["__main__"])[CALLS] = calls
    if code or is_edited:
        main_module.run_in_place(path, code or text)


def _rewrite_run_path(script: str) -> None:
    """`runpy.run_path` compiles the script itself, and finds this function before the built-in one."""

    def compile_once(text: bytes, path: str, *rest: Any) -> CodeType:
        del vars(runpy)["compile"]
        return (runner.rewritten(path) if path == script else None) or compile(text, path, *rest)

    vars(runpy)["compile"] = compile_once
