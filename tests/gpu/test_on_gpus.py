"""Snapshots on a real GPU, and each layout on real NCCL against plain torchrun."""

import os
from contextlib import closing

import pytest
import torch

from support.agents import lose_while_held
from torchpass_hpc.snapshot.layout import LiveTensors
from torchpass_hpc.snapshot.reader import SnapshotReader
from torchpass_hpc.snapshot.writer import SnapshotWriter

ON_GPUS = {
    "TEST_DEVICE": "cuda",
    "TEST_WIDTH": "1024",
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_SOCKET_IFNAME": "lo",
}


def test_a_snapshot_is_exact_and_takes_no_room_on_the_gpu(gpus):
    gpus(1)
    weight = torch.nn.Parameter(torch.rand(4096, 4096, device="cuda").t())
    counter = torch.ones(3, device="cuda", dtype=torch.int64)
    expected, before = weight.detach().cpu(), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with closing(SnapshotWriter()) as writer:
        writer.live_tensors = LiveTensors({"weight": weight})
        writer.add("state", [weight.detach(), counter])
        writer.flush()
        counter += 1
        writer.hold_back()
        weight.data.zero_()
        torch.cuda.synchronize()
        assert writer.is_done() and writer.is_intact()
        writer.finish()
        with closing(SnapshotReader([os.dup(writer.local.descriptor)])) as reader:
            _, counted = reader.load("state", LiveTensors({"weight": weight}))
    assert torch.cuda.max_memory_allocated() - before < weight.nbytes / 10
    assert torch.equal(weight.detach().cpu(), expected) and counted.tolist() == [1, 1, 1] and counted.is_cuda


def test_one_rank_survives_a_kill_and_a_move(train, reference, gpus):
    gpus(1)
    job = train("", [5], "layouts.py", 1, env=ON_GPUS | {"TEST_FAULTS": "0:3:optimizer:SIGKILL"})
    assert job.migrate("n1").returncode == 0
    assert job.wait() == 0
    assert [event["rung"] for event in job.events("recovery_finished")] == ["warm_restart"]
    job.results.assert_identical_but_for_repeats(reference("", "layouts.py", 1, **ON_GPUS), 1)


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("features", "nodes", "nproc"),
    [
        *((name, 2, 1) for name in ("ddp", "static_graph unused hook", "zero", "fsdp2 validate", "tensor")),
        *((name, 2, 1) for name in ("pipeline", "pipeline interleaved", "experts", "fsdp2 async_save")),
        ("hsdp", 2, 2),
        ("fsdp_tp", 2, 2),
        ("pp_dp_tp", 4, 2),
    ],
)
def test_a_kill_a_move_and_a_lost_node(train, reference, gpus, features, nodes, nproc):
    gpus(nodes * nproc)
    job = train(
        features, [4, 7], "layouts.py", nodes, nproc, env=ON_GPUS | {"TEST_FAULTS": "1:0:forward:SIGKILL"}
    )
    assert job.migrate("n1").returncode == 0
    lose_while_held(job, "n2")
    assert job.wait(600) == 0
    changes = (*job.events("move_finished"), *job.events("recovery_finished"))
    assert len(changes) == 3 and "cold_restart" not in [event["rung"] for event in changes]
    print(*(event["reason"] for event in changes), sep="\n")
    job.results.assert_identical_but_for_repeats(
        reference(features, "layouts.py", nodes * nproc, **ON_GPUS), 2
    )
