"""Tells whether two tensors hold the same bits, without their leaving the GPU."""

import functools
import hashlib
from collections.abc import Iterable, Iterator

import torch
import xxhash

from torchpass_hpc.values import tensors

_ROW = 1 << 12
"""How many 32-bit words go into one sum."""
_PIECE_BYTES = 1 << 25
"""The products of one piece take twice as much memory as this."""
_MOST_SUMS = 32


def sample(dense: Iterable[torch.Tensor]) -> torch.Tensor:
    """A few bytes that depend on every bit of the tensors, which are on one device and have no gaps."""
    listed = list(dense)
    if not listed[0].is_cpu:
        return weighted_sums(listed)
    digest = xxhash.xxh3_128()
    for each in listed:
        digest.update(tensors.memory(each))
    return torch.frombuffer(bytearray(digest.digest()), dtype=torch.uint8)


def weighted_sums(dense: Iterable[torch.Tensor]) -> torch.Tensor:
    """A multilinear hash: each 32-bit word is multiplied by a random 64-bit weight for its position.

    The sums of the rows are hashed again with other weights, so that rows cannot change places either.
    """
    level, sums = 0, torch.cat([part for tensor in dense for part in _row_sums(tensor, 0)])
    while len(sums) > _MOST_SUMS:
        level += 1
        sums = torch.cat(list(_row_sums(sums, level)))
    return sums.view(torch.uint8)


def _row_sums(dense: torch.Tensor, level: int) -> Iterator[torch.Tensor]:
    weights = _weights(dense.device, level)
    for piece in dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).split(_PIECE_BYTES):
        if piece.storage_offset() % 4 or len(piece) % 4:
            piece = torch.cat([piece, piece.new_zeros(-len(piece) % 4)])
        words = piece.view(torch.int32)
        whole = len(words) - len(words) % _ROW
        if whole:
            yield (words[:whole].view(-1, _ROW) * weights).sum(1)
        if whole < len(words) or not whole:
            yield (words[whole:] * weights[: len(words) - whole]).sum(0, keepdim=True)


@functools.cache
def _weights(device: torch.device, level: int) -> torch.Tensor:
    """The same in every process, and drawn from no generator of the script's."""
    random_bytes = hashlib.shake_128(bytes([level])).digest(8 * _ROW)
    return (torch.frombuffer(bytearray(random_bytes), dtype=torch.int64) | 1).to(device)
