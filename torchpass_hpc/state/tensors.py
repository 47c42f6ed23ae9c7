"""A tensor's own bytes, without NumPy and without a copy where the layout allows."""

import ctypes

import torch


def is_plain(value: object) -> bool:
    """Whether dtype, shape, strides and bytes say all that there is to say about it."""
    return (
        type(value) is torch.Tensor
        and value.layout is torch.strided
        and not (value.is_quantized or value.is_nested or value.is_meta)
    )


def dense_on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    """The same values in one unbroken block of host memory, in the same dimension order."""
    tensor = tensor.detach().resolve_conj().resolve_neg().cpu()
    if tensor.is_contiguous():
        return tensor
    by_stride = sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)
    return tensor if tensor.permute(by_stride).is_contiguous() else tensor.contiguous()


def memory(dense: torch.Tensor) -> memoryview:
    """Valid for as long as the caller holds `dense`."""
    if not dense.nbytes:
        return memoryview(bytearray())
    return memoryview((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr())).cast("B")
