"""Builds, shuts down and aborts NCCL backends, and knows when that is safe."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.pool import ThreadPool
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from torchpass_hpc.comms import devices

Backend = Any

_FIRST_SAFE = (2, 26, 2)
_CRASHING = ((2, 28, 3), (2, 28, 8))
_FIRST_WITH_NVLS = 9
# By default each of these ends or stalls a process whose peer has failed, or reads a store that may be gone.
LENIENT_WATCHDOG = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_DESYNC_DEBUG": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_PROPAGATE_ERROR": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
}


def obstacle() -> str:
    """Why communicators must not be rebuilt in a running process; empty if they may."""
    if not dist.is_nccl_available():
        return "this torch has no NCCL"
    if torch.version.hip:
        return "RCCL communicators are not rebuilt in place"
    if any(
        os.environ.get(name, "0") != "0"
        for name in ("TORCH_DIST_USE_NCCL2", "TORCH_DISTRIBUTED_USE_TORCHCOMMS")
    ):
        return "only torch's classic NCCL backend is rebuilt in place"
    version = tuple(torch.cuda.nccl.version()[:3])
    if version < _FIRST_SAFE or _CRASHING[0] <= version <= _CRASHING[1]:
        return f"NCCL {'.'.join(map(str, version))} can hang or crash when a communicator is ended"
    return ""


def obstacle_to_abort() -> str:
    """Turning NVLink SHARP off changes the order of the sums, so that is the user's choice."""
    if (
        os.environ.get("NCCL_NVLS_ENABLE") != "0"
        and (devices.generation() or _FIRST_WITH_NVLS) >= _FIRST_WITH_NVLS
    ):
        return "a communicator that may use NVLink SHARP cannot be aborted; set NCCL_NVLS_ENABLE=0"
    return ""


def make_watchdog_lenient() -> None:
    """A backend reads these as it is made, and a framework may have set its own since the last."""
    os.environ.update(LENIENT_WATCHDOG)


def create(store: dist.Store, name: str, ranks: Sequence[int], rank: int, like: Backend) -> Backend:
    """Connects on first use. It is split from no other, since that would need all ranks of the parent."""
    options = c10d.ProcessGroupNCCL.Options()
    options.is_high_priority_stream = like.is_high_priority_stream
    options.config = like.config
    options._timeout = like._timeout
    options.global_ranks_in_group = list(ranks)
    options.group_name = name  # type: ignore[assignment]
    return c10d.ProcessGroupNCCL(
        dist.PrefixStore(f"{name}/nccl", store), ranks.index(rank), len(ranks), options
    )


def shut_down(backends: Sequence[Backend]) -> None:
    """For when all peers are alive and idle, and do the same."""
    for backend in backends:
        backend.shutdown()


def abort(backends: Sequence[Backend]) -> None:
    """One by one, each could wait for a kernel that another holds up.

    So they are one NCCL group, as in torch's own abort. Since a group covers only its own thread, and torch
    aborts on another, they also start side by side.
    """
    if backends:
        backends[0]._group_start()
        try:
            with ThreadPool(len(backends)) as pool:  # Unlike an executor's, its threads let the process end.
                pool.map(lambda backend: backend.abort(), backends, chunksize=1)
        finally:
            backends[0]._group_end()


def trouble(backend: Backend) -> str:
    """What the watchdog has seen: "TIMEOUT", another name for an error, or nothing."""
    name: str = backend.get_error().name
    return "" if name == "SUCCESS" else name


@contextmanager
def unconnected() -> Iterator[None]:
    """Backends made inside get a store of their own, which their monitor thread may poll."""
    stock: Any = getattr(c10d, "ProcessGroupNCCL", None)
    if stock is None:
        yield
        return

    class Unconnected(stock):  # type: ignore[misc]
        def __init__(self, store: dist.Store, *args: Any) -> None:
            super().__init__(dist.HashStore(), *args)

    c10d.ProcessGroupNCCL = Unconnected  # type: ignore[misc, assignment]
    try:
        yield
    finally:
        c10d.ProcessGroupNCCL = stock  # type: ignore[misc]
