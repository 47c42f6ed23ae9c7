"""Builds, shuts down and aborts NCCL backends, and knows when that is safe.

torch has two. The classic one connects on first use. The new one, which "nccl" means from torch 2.15, belongs
to one GPU and connects as it is made.
"""

import copy
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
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
_ABORT_NVLS = "TORCHPASS_ABORT_NVLS"
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_CLASSIC, _NEW = "ProcessGroupNCCL", "ProcessGroupNCCL2"
"""From 2.16 both name the new one."""
# Those that the installed release has are passed on from a backend to its successor.
_OPTIONS = ("is_high_priority_stream", "config", "_timeout", "lazy_init", "encryption_psk", "group_desc")
# By default each of these ends or stalls a process whose peer has failed, or reads a store that may be gone.
LENIENT_WATCHDOG = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_BLOCKING_WAIT": "0",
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
    if os.environ.get("TORCH_DISTRIBUTED_USE_TORCHCOMMS", "0") != "0":
        return "torchcomms' communicators are not rebuilt in place"
    loaded = version()
    if loaded < _FIRST_SAFE or _CRASHING[0] <= loaded <= _CRASHING[1]:
        return f"NCCL {'.'.join(map(str, loaded))} can hang or crash when a communicator is ended"
    return ""


def version() -> tuple[int, ...]:
    """From ncclGetVersion. A site may load another NCCL than the one that torch was built with."""
    backend: Backend = c10d.ProcessGroupNCCL
    return tuple(backend.get_runtime_nccl_version())


def is_known(backend: Backend) -> bool:
    """A subclass may have state of its own."""
    return type(backend) in (getattr(c10d, _CLASSIC, None), getattr(c10d, _NEW, None))


def obstacle_to_abort() -> str:
    """Turning NVLink SHARP off changes the order of the sums, so that is the user's choice."""
    if os.environ.get(_ABORT_NVLS) != "1" and may_use_nvls():
        return (
            "a communicator that may use NVLink SHARP cannot be aborted; set NCCL_NVLS_ENABLE=0, "
            f"or {_ABORT_NVLS}=1 to try it all the same"
        )
    return ""


def may_use_nvls() -> bool:
    """NCCL needs multicast, and two of a communicator's GPUs on one NVLink switch. True if in doubt."""
    setting = os.environ.get("NCCL_NVLS_ENABLE")
    if setting == "0" or (devices.generation() or _FIRST_WITH_NVLS) < _FIRST_WITH_NVLS:
        return False
    is_one_host = os.environ.get("MASTER_ADDR") in _LOOPBACK  # Then its "nodes" share the switch.
    is_alone = os.environ.get("WORLD_SIZE" if is_one_host else "LOCAL_WORLD_SIZE") == "1"
    spans_nodes = os.environ.get("NCCL_MNNVL_ENABLE") != "0" and devices.may_be_linked_across_nodes()
    if (is_alone or devices.count() == 1) and not spans_nodes:
        return False
    return setting == "1" or devices.may_multicast()


def make_watchdog_lenient() -> None:
    """A backend reads these as it is made, and a framework may have set its own since the last."""
    os.environ.update(LENIENT_WATCHDOG)


def make_watchdog_end_the_process() -> None:
    """For a backend that nobody else watches. In torchrun's mode it would abort first, and leave garbage."""
    os.environ.update(
        TORCH_NCCL_ASYNC_ERROR_HANDLING="3", TORCH_NCCL_BLOCKING_WAIT="0", TORCH_NCCL_RETHROW_CUDA_ERRORS="1"
    )


def timeout(backend: Backend) -> float:
    seconds: float = backend.options._timeout.total_seconds()
    return seconds


def is_watchdog_lenient() -> bool:
    """That of a backend which is made now."""
    return all(os.environ.get(name) == value for name, value in LENIENT_WATCHDOG.items())


def create(
    store: dist.Store, name: str, ranks: Sequence[int], rank: int, like: Backend, device: torch.device | None
) -> Backend:
    """Of the type of the backend `like`, and with its options. A new one waits here for all of `ranks`.

    It is split from no other, since that would need all ranks of the parent.
    """
    kind, options = type(like), _options(like.options, name, ranks)
    arguments = (dist.PrefixStore(f"{name}/nccl", store), ranks.index(rank), len(ranks), options)
    return kind(*arguments, device) if _is_new(kind) else kind(*arguments)


def create_unconnected(name: str, ranks: Sequence[int], rank: int, like: Backend, options: Any) -> Backend:
    options = _options(options or like.options, name, ranks)
    return _unconnected(type(like), _is_new(type(like)), ranks.index(rank), len(ranks), options)


def _is_new(kind: type) -> bool:
    return kind is getattr(c10d, _NEW, None)


def _options(like: Any, name: str, ranks: Sequence[int]) -> Any:
    options: Any = c10d.ProcessGroupNCCL.Options()
    for each in _OPTIONS:
        if hasattr(like, each):
            setattr(options, each, getattr(like, each))
    options.global_ranks_in_group, options.group_name = list(ranks), name
    return options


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
        with ExitStack() as stack:
            if not _is_new(type(backends[0])):
                backends[0]._group_start()
                stack.callback(backends[0]._group_end)
            with ThreadPool(len(backends)) as pool:  # Unlike an executor's, its threads let the process end.
                pool.map(lambda backend: backend.abort(), backends, chunksize=1)


def trouble(backend: Backend) -> str:
    """What the watchdog has seen: "TIMEOUT", another name for an error, or nothing."""
    name: str = backend.get_error().name
    return "" if name == "SUCCESS" else name


@contextmanager
def unconnected() -> Iterator[None]:
    """Backends made inside are of torch's own types, and reach no peer."""
    stock = {name: getattr(c10d, name) for name in (_CLASSIC, _NEW) if hasattr(c10d, name)}
    for name, maker in {name: _UnconnectedMaker(kind) for name, kind in stock.items()}.items():
        setattr(c10d, name, maker)
    try:
        yield
    finally:
        for name, kind in stock.items():
            setattr(c10d, name, kind)


class _UnconnectedMaker:
    """Stands in for a backend's class, where torch makes one."""

    def __init__(self, kind: Any) -> None:
        self.Options = kind.Options
        self._kind, self._is_new = kind, _is_new(kind)

    def __call__(self, store: dist.Store, *args: Any) -> Backend:
        return _unconnected(self._kind, self._is_new, *args)

    def __instancecheck__(self, backend: object) -> bool:
        return isinstance(backend, self._kind)


def _unconnected(kind: Any, is_new: bool, rank: int, size: int, options: Any, *device: Any) -> Backend:
    """It gets a store of its own, which a monitor thread may poll."""
    if is_new:
        options = copy.copy(options)  # They may be the script's.
        options.enable_reconfigure = True  # It then waits for a call that never comes.
    return kind(dist.HashStore(), rank, size, options, *device)
