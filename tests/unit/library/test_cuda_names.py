"""Each CUDA and NCCL name that the library uses is in torch's CUDA build, which imports without a GPU."""

import inspect
import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from torchpass_hpc.comms import nccl

pytestmark = pytest.mark.skipif(
    not dist.is_nccl_available(), reason="needs a CUDA build: make test-torch TORCH=2.16"
)
NEW = getattr(c10d, "ProcessGroupNCCL2", None)
KINDS = {getattr(c10d, "ProcessGroupNCCL", None), NEW} - {None}
needs_classic = pytest.mark.skipif(not KINDS - {NEW}, reason="this torch has no classic backend")


def missing(holder, names):
    return [name for name in names.split() if not hasattr(holder, name)]


def preloading(folder, source):
    (folder / "other.c").write_text(source)
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "other.so", "other.c"], cwd=folder, check=True)
    return os.environ | {"LD_PRELOAD": str(folder / "other.so")}


def test_the_backends_and_their_options():
    common = "abort shutdown get_error eager_connect_single_device options"
    for kind in KINDS:
        assert missing(kind, common if kind is NEW else f"{common} _group_start _group_end") == []
    assert missing(torch._C._distributed_c10d.ErrorType, "SUCCESS TIMEOUT") == []


def test_the_version_is_that_of_the_library_that_is_loaded(tmp_path):
    env = preloading(tmp_path, "int ncclGetVersion(int *version) { *version = 22805; return 0; }")
    script = "from torchpass_hpc.comms import nccl; print(nccl.obstacle())"
    assert subprocess.check_output([sys.executable, "-c", script], env=env).startswith(
        b"NCCL 2.28.5 can hang"
    )
    assert nccl.obstacle() == ""


def test_a_new_backend_gets_the_old_ones_options():
    class Arguments:
        options = c10d.ProcessGroupNCCL.Options()

        def __init__(self, *arguments):
            self.given = arguments

    like = Arguments.options
    like.is_high_priority_stream, like._timeout, like.config.max_ctas = True, timedelta(days=1), 7
    like.split_color = 5
    _, rank, size, options = nccl.create(dist.HashStore(), "link", [4, 6], 6, Arguments(), None).given
    assert (rank, size, options.global_ranks_in_group, options.split_from) == (1, 2, [4, 6], None)
    assert (options.is_high_priority_stream, options._timeout) == (True, like._timeout)
    assert options.config.max_ctas == 7


ONE_GPU = """
int cudaGetDeviceCount(int *count) { *count = 1; return 0; }
int cudaGetDevice(int *device) { *device = 0; return 0; }
"""
CLASSIC_GROUPS = """
import datetime, torch, torch.distributed as dist
from torchpass_hpc.comms import groups, links, nccl
from torchpass_hpc.wire.messages import Address
torch.cuda.is_initialized = lambda: True
dist.ProcessGroupNCCL.eager_connect_single_device = lambda backend, _: print("connect", backend.size())
tracker = groups.Groups(print, lambda _: nccl.make_watchdog_lenient())
tracker.detach(2, {}, print)
dist.init_process_group("nccl", device_id=torch.device("cuda", 0), timeout=datetime.timedelta(seconds=25))
mesh = dist.init_device_mesh("cuda", (2, 2))
tracker.end_setup()
store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
for number, end in enumerate((nccl.shut_down, nccl.abort), 1):
    end(old := tracker.communicators())
    tracker.switch(links.Generation(number, Address("127.0.0.1", store.port)), tracker.late())
    for each in tracker.communicators():
        assert type(each) is dist.ProcessGroupNCCL and each not in old and not nccl.trouble(each)
        print(each.rank(), each.options.global_ranks_in_group, nccl.timeout(each))
dist.destroy_process_group()
"""


@needs_classic
def test_a_replacements_real_classic_backends_are_rebuilt_after_a_shutdown_and_an_abort(tmp_path):
    """Until it connects, the backend asks CUDA only how many GPUs there are and which is the current one."""
    env = preloading(tmp_path, ONE_GPU) | {"TORCH_DIST_USE_NCCL2": "0", "RANK": "2", "WORLD_SIZE": "4"}
    printed = subprocess.check_output([sys.executable, "-c", CLASSIC_GROUPS], env=env, text=True)
    rebuild = ["connect 4", "connect 2", "connect 2", "2 [0, 1, 2, 3] 25.0"]
    rebuild += [
        f"{place} {c10d.default_pg_nccl_timeout.total_seconds()}" for place in ("1 [0, 2]", "0 [2, 3]")
    ]
    assert printed.splitlines() == rebuild * 2


NEW_GROUPS = """
import os, torch, torch.distributed as dist
from torchpass_hpc.comms import backends, groups, nccl
torch.cuda.device_count = lambda: 4
tracker = groups.Groups(print, lambda _: None)
tracker.detach(2, {}, print)
options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
dist.init_process_group("nccl", pg_options=options)
pair = dist.new_group([1, 2])
split = dist.split_group(split_ranks=[[2, 0]])
made = tracker.communicators()
nccl.shut_down(made)
for group, backend in zip((dist.group.WORLD, pair, split), made, strict=True):
    print(backend.name(), group.bound_device_id, group.rank(), group.size(), nccl.trouble(backend) or "sound")
print(made[0].options.is_high_priority_stream, options.enable_reconfigure)

# The successor would connect at once, and so needs a driver, were it not lazy.
made[0].options.lazy_init = True
successor = nccl.create(dist.HashStore(), "link", [0, 1, 2], 2, made[0], torch.device("cuda", 1))
backends.install(dist.group.WORLD, backends.kinds_of("nccl"), {"nccl": successor})
assert tracker.communicators()[0] is successor
print(successor.name(), successor.bound_device_id, successor.options.enable_reconfigure, flush=True)
os._exit(0)  # With no driver, their destructor aborts.
"""


@pytest.mark.skipif(NEW is None, reason="this torch has only the classic backend")
def test_a_replacement_makes_real_backends_of_the_new_kind_that_reach_no_peer_and_no_gpu():
    env = os.environ | {"TORCH_DIST_USE_NCCL2": "1", "RANK": "2", "LOCAL_RANK": "1", "WORLD_SIZE": "3"}
    assert subprocess.check_output([sys.executable, "-c", NEW_GROUPS], env=env, text=True).splitlines() == [
        "nccl2 cuda:1 2 3 sound",
        "nccl2 cuda:1 1 2 sound",
        "nccl2 cuda:1 0 2 sound",
        "True False",
        "nccl2 cuda:1 False",
    ]


def test_the_watchdog_reads_each_setting():
    headers = (Path(torch.__file__).parent / "include/torch/csrc/distributed/c10d").glob("*.hpp")
    text = "".join(header.read_text() for header in headers)
    assert [name for name in nccl.LENIENT_WATCHDOG if f'"{name}"' not in text] == []


def test_streams_events_and_pinning():
    assert missing(torch._C._cudart, "cudaHostRegister cudaHostUnregister") == []
    assert int(torch._C._cudart.cudaError.success) == 0
    assert missing(torch.cuda.Stream, "wait_stream wait_event record_event synchronize") == []
    assert missing(torch.cuda.Event, "query synchronize") == []
    assert missing(torch.cuda.CUDAGraph, "capture_begin") == []


def test_dtensors_random_tracker():
    from torch.distributed.tensor import _random

    assert _random._rng_tracker is None
    assert "run_state_sync" in inspect.signature(_random.OffsetBasedRNGTracker).parameters
