"""A tensor's own bytes, without NumPy and without a copy where the layout allows."""

import ctypes
import sys
from typing import Any

import torch
import xxhash

from torchpass_hpc.values import dtensor

_ALL_MEMORY = memoryview((ctypes.c_char * sys.maxsize).from_address(0)).cast("B")
"""To slice this is many times quicker than to make a view for each tensor."""


def is_plain(value: object) -> bool:
    """Whether dtype, shape, strides and bytes say all that there is to say about it."""
    return type(value) is torch.Tensor and is_strided(value)


def is_strided(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)


def has_memory(tensor: torch.Tensor) -> bool:
    """Sharded training frees the memory under a tensor, and keeps its shape."""
    return tensor.numel() > 0 and tensor.untyped_storage().nbytes() > 0


def identity(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Equal for two objects that are the same view of the same memory."""
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """The same values in one unbroken block, in the same dimension order."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.is_contiguous():
        return tensor
    by_stride = sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)
    return tensor if tensor.permute(by_stride).is_contiguous() else tensor.contiguous()


def overwrite(target: torch.Tensor, source: torch.Tensor) -> None:
    if (target.shape, target.dtype) == (source.shape, source.dtype):
        dtensor.local(target).detach().copy_(dtensor.local(source).detach())
    else:
        target.data = source


def memory(tensor: torch.Tensor) -> memoryview:
    """Of a dense tensor on the CPU. Valid for as long as the caller holds that."""
    return memory_at(tensor.data_ptr(), tensor.nbytes)


def memory_at(address: int, size: int) -> memoryview:
    return _ALL_MEMORY[address : address + size]


def to_bytes(tensor: torch.Tensor) -> bytes:
    dense = tensor.contiguous()
    return ctypes.string_at(dense.data_ptr(), dense.nbytes)


def checksum(tensor: torch.Tensor) -> int:
    on_host = dense(tensor).cpu().contiguous()  # Named, since its memory must outlive the view.
    return xxhash.xxh3_64_intdigest(memory(on_host))
