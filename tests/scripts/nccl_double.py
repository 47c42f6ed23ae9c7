"""Stands in for NCCL and the GPU, and notes what is done to them.

torch's own code makes the groups. Tensors stay on the CPU, so the double carries no collective,
except one that is stuck.
"""

import _thread
import copy
import ctypes
import enum
import json
import os
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pynvml
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from torchpass_hpc import guard

OUT = Path(os.environ["TEST_OUT"])
RANK = int(os.environ["RANK"])
GPU = torch.device("cuda", 0)
ErrorType = enum.Enum("ErrorType", "SUCCESS TIMEOUT")
GLOO = c10d.ProcessGroupGloo
ABORTS = OUT / "aborts"

# A fault's file must stay deleted when its step runs again.
for path in (*OUT.glob("abort-hangs*"), *OUT.glob("timeout*"), *OUT.glob("stuck*"), ABORTS):
    guard.unguarded(path)


def record(call, **details):
    with open(OUT / f"nccl{RANK}.jsonl", "a") as file:
        file.write(json.dumps({"pid": os.getpid(), "call": call, **details}) + "\n")


def read_behind_stuck_collective():
    """Blocks where no signal reaches it, as `item()` would. Any rank's abort ends that, with garbage."""

    def aborts():
        return ABORTS.stat().st_size if ABORTS.exists() else 0

    def release(before):
        while aborts() == before:
            time.sleep(0.001)
        libc.pthread_mutex_unlock(mutex)

    libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex)
    _thread.start_new_thread(release, (aborts(),))  # The GPU is none of the script's threads.
    libc.pthread_mutex_lock(mutex)
    return float("nan")


class Double(GLOO):
    supports_splitting = True

    class Options:
        __module__ = "torch.distributed"  # The real ones are not the script's state either.
        is_high_priority_stream = False
        config = split_from = _timeout = None

    def __init__(self, store, rank, size, options):
        lone = {"enable_reconfigure": True} if hasattr(dist, "_reconfigure") else {}
        GLOO.__init__(self, dist.HashStore(), *((rank, size) if lone else (0, 1)), **lone)
        self._options, self._store, self._place = options, store, (rank, size)
        self.ranks = list(options.global_ranks_in_group) or list(range(size))
        self.error = ErrorType.SUCCESS
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # A list would count as the script's state.
        handling = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING")
        is_urgent, is_split = options.is_high_priority_stream, options.split_from is not None
        record("create", ranks=self.ranks, handling=handling, is_urgent=is_urgent, is_split=is_split)

    @staticmethod
    def get_runtime_nccl_version():
        return tuple(map(int, os.environ.get("TEST_NCCL_VERSION", "2.27.5").split(".")))

    @property
    def options(self):
        return self._options

    def eager_connect_single_device(self, device):
        """Like the real one, it returns only when all ranks of the group have come."""
        rank, size = self._place
        # Past torchpass's patches of the script's own store calls, as native code goes.
        dist.Store.set(self._store, str(rank), "here")
        dist.Store.wait(self._store, [str(each) for each in range(size)])
        record("connect", ranks=self.ranks)

    def perform_nocolor_split(self, device):
        record("split")

    def shutdown(self):
        record("shutdown", ranks=self.ranks)

    def abort(self):
        record("abort", ranks=self.ranks)
        with open(ABORTS, "a") as file:
            file.write(".")
        if (hang := OUT / f"abort-hangs{RANK}").exists():
            hang.unlink()
            threading.Event().wait()

    def _group_start(self):
        record("group_start")

    def _group_end(self):
        record("group_end")

    def _set_sequence_number_for_group(self):
        pass

    def get_error(self):
        return self.error


def _split(parent, members, timeout, opts, group_name, group_desc, **_):
    record("split")
    if parent.rank() not in members:
        return None
    store = dist.PrefixStore(group_name, parent.get_group_store())
    rank, size = members.index(parent.rank()), len(members)
    group = dist.ProcessGroup(store, rank, size)
    opts = opts or copy.copy(parent._get_backend(GPU).options)  # From 2.16 the native code copies them.
    opts.global_ranks_in_group, opts._timeout = members, timeout
    group._set_default_backend(group.BackendType.NCCL)
    group._register_backend(torch.device("cpu"), group.BackendType.GLOO, GLOO(store, rank, size))
    group._register_backend(GPU, group.BackendType.NCCL, Double(store, rank, size, opts))
    group._set_group_name(group_name)
    return group


@contextmanager
def with_accelerator():
    """For the few calls that ask. The optimizer would go looking for streams."""
    with mock.patch.multiple(
        torch.accelerator,
        is_available=lambda: True,
        device_count=lambda: 1,
        current_accelerator=lambda *_, **__: GPU,
    ):
        yield


c10d.ProcessGroupNCCL, c10d._NCCL_AVAILABLE = Double, True
# It is the classic backend on every release. new_nccl.py has the other.
os.environ["TORCH_DIST_USE_NCCL2"], c10d._NCCL_LEGACY_AVAILABLE = "0", True
if patch := getattr(dist.ProcessGroup.split_group, "__closure__", None):
    patch[0].cell_contents._split_group = _split  # torchpass-run has been here first, and must stay on top.
else:
    dist.ProcessGroup.split_group = _split
pynvml.nvmlInit = pynvml.nvmlShutdown = lambda: None
pynvml.nvmlDeviceGetCount, pynvml.nvmlDeviceGetHandleByIndex = lambda: 8, lambda index: index
pynvml.nvmlDeviceGetCudaComputeCapability = lambda _: (int(os.environ.get("TEST_GPU_GENERATION", 8)), 0)
torch.cuda.current_device = lambda: 0
torch.cuda.set_device = lambda _: None
torch.cuda.synchronize = lambda _: record("synchronize")
torch.cuda.current_stream = lambda *_: SimpleNamespace(synchronize=lambda: None)
