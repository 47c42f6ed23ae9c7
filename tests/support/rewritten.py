"""Runs a piece of source as the script's own, rewritten as under --transparent but with no agent."""

import builtins
import sys
import textwrap
import types

from torchpass_hpc.source import calls, files, rewriting


def load(directory, monkeypatch, source, name="script"):
    path = directory / f"{name}.py"
    path.write_text(textwrap.dedent(source))
    monkeypatch.setattr(builtins, "__torchpass__", calls, raising=False)
    module = types.ModuleType(name)
    module.__file__ = str(path)
    monkeypatch.setitem(sys.modules, name, module)
    file = files.index(str(path))
    exec(rewriting.compile_file(file) or compile(file.text, file.path, "exec"), vars(module))
    return module


def forget_sources(monkeypatch):
    for name in ("_files", "functions", "methods", "indexed", "modules"):
        empty = getattr(files, name).copy()
        empty.clear()
        monkeypatch.setattr(files, name, empty)
