"""Each CUDA and NCCL name that the library uses is in torch's CUDA build, which imports without a GPU."""

import inspect
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from torchpass_hpc.comms import nccl

pytestmark = pytest.mark.skipif(
    not dist.is_nccl_available(), reason="needs a CUDA build: make test-torch TORCH=2.14"
)


def missing(holder, names):
    return [name for name in names.split() if not hasattr(holder, name)]


def test_the_backend_and_its_options():
    backend = c10d.ProcessGroupNCCL
    assert (
        missing(
            backend, "abort shutdown _group_start _group_end get_error eager_connect_single_device options"
        )
        == []
    )
    assert missing(torch._C._distributed_c10d.ErrorType, "SUCCESS TIMEOUT") == []
    assert len(torch.cuda.nccl.version()) >= 3


def test_a_new_backend_gets_the_old_ones_options(monkeypatch):
    like = c10d.ProcessGroupNCCL.Options()
    like.is_high_priority_stream, like._timeout, like.config.max_ctas, like.split_color = (
        True,
        timedelta(days=1),
        7,
        5,
    )

    class Arguments(tuple):
        Options = c10d.ProcessGroupNCCL.Options

        def __new__(cls, *arguments):
            return arguments

    monkeypatch.setattr(c10d, "ProcessGroupNCCL", Arguments)
    _, rank, size, options = nccl.create(dist.HashStore(), "link", [4, 6], 6, like)
    assert (rank, size, options.global_ranks_in_group, options.split_from) == (1, 2, [4, 6], None)
    assert (options.is_high_priority_stream, options._timeout, options.config.max_ctas) == (
        True,
        like._timeout,
        7,
    )


def test_the_unconnected_backend_reaches_the_real_constructor():
    with nccl.unconnected():
        arguments = (dist.HashStore(), 0, 2, c10d.ProcessGroupNCCL.Options())
        if torch.cuda.is_available():
            assert c10d.ProcessGroupNCCL(*arguments).size() == 2
        else:
            with pytest.raises((ValueError, RuntimeError), match=r"no GPUs found|driver"):
                c10d.ProcessGroupNCCL(*arguments)


def test_the_watchdog_reads_each_setting():
    header = Path(torch.__file__).parent / "include/torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp"
    assert [name for name in nccl.LENIENT_WATCHDOG if f'"{name}"' not in header.read_text()] == []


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
