"""The GPUs that this process works on. Many scripts never make theirs the current device."""

from contextlib import suppress

import torch


def in_use() -> list[int]:
    reserved = [index for index in range(torch.cuda.device_count()) if torch.cuda.memory_reserved(index)]
    current = torch.cuda.current_device()
    return sorted(reserved, key=lambda index: index != current) or [current]


def generation() -> int | None:
    """The major compute capability. torch would initialise CUDA, and DeviceMesh then choose no GPU."""
    import pynvml

    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
            return max(
                (int(pynvml.nvmlDeviceGetCudaComputeCapability(each)[0]) for each in handles), default=None
            )
        finally:
            pynvml.nvmlShutdown()
    return None
