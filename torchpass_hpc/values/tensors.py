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
    return tensor.numel() > 0 and not is_wrapper(tensor) and tensor.untyped_storage().nbytes() > 0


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
        target, source = dtensor.local(target), dtensor.local(source)
        target.detach().copy_(source.detach())
        if is_wrapper(target) and type(source) is type(target):
            _overwrite_attributes(vars(target), vars(source))
    else:
        target.data = source


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it is of a subclass that keeps its values in other tensors, as float8 weights do."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """The first tensor of its own shape that a wrapper holds, or else the tensor itself.

    `__tensor_flatten__` would name them too, but torchao's waits for the GPU.
    """
    for inner in vars(tensor).values() if is_wrapper(tensor) else ():
        if isinstance(inner, torch.Tensor) and inner.shape == tensor.shape:
            return unwrapped(inner)
    return tensor


def _overwrite_attributes(target: dict[str, Any], source: dict[str, Any]) -> None:
    """A wrapper's `copy_` may round, and may leave out a scale that was worked out from the old values."""
    for name in target.keys() - source.keys():
        if isinstance(target[name], torch.Tensor):
            del target[name]
    for name, saved in source.items():
        own = target.get(name)
        if isinstance(own, torch.Tensor) and isinstance(saved, torch.Tensor) and _form(own) == _form(saved):
            overwrite(own, saved)
        elif isinstance(saved, torch.Tensor | int | float) or isinstance(own, torch.Tensor | int | float):
            target[name] = saved


def _form(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def memory(tensor: torch.Tensor) -> memoryview:
    """Of a dense tensor on the CPU. Valid for as long as the caller holds that."""
    if not (address := tensor.data_ptr()) and tensor.nbytes:
        raise TypeError(f"a {type(tensor).__name__} has no memory of its own to read")
    return memory_at(address, tensor.nbytes)


def memory_at(address: int, size: int) -> memoryview:
    return _ALL_MEMORY[address : address + size]


def to_bytes(tensor: torch.Tensor) -> bytes:
    dense = tensor.contiguous()
    return ctypes.string_at(dense.data_ptr(), dense.nbytes)


def checksum(tensor: torch.Tensor) -> int:
    on_host = dense(tensor).cpu().contiguous()  # Named, since its memory must outlive the view.
    return xxhash.xxh3_64_intdigest(memory(on_host))
