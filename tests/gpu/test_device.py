"""The choice of a GPU, a snapshot and the health watcher on this machine's device, with no job."""

import os
import subprocess
import sys
from contextlib import closing

import msgspec
import pytest
import torch

from gpu.jobs import DEVICE, ON_GPU, OVER_THE_FABRIC
from scripts.gpus import take_gpu
from support import fake_nvml
from support.local_job import clean_environment
from torchpass_hpc.snapshot.layout import LiveTensors
from torchpass_hpc.snapshot.reader import SnapshotReader
from torchpass_hpc.snapshot.writer import SnapshotWriter
from torchpass_launcher.health import readings


@pytest.mark.parametrize(
    ("gpus", "env", "index", "is_shared"),
    [(1, {}, 0, True), (3, {}, 2, False), (3, OVER_THE_FABRIC, 2, True)],
)
def test_a_worker_that_shares_its_gpu_passes_for_a_host_of_its_own(mocker, gpus, env, index, is_shared):
    mocker.patch.dict(os.environ, {"RANK": "2", "WORLD_SIZE": "3", **env}, clear=True)
    mocker.patch.object(torch.cuda, "device_count", return_value=gpus)
    set_device = mocker.patch.object(torch.cuda, "set_device")
    assert take_gpu() == torch.device("cuda", index)
    set_device.assert_called_once_with(index)
    assert (str(os.getpid()) in os.environ.get("NCCL_HOSTID", "")) == is_shared


def test_a_snapshot_is_exact_and_takes_no_room_on_the_gpu():
    """But for the 64 MiB that a fingerprint takes, however large the tensors are."""
    size = 16384 if ON_GPU else 64
    weight = torch.nn.Parameter(torch.rand(size, size, device=DEVICE).t())
    counter = torch.ones(3, device=DEVICE, dtype=torch.int64)
    expected = weight.detach().to("cpu", copy=True)
    if ON_GPU:
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
    with closing(SnapshotWriter()) as writer:
        writer.live_tensors = LiveTensors({"weight": weight})
        writer.add("state", [weight.detach(), counter])
        writer.flush()
        counter += 1
        writer.hold_back()
        weight.data.zero_()
        if ON_GPU:
            torch.cuda.synchronize()
        assert writer.is_done() and writer.is_intact()
        writer.finish()
        with closing(SnapshotReader([os.dup(writer.local.descriptor)])) as reader:
            _, counted = reader.load("state", LiveTensors({"weight": weight}))
    if ON_GPU:
        assert torch.cuda.max_memory_allocated() - before < weight.nbytes / 4
    assert torch.equal(weight.detach().cpu(), expected)
    assert counted.tolist() == [1, 1, 1] and counted.device == counter.device


def watch(env, uuids):
    """Checks that the watcher finds those GPUs, reads them, and finds them fit. Returns what NVML lacks."""
    brief = msgspec.json.encode(readings.Brief(interval=1.0))
    command = [sys.executable, "-m", "torchpass_launcher.health.nvml_probe", brief]
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as probe:
        try:
            answers = (msgspec.json.decode(line, type=readings.Answer) for line in probe.stdout)
            found = next(answers)
            assert isinstance(found, readings.Found), found
            # Another test may be raising an Xid.
            first = next(each for each in answers if not isinstance(each, readings.Event))
        finally:
            probe.kill()
    assert {gpu.uuid for gpu in found.gpus} == uuids
    assert [reading.gpu for reading in first.readings] == [gpu.name for gpu in found.gpus]
    for reading in first.readings:
        assert not reading.is_lost and 0 < reading.temperature < 120
    command = [sys.executable, "-m", "torchpass_launcher.health.once"]
    verdict = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (verdict.returncode, verdict.stdout) == (0, "nothing condemns this node\n"), verdict.stderr
    return first.gaps


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_the_watcher_on_real_nvml(record, tmp_path):
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    record(gaps=watch(clean_environment(tmp_path), {f"GPU-{gpu.uuid}" for gpu in gpus}))


@pytest.mark.skipif(ON_GPU, reason="stands in for the test on real NVML")
def test_the_watcher_on_a_scripted_nvml(tmp_path):
    nvml = fake_nvml.FakeNvml(tmp_path / "nvml", ["n1"])
    nvml.set("n1", corrected=fake_nvml.NOT_SUPPORTED)
    (gap,) = watch(clean_environment(tmp_path, **nvml.env, TORCHPASS_NODE="n1"), {"GPU-0n1"})
    assert "ECC errors" in gap
