"""Fingerprints of whole values, which are the same in every process."""

import pickle
from typing import Any

import torch
import xxhash

from torchpass_hpc.catalog import kinds
from torchpass_hpc.search.graph import pages
from torchpass_hpc.values import fingerprints, tensors

_HASHED_BY_VALUE = {str, bytes, int, float, bool}


def fingerprint(thing: Any) -> str | None:
    """It begins with the value's size in bytes. None if it holds anything that must keep its identity."""
    if isinstance(thing, torch.Tensor):
        return of_tensor(thing)
    if kinds.is_numeric_array(thing):
        return of_array(thing)
    if isinstance(thing, set | frozenset) and not _has_repeatable_order(thing):
        return None
    sink = _Sink()
    pickler = _Fingerprinter(sink, 5)
    pickler.fast = not kinds.is_pickled(type(thing))  # Without the memo, equal values give equal bytes.
    try:
        pickler.dump(thing)
    except Exception:
        return None
    return f"{sink.size + pickler.tensor_bytes} {sink.digest.hexdigest()}"


def size_of(fingerprint: str) -> int:
    return int(fingerprint.partition(" ")[0])


def of_tensor(tensor: torch.Tensor) -> str:
    dense = tensors.dense(tensor)
    contents = dense if dense.is_cpu else fingerprints.sample([dense]).cpu()
    digest = _digest(dense, tensors.memory(contents))
    return f"{tensor.nbytes} {tensor.dtype}{tuple(tensor.shape)}{dense.stride()} {digest}"


def of_array(array: Any) -> str:
    flat = array.ravel("K")
    digest = _digest(flat, tensors.memory_at(flat.__array_interface__["data"][0], flat.nbytes))
    return f"{array.nbytes} {array.dtype.str}{array.shape}{array.strides} {digest}"


def _digest(thing: Any, memory: memoryview) -> str:
    """A mapped file is not read, since it may be far larger than the memory."""
    return "file" if pages.is_read_only_file(thing) else xxhash.xxh3_128_hexdigest(memory)


def _has_repeatable_order(members: Any) -> bool:
    types = set(map(type, members)) - _HASHED_BY_VALUE
    if types == {tuple}:
        return _has_repeatable_order([part for each in members if type(each) is tuple for part in each])
    return not types


class _Sink:
    def __init__(self) -> None:
        self.digest = xxhash.xxh3_128()
        self.size = 0

    def write(self, data: Any) -> None:
        view = pickle.PickleBuffer(data).raw()
        self.digest.update(view)
        self.size += view.nbytes


class _Fingerprinter(pickle.Pickler):
    tensor_bytes = 0

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.nn.Parameter | torch.nn.Module | torch.optim.Optimizer):
            raise pickle.PicklingError("it is trained")
        if isinstance(value, torch.Tensor):
            if not tensors.is_plain(value) or value.requires_grad:
                raise pickle.PicklingError("it is no plain tensor")
            self.tensor_bytes += value.nbytes
            return str, (of_tensor(value),)
        return NotImplemented
