"""The hooks around an import work on real tensors, also where torch.compile is the one that imports."""

import importlib.util
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader

import pytest
import torch
from torch._subclasses import FakeTensor, FakeTensorMode

from torchpass_hpc.imports import around_each_import


@pytest.fixture
def module(tmp_path, monkeypatch):
    """It has yet to run. The hook notes in it, on the way in and out, whether it is being traced."""

    def is_traced():
        tensor = torch.ones(1)
        return torch.compiler.is_compiling() or type(tensor) is not torch.Tensor

    @contextmanager
    def hook(imported):
        if imported.__name__ == "late":
            imported.traced = [is_traced()]
        yield
        if imported.__name__ == "late":
            imported.traced.append(is_traced())

    (path := tmp_path / "late.py").write_text("import torch\ntensor = torch.ones(1)")
    monkeypatch.setattr(SourceFileLoader, "exec_module", SourceFileLoader.exec_module)
    around_each_import(hook)
    return importlib.util.module_from_spec(importlib.util.spec_from_file_location("late", path))


def test_under_fake_tensors(module):
    with FakeTensorMode():
        module.__loader__.exec_module(module)
    assert module.traced == [False, False] and type(module.tensor) is FakeTensor


def test_inside_compiled_code(module):
    """The compiler leaves importlib's own frames alone, and looks at those that they call."""
    in_importlib = torch.compiler.disable(lambda: module.__loader__.exec_module(module), recursive=False)
    torch.compile(lambda: in_importlib(), backend="eager")()
    assert module.traced == [False, False]
