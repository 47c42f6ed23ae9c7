"""Rules a live swap out once the script has something that is tied to its peers, and cannot be rebuilt."""

import ctypes
import functools
import os
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType

import torch

from torchpass_hpc.imports import when_imported
from torchpass_hpc.patching import patch_before

_NVSHMEM_LIBRARY = "libnvshmem_host.so.3"
_NVSHMEM = "NVSHMEM is connected to the old peers"
_MEMORY_POOL = "a memory pool is registered with the old communicators (register_mem_pool)"

_FUNCTIONS = {
    "torch.cuda.nccl": (
        ("init_rank",),
        "a communicator from torch.cuda.nccl.init_rank is connected to the old peers",
    ),
    "torch.distributed._symmetric_memory": (
        ("rendezvous", "enable_symm_mem_for_group", "get_symm_mem_workspace", "get_mem_pool"),
        "symmetric memory is mapped from the old peers",
    ),
    "transformer_engine.pytorch.module.base": (
        ("initialize_ub",),
        "Transformer Engine's userbuffers are mapped from the old peers",
    ),
}
"""By module. A release may lack some of the names."""


class OtherCommunicators:
    """Watches for communicators beside the process groups, and for what holds on to a group's old one."""

    def __init__(self, on_obstacle: Callable[[str], None]) -> None:
        self._on_obstacle = on_obstacle
        self._checks = 0
        self._nvshmem_status: Callable[[], int] | None = None
        self._rule_out(torch.cuda.CUDAGraph, "capture_begin", "a CUDA graph may hold the old communicators")
        for module, (names, obstacle) in _FUNCTIONS.items():
            when_imported(module, functools.partial(self._watch_functions, names, obstacle))
        when_imported("deep_ep", self._watch_deep_ep)
        for kind in {each for each in vars(torch._C._distributed_c10d).values() if isinstance(each, type)}:
            if "register_mem_pool" in vars(kind):
                self._rule_out(kind, "register_mem_pool", _MEMORY_POOL)

    def check(self) -> None:
        """At each boundary. Any extension may have started NVSHMEM, so the library itself is asked."""
        self._checks += 1
        if not self._nvshmem_status and self._checks.bit_count() == 1:  # To look in vain searches the disk.
            with suppress(OSError, AttributeError):
                self._nvshmem_status = ctypes.CDLL(_NVSHMEM_LIBRARY, os.RTLD_NOLOAD).nvshmemx_init_status
        if self._nvshmem_status and self._nvshmem_status():
            self._on_obstacle(_NVSHMEM)

    def _watch_functions(self, names: tuple[str, ...], obstacle: str, module: ModuleType) -> None:
        for name in names:
            if hasattr(module, name):
                self._rule_out(module, name, obstacle)

    def _watch_deep_ep(self, module: ModuleType) -> None:
        """Its branches each have a class of their own, such as HybridEPBuffer."""
        for name, kind in list(vars(module).items()):
            if name.endswith("Buffer") and isinstance(kind, type):
                self._rule_out(kind, "__init__", f"DeepEP's {name} is mapped from the old peers")

    def _rule_out(self, holder: object, name: str, obstacle: str) -> None:
        patch_before(holder, name, lambda: self._on_obstacle(obstacle))
