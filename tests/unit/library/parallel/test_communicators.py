"""Communicators that cannot be rebuilt rule out a live swap, by name, once they are used."""

import ctypes
import importlib
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from torchpass_hpc import patching
from torchpass_hpc.parallel import communicators


@pytest.fixture
def watch(monkeypatch):
    """Its patches end with the test."""

    def patch_before(holder, name, callback):
        monkeypatch.setattr(holder, name, getattr(holder, name))
        patching.patch_before(holder, name, callback)

    monkeypatch.setattr(communicators, "patch_before", patch_before)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    return lambda: (communicators.OtherCommunicators((obstacles := []).append), obstacles)


@pytest.fixture
def install(tmp_path, monkeypatch):
    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.syspath_prepend(tmp_path)

    yield write
    for name in [name for name in sys.modules if name.startswith(("transformer_engine", "deep_ep"))]:
        del sys.modules[name]


def test_userbuffers(watch, install):
    install(
        {
            "transformer_engine/pytorch/__init__.py": "from .module.base import initialize_ub",
            "transformer_engine/pytorch/module/base.py": "def initialize_ub(shape): return shape",
        }
    )
    _, obstacles = watch()
    engine = importlib.import_module("transformer_engine.pytorch")
    assert obstacles == []
    assert engine.initialize_ub([4]) == [4]
    assert obstacles == ["Transformer Engine's userbuffers are mapped from the old peers"]


@pytest.mark.parametrize("name", ["Buffer", "HybridEPBuffer"])
def test_deep_ep(watch, install, name):
    install({"deep_ep/__init__.py": f"class Config: pass\nclass {name}:\n  def __init__(self, group): pass"})
    _, obstacles = watch()
    deep_ep = importlib.import_module("deep_ep")
    deep_ep.Config()
    assert obstacles == []
    getattr(deep_ep, name)(group=None)
    assert obstacles == [f"DeepEP's {name} is mapped from the old peers"]


def test_nvshmem_whoever_starts_it(watch, tmp_path, monkeypatch):
    name, source = "libnvshmem_double.so.3", "int status; int nvshmemx_init_status(void) { return status; }"
    command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{name}", "-xc", "-", "-o", tmp_path / name]
    subprocess.run(command, input=source, text=True, check=True)
    monkeypatch.setattr(communicators, "_NVSHMEM_LIBRARY", name)
    others, obstacles = watch()
    others.check()
    library = ctypes.CDLL(str(tmp_path / name))
    others.check()
    assert obstacles == []
    ctypes.c_int.in_dll(library, "status").value = 2
    others.check()
    assert obstacles == ["NVSHMEM is connected to the old peers"]


@pytest.mark.parametrize(
    ("module", "holder", "name", "named"),
    [
        ("torch.cuda", "CUDAGraph", "capture_begin", "CUDA graph"),
        ("torch.cuda", "nccl", "init_rank", "init_rank"),
        ("torch.distributed", "_symmetric_memory", "rendezvous", "symmetric memory"),
    ],
)
def test_torchs_own(watch, module, holder, name, named):
    importlib.import_module("torch.distributed._symmetric_memory")
    _, obstacles = watch()
    with pytest.raises(TypeError):  # Only a GPU could make the arguments.
        getattr(getattr(sys.modules[module], holder), name)()
    assert [named in each for each in obstacles] == [True]


def test_a_registered_memory_pool(watch, monkeypatch):
    if not dist.is_nccl_available():
        double = type("ProcessGroupNCCL", (), {"register_mem_pool": lambda self, pool: None})
        monkeypatch.setattr(torch._C._distributed_c10d, "ProcessGroupNCCL", double, raising=False)
    _, obstacles = watch()
    with pytest.raises(TypeError):  # Only a GPU could make the arguments.
        torch._C._distributed_c10d.ProcessGroupNCCL.register_mem_pool()
    assert ["register_mem_pool" in each for each in obstacles] == [True]


@pytest.mark.skipif(not dist.is_nccl_available(), reason="needs a CUDA build")
def test_the_nvshmem_that_torch_loads_is_found_and_is_no_obstacle_until_it_starts(watch):
    assert ctypes.CDLL(communicators._NVSHMEM_LIBRARY, os.RTLD_NOLOAD).nvshmemx_init_status() == 0
    others, obstacles = watch()
    others.check()
    assert obstacles == []
