"""Checksums that are cheap enough for every step: of a sample of a batch, and of the global generators."""

import _random
import functools
import random
import sys
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from xxhash import xxh3_64_intdigest

from torchpass_hpc.values import digest, tensors, trees

_WHOLE_BYTES = 1 << 17
_WORDS = 512
_MOST_ELEMENTS = 4096
_MOST_ITEMS = 64
_MOST_LEAVES = 256
_MT19937_BYTES = 2500
_PLAIN = frozenset({type(None), bool, int, float, str})

SAMPLED: digest.Digest = {("<sampled>",): ""}
"""Part of each digest of a `BatchSample`. Older snapshots have that of the whole batch."""


def of_tensor(tensor: torch.Tensor, turn: int = 0) -> int | torch.Tensor:
    """A checksum of a small tensor, or of parts from all over a large one, which move on with `turn`.

    On a GPU it is a copy of those parts, since the script would have to wait for a checksum.
    """
    if not (tensor.is_cpu and tensor.is_contiguous()) or tensor.is_conj() or tensor.is_neg():
        tensor = _thinned(tensor.detach(), turn)
        return tensors.checksum(tensor) if tensor.is_cpu else tensor.clone()
    return of_bytes(tensors.memory(tensor), turn)


def of_bytes(memory: memoryview, turn: int = 0) -> int:
    if len(memory) <= _WHOLE_BYTES:
        return xxh3_64_intdigest(memory)
    words = memory[: len(memory) // 8 * 8].cast("Q")
    start = turn % -(-len(memory) // _WHOLE_BYTES) * _WHOLE_BYTES
    window = xxh3_64_intdigest(memory[start : start + _WHOLE_BYTES]) if turn else 0
    return xxh3_64_intdigest(words[:: len(words) // _WORDS | 1].tobytes(), window)


def of_array(array: Any, turn: int = 0) -> int:
    if not array.flags.c_contiguous:
        step = array.size // _MOST_ELEMENTS | 1
        return xxh3_64_intdigest(array.flat[turn % step :: step].tobytes())
    return of_bytes(tensors.memory_at(array.ctypes.data, array.nbytes), turn)


def _thinned(tensor: torch.Tensor, turn: int) -> torch.Tensor:
    """A view of a few thousand elements, which keeps as many of a batch's rows as it can."""
    slices, excess = [], tensor.numel() / _MOST_ELEMENTS
    for size in reversed(tensor.shape):
        step = max(1, min(int(excess), size // 4))
        turn, start = divmod(turn, step)
        slices.append(slice(start, None, step))
        excess /= step
    return tensor[tuple(reversed(slices))]


class BatchSample:
    """Taken as a batch is fetched, since the step may change it."""

    def __init__(self, batch: Any) -> None:
        self._values = [(path, _of_leaf(leaf)) for path, leaf in islice(_leaves(batch), _MOST_LEAVES)]

    def digest(self) -> digest.Digest:
        return SAMPLED | {
            tuple(map(str, path)): repr(tensors.checksum(each) if isinstance(each, torch.Tensor) else each)
            for path, each in self._values
        }


def _leaves(batch: Any) -> Iterator[tuple[trees.Path, Any]]:
    def some_children(node: Any) -> trees.Children:
        if type(node) is torch.Tensor and tensors.is_strided(node):
            return None
        if type(node) in (list, tuple):
            return enumerate(node[:: len(node) // _MOST_ITEMS + 1])
        return None if (inside := digest.children(node)) is None else islice(inside, _MOST_ITEMS)

    return trees.leaves(batch, some_children)


def _of_leaf(leaf: Any) -> object:
    if isinstance(leaf, torch.Tensor):
        return of_tensor(leaf)
    if type(leaf) is getattr(sys.modules.get("numpy"), "ndarray", None):
        return of_array(leaf)
    return leaf if type(leaf) in _PLAIN else digest.checksum(leaf)


def python_generator() -> memoryview:
    """The memory of the global generator, which is many times quicker to read than its `getstate`."""
    head = object.__basicsize__
    return tensors.memory_at(id(random._inst) + head, _random.Random.__basicsize__ - head)


def numpy_generator() -> memoryview | None:
    """The same for NumPy, without a spare normal number. None if it is not in use, or of another kind."""
    find = getattr(sys.modules.get("numpy.random"), "get_bit_generator", None)
    return _memory_of(find()) if find else None


@functools.lru_cache(1)
def _memory_of(bits: Any) -> memoryview | None:
    is_stock = type(bits).__name__ == "MT19937"
    return tensors.memory_at(bits.ctypes.state_address, _MT19937_BYTES) if is_stock else None
