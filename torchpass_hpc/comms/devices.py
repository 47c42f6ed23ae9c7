"""The GPUs that this process works on. Many scripts never make theirs the current device."""

import ctypes
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import torch

T = TypeVar("T")

_MULTICAST_SUPPORTED = 132
"""CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED"""


def in_use() -> list[int]:
    reserved = [index for index in range(torch.cuda.device_count()) if torch.cuda.memory_reserved(index)]
    current = torch.cuda.current_device()
    return sorted(reserved, key=lambda index: index != current) or [current]


def generation() -> int | None:
    """The major compute capability. torch would initialise CUDA, and DeviceMesh then choose no GPU."""
    import pynvml

    majors = _ask_each(lambda gpu: int(pynvml.nvmlDeviceGetCudaComputeCapability(gpu)[0]))
    return max(majors, default=None)


def count() -> int | None:
    """Of the node, and not only those that this process may use."""
    return len(_ask_each(lambda gpu: gpu)) or None


def may_be_linked_across_nodes() -> bool:
    """Whether NVLink may reach other nodes' GPUs, as in a GB200 rack. True if in doubt."""
    return any(_ask_each(_is_in_cluster) or [True])


def may_multicast() -> bool:
    """Asks the driver what NCCL asks it, which makes no context. True if in doubt."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return True
    gpus, gpu, is_supported = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(gpus)) or not gpus.value:
        return True
    return any(
        driver.cuDeviceGet(ctypes.byref(gpu), index)
        or driver.cuDeviceGetAttribute(ctypes.byref(is_supported), _MULTICAST_SUPPORTED, gpu)
        or is_supported.value
        for index in range(gpus.value)
    )


def _is_in_cluster(gpu: Any) -> bool:
    import pynvml

    info = (getattr(pynvml, "c_nvmlGpuFabricInfo_v2_t", None) or pynvml.c_nvmlGpuFabricInfoV_t)()
    with suppress(pynvml.NVMLError_NotSupported):
        try:
            pynvml.nvmlDeviceGetGpuFabricInfoV(gpu, ctypes.byref(info))
        except pynvml.NVMLError_FunctionNotFound:  # An older driver has only the deprecated call.
            info = pynvml.c_nvmlGpuFabricInfo_t()
            pynvml.nvmlDeviceGetGpuFabricInfo(gpu, ctypes.byref(info))
    return any(bytes(info.clusterUuid))


def _ask_each(question: Callable[[Any], T]) -> list[T]:
    """Empty if NVML does not answer."""
    import pynvml

    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            return [
                question(pynvml.nvmlDeviceGetHandleByIndex(i)) for i in range(pynvml.nvmlDeviceGetCount())
            ]
        finally:
            pynvml.nvmlShutdown()
    return []
