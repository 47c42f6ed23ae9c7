"""Compares trees across processes by their leaves, which a pickle's bytes cannot do."""

import copyreg
import os
import pickle
import sys
import types
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch

from torchpass_hpc.values import dtensor, known_sums, tensors, torch_internals, trees

Path = tuple[str, ...]
Digest = dict[Path, str]

_SCALARS = (str, bytes, bytearray, int, float, complex, type(None), os.PathLike, torch.dtype, torch.device)
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodType, types.ModuleType)


def leaves(tree: Any) -> Iterator[tuple[Path, Any]]:
    """Every tensor, array and scalar, with the way to it. Other objects are opened as pickle would."""
    return trees.leaves(tree, children)


def digest(tree: Any, tensors_only: bool = False) -> Digest:
    """Stored snapshots hold whole digests. One of tensors only is free to use a much quicker sum."""
    if tensors_only:
        return {path: _quick_checksum(leaf) for path, leaf in _tensors_in(tree)}
    return {path: checksum(leaf) for path, leaf in leaves(tree)}


def of_batch(tree: Any) -> Digest:
    """Of its tensors. Stored snapshots hold it, so the sum must stay the same, also on a GPU."""
    return {path: _with_form(leaf, tensors.checksum(leaf)) for path, leaf in _tensors_in(tree)}


def quick_digest(tree: Any) -> Digest:
    """Of all leaves, for a comparison within this process."""
    return {path: _quick_checksum(leaf) for path, leaf in leaves(tree)}


def checksum(leaf: Any, tensor_sum: Callable[[memoryview], int] = zlib.crc32) -> str:
    if isinstance(leaf, torch.Tensor):
        dense = tensors.dense(leaf).cpu().contiguous()
        return f"{leaf.dtype}{tuple(leaf.shape)}{tensor_sum(tensors.memory(dense))}"
    if _is_array(leaf):
        return f"{leaf.dtype}{leaf.shape}{zlib.crc32(leaf.tobytes())}"
    return str(zlib.crc32(leaf)) if isinstance(leaf, (bytes, bytearray)) else repr(leaf)


def first_difference(expected: Digest, found: Digest) -> str | None:
    """The dotted path of a leaf that differs, or that only one side has."""
    for path in (*expected, *found):
        if expected.get(path) != found.get(path):
            return ".".join(path) or "its value"
    return None


def reduce(thing: Any) -> Any:
    """As pickle does it."""
    reducer = copyreg.dispatch_table.get(type(thing))
    return reducer(thing) if reducer else thing.__reduce_ex__(4)


def _tensors_in(tree: Any) -> Iterator[tuple[Path, torch.Tensor]]:
    for path, leaf in leaves(tree):
        if not isinstance(leaf, torch.Tensor):
            continue
        is_extra_state = bool(path) and path[-1].endswith(torch_internals.EXTRA_STATE)
        if is_extra_state and (inside := list(_tensors_in(_unpickled(leaf)))):
            yield from (((*path, *rest), each) for rest, each in inside)
        else:
            yield path, leaf


def _unpickled(extra_state: torch.Tensor) -> Any:
    """Transformer Engine's is a pickle of tensors, whose bytes hold their addresses. None for any other."""
    if extra_state.dtype is torch.uint8 and extra_state.is_cpu:
        content = tensors.to_bytes(extra_state)
        if content.startswith(pickle.PROTO) and content.endswith(pickle.STOP):
            with suppress(Exception):
                return pickle.loads(content)
    return None


def _quick_checksum(leaf: Any) -> str:
    """During a restore a tensor's may be known already."""
    if not isinstance(leaf, torch.Tensor):
        return checksum(leaf)
    if (found := known_sums.get(leaf)) is None:
        known_sums.note(leaf, found := known_sums.compute(leaf))
    return _with_form(leaf, found)


def _with_form(tensor: torch.Tensor, found: int) -> str:
    return f"{tensor.dtype}{tuple(tensor.shape)}{found}"


def _is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return bool(numpy and isinstance(value, (numpy.ndarray, numpy.generic)) and not value.dtype.hasobject)


def children(node: Any) -> trees.Children:
    if isinstance(node, _SCALARS) or tensors.is_plain(node) or _is_array(node):
        return None
    return () if isinstance(node, _CODE) else ((str(key), child) for key, child in _inside(node))


def _inside(node: Any) -> Iterator[tuple[object, Any]]:
    if isinstance(node, torch.Tensor):
        yield from enumerate(_inner_tensors(node))
    elif isinstance(node, Mapping):
        # A key's own repr may hold an address.
        for number, (key, child) in enumerate(node.items()):
            yield (key if isinstance(key, (*_SCALARS, tuple)) else number), child
    elif isinstance(node, (list, tuple)):
        yield from enumerate(node)
    elif isinstance(node, (set, frozenset)):
        yield from enumerate(sorted(sorted(digest(member).items()) for member in node))
    else:
        yield from _reduced(node)


def _inner_tensors(tensor: Any) -> list[Any]:
    if (local := dtensor.local(tensor)) is not tensor:
        return [local]
    if hasattr(tensor, "__tensor_flatten__"):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [each for each in inner if isinstance(each, torch.Tensor)]
    if tensor.is_meta:
        return []
    if tensor.is_nested:
        return list(tensor.unbind())
    if tensor.is_quantized:
        return [tensor.dequantize()]
    if tensor.layout is not torch.strided:
        sparse = tensor.detach().to_sparse().coalesce()
        return [sparse.indices(), sparse.values()]
    return [tensor.detach().as_subclass(torch.Tensor)]


def _reduced(node: Any) -> list[tuple[object, Any]]:
    try:
        reduction = reduce(node)
        if isinstance(reduction, str):
            return []
        _, arguments, state, items, entries = (*reduction, None, None, None)[:5]
        return [("args", arguments), ("state", state), ("items", [*(items or ()), *(entries or ())])]
    except Exception:
        return []
