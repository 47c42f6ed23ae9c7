"""Tells whether anything has written to a tensor, without reading it.

A mark is torch's copy-on-write state, with the copy dropped at once. It belongs to the storage, and goes as
soon as any code asks torch for a pointer to write through: an operator, `.data`, NumPy, a collective or an
extension. Nothing is copied then, and the address stays. Only a pointer taken before the mark escapes it.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence

import torch

from torchpass_hpc.values import dtensor
from torchpass_hpc.values.torch_internals import storage_id

IN_PARALLEL_LOOP = "Materializing a storage in the loop function of at::parallel_for"
"""torch's error for native code that asks for the pointer of a marked tensor in such a place."""


def mark(local_tensors: Iterable[torch.Tensor]) -> None:
    with torch.no_grad():
        for each in local_tensors:
            torch._lazy_clone(each)


is_marked: Callable[[torch.Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]


def is_shared(local_tensor: torch.Tensor) -> bool:
    """Whether a NumPy array, a file or another process may have its memory too."""
    storage = local_tensor.untyped_storage()
    return not storage.resizable() or (local_tensor.is_cpu and storage.is_shared())


def memory_of(local_tensor: torch.Tensor) -> object:
    """Equal while a tensor lies in one place. Unlike `data_ptr`, it leaves a mark alone."""
    if hasattr(local_tensor, "const_data_ptr"):
        return local_tensor.const_data_ptr(), local_tensor.stride()
    return storage_id(local_tensor), local_tensor.storage_offset(), local_tensor.stride()


class WriteMarks:
    """Of tensors that the script may also drop, or give other memory. It keeps none of them alive."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._references = list(map(weakref.ref, tensors))
        self._has_dtensors = any(map(dtensor.is_dtensor, tensors))
        self._memory = list(map(memory_of, self.local_tensors()))

    def local_tensors(self) -> list[torch.Tensor]:
        alive = [tensor for each in self._references if (tensor := each()) is not None]
        return list(map(dtensor.local, alive)) if self._has_dtensors else alive

    def set(self) -> None:
        mark(self.local_tensors())

    def clear(self) -> None:
        for each in self.local_tensors():
            each.data_ptr()

    def are_intact(self) -> bool:
        found = self.local_tensors()
        return all(map(is_marked, found)) and list(map(memory_of, found)) == self._memory
