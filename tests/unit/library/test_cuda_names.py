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


def missing(holder, names):
    return [name for name in names.split() if not hasattr(holder, name)]


def test_the_backends_and_their_options():
    common = "abort shutdown get_error eager_connect_single_device options"
    for kind in KINDS:
        assert missing(kind, common if kind is NEW else f"{common} _group_start _group_end") == []
    assert missing(torch._C._distributed_c10d.ErrorType, "SUCCESS TIMEOUT") == []


def test_the_version_is_that_of_the_library_that_is_loaded(tmp_path):
    (tmp_path / "other.c").write_text("int ncclGetVersion(int *version) { *version = 22805; return 0; }")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "other.so", "other.c"], cwd=tmp_path, check=True)
    script = "from torchpass_hpc.comms import nccl; print(nccl.obstacle())"
    env = os.environ | {"LD_PRELOAD": str(tmp_path / "other.so")}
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


@pytest.mark.skipif(c10d.__dict__.get("ProcessGroupNCCL") is NEW, reason="this torch has no classic backend")
def test_the_unconnected_classic_backend_reaches_the_real_constructor():
    with nccl.unconnected():
        arguments = (dist.HashStore(), 0, 2, c10d.ProcessGroupNCCL.Options())
        if torch.cuda.is_available():
            assert c10d.ProcessGroupNCCL(*arguments).size() == 2
        else:
            with pytest.raises((ValueError, RuntimeError), match=r"no GPUs found|driver"):
                c10d.ProcessGroupNCCL(*arguments)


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
