"""Where NVLink SHARP cannot occur, a failure keeps its live swap. NVML and the CUDA driver are stand-ins."""

import ctypes
from types import SimpleNamespace

import pynvml
import pytest

from torchpass_hpc.comms import devices, nccl

EIGHT_A_NODE = {"MASTER_ADDR": "n1", "LOCAL_WORLD_SIZE": "8", "WORLD_SIZE": "16"}
ONE_A_NODE = {"LOCAL_WORLD_SIZE": "1"}


@pytest.mark.parametrize(
    ("hardware", "env", "may_abort"),
    [
        ({}, {}, False),
        ({}, {"NCCL_NVLS_ENABLE": "0"}, True),
        ({}, {"TORCHPASS_ABORT_NVLS": "1"}, True),
        ({"generation": 8}, {}, True),
        ({"multicast": 0}, {}, True),
        ({"multicast": 0}, {"NCCL_NVLS_ENABLE": "1"}, False),
        ({"multicast": 0, "driver_status": 3}, {}, False),
        ({"gpus": 1}, {}, True),
        ({}, ONE_A_NODE, True),
        ({}, ONE_A_NODE | {"MASTER_ADDR": "127.0.0.1"}, False),
        ({"cluster": 7}, ONE_A_NODE, False),
        ({"cluster": 7}, ONE_A_NODE | {"NCCL_MNNVL_ENABLE": "0"}, True),
        ({"cluster": -pynvml.NVML_ERROR_NOT_SUPPORTED}, ONE_A_NODE, True),
        ({"cluster": -pynvml.NVML_ERROR_UNKNOWN}, ONE_A_NODE, False),
    ],
    ids=str,
)
def test_an_abort_is_withheld_only_where_it_may_meet_nvls(monkeypatch, hardware, env, may_abort):
    plug_in(monkeypatch, **hardware)
    for name in ("NCCL_NVLS_ENABLE", "NCCL_MNNVL_ENABLE", "TORCHPASS_ABORT_NVLS"):
        monkeypatch.delenv(name, raising=False)
    for name, value in (EIGHT_A_NODE | env).items():
        monkeypatch.setenv(name, value)
    assert (nccl.obstacle_to_abort() == "") == may_abort


def plug_in(monkeypatch, gpus=8, generation=9, multicast=1, driver_status=0, cluster=0):
    """A `cluster` below zero is an error of NVML's."""

    def fabric(gpu, info):
        if cluster < 0:
            raise pynvml.NVMLError(-cluster)
        info._obj.clusterUuid[0] = cluster

    def answer(reference, value):
        reference._obj.value = value
        return 0

    nvml = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: gpus,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetCudaComputeCapability": lambda gpu: (generation, 0),
        "nvmlDeviceGetGpuFabricInfo": fabric,
        "nvmlDeviceGetGpuFabricInfoV": fabric,
    }
    for name, function in nvml.items():
        monkeypatch.setattr(pynvml, name, function)
    driver = SimpleNamespace(
        cuInit=lambda flags: driver_status,
        cuDeviceGetCount=lambda count: answer(count, gpus),
        cuDeviceGet=answer,
        cuDeviceGetAttribute=lambda value, attribute, gpu: answer(value, multicast),
    )
    monkeypatch.setattr(devices, "ctypes", SimpleNamespace(**vars(ctypes) | {"CDLL": lambda name: driver}))
