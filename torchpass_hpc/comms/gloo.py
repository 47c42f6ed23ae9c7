"""Builds gloo backends, and puts one into a process group that already exists."""

import ctypes
import functools
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from torchpass_hpc.comms import severing

Backend = Any

_RELEASE_RESOURCES = "_ZN4c10d12ProcessGroup17release_resourcesEv"


def obstacle(backend: str) -> str:
    """Why a group on this backend cannot get a new one in place; empty if it can."""
    names = set(c10d.BackendConfig(c10d.Backend(backend)).get_device_backend_map().values())
    if names != {"gloo"}:
        return f"only gloo groups are rebuilt in place, and the script uses {', '.join(sorted(names))}"
    if dist.get_debug_level() == dist.DebugLevel.DETAIL:
        return "TORCH_DISTRIBUTED_DEBUG=DETAIL wraps every group"
    if os.environ.get("TORCH_DIST_INIT_BARRIER", "0") != "0":
        return "TORCH_DIST_INIT_BARRIER makes every new group wait on the store"
    if _release_resources() is None:
        return f"torch {torch.__version__} offers no way to empty a process group"
    return ""


def connect(store: dist.Store, name: str, ranks: Sequence[int], rank: int, timeout: timedelta) -> Backend:
    """Blocks until every rank in `ranks` has called it."""
    with severing.noting_backends():
        backend: Backend = dist.ProcessGroupGloo(
            dist.PrefixStore(name, store), ranks.index(rank), len(ranks), timeout
        )
    backend.options.global_ranks_in_group = list(ranks)
    return backend


def install(group: dist.ProcessGroup, backend: Backend) -> list[Backend]:
    """Returns the backends that it replaces. Dropping those closes their sockets and threads.

    Registering a second backend of one type silently keeps the first, so the group is emptied before.
    """
    devices = group._device_types
    replaced = [group._get_backend(device) for device in devices]
    _release_resources()(ctypes.c_void_p(group._id()))  # type: ignore[attr-defined]
    for device in devices:
        group._register_backend(device, dist.ProcessGroup.BackendType.GLOO, backend)
    return replaced


@contextmanager
def unconnected() -> Iterator[None]:
    """Groups made inside get a gloo backend with no peers. DDP's constructor crashes on a fake one."""
    stock = c10d.ProcessGroupGloo

    class Unconnected(stock):  # type: ignore[misc, valid-type]
        def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta, **_: Any) -> None:
            if hasattr(dist, "_reconfigure"):  # From 2.14 a group takes its rank and size from its backend.
                super().__init__(dist.HashStore(), rank, size, timeout, enable_reconfigure=True)
            else:
                super().__init__(dist.HashStore(), 0, 1, timeout)

    c10d.ProcessGroupGloo = Unconnected  # type: ignore[misc]
    try:
        yield
    finally:
        c10d.ProcessGroupGloo = stock  # type: ignore[misc]


@functools.cache
def _release_resources() -> Any:
    try:
        library = ctypes.PyDLL(os.path.join(os.path.dirname(torch.__file__), "lib", "libtorch_cpu.so"))
        function = getattr(library, _RELEASE_RESOURCES)
    except (OSError, AttributeError):
        return None
    function.restype = None
    return function
