"""Cuts replicated state into slices, so that the ranks of a node copy one each."""

import operator
from array import array
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import xxhash

from torchpass_hpc.parallel.replicas import Replicas
from torchpass_hpc.state import tensors
from torchpass_hpc.state.block import aligned
from torchpass_hpc.state.residents import Residents

_MAX_SLICES = 8
_SIZE = operator.attrgetter("size")


@dataclass(eq=False)
class Share:
    name: str
    is_mine: bool
    """Whether this rank copies it. Otherwise a neighbour does, and this rank only takes its fingerprint."""
    is_elsewhere: bool
    """Whether another node should have it too."""
    number: int = 0
    """Of its block in the archive. 0 is the head, for as long as it has no block."""
    size: int = 0
    extents: "array[int]" = field(default_factory=lambda: array("q"))
    """Where each tensor ends."""

    def claim(self, size: int) -> int:
        offset = aligned(self.size)
        self.size = offset + size
        self.extents.append(self.size)
        return offset


@dataclass
class Sharing:
    rank: int = 0
    neighbours: range = range(1)
    """The ranks of this node."""
    vetoed: set[str] = field(default_factory=set)
    """Replica sets that have turned out to differ within the node. Of those each rank copies all slices."""
    is_alone: bool = False
    """Whether to count on no neighbour at all."""

    def as_it_stands(self) -> "Sharing":
        """Vetoes come in on another thread."""
        return replace(self, vetoed=set(self.vetoed))

    def slices(self, replicas: Replicas, kind: str, device: str) -> list[Share]:
        name, here = f"{kind}-{device.partition(':')[0]}-{replicas.name}", replicas.among(self.neighbours)
        count = min(len(here), _MAX_SLICES)
        copies_all = self.is_alone or name in self.vetoed
        return [
            Share(f"{name}:{each}of{count}", copies_all or here[each] == self.rank, len(here) < len(replicas))
            for each in range(count)
        ]

    def estimate(self, leaves: Iterable[Any], residents: Residents) -> tuple[int, int]:
        """The bytes that this rank copies, and how many of them go to another node."""
        copied = sent = 0
        distinct = {tensors.identity(leaf) if torch.is_tensor(leaf) else id(leaf): leaf for leaf in leaves}
        for leaf in distinct.values():
            ranks = residents.replicas_of(leaf) if torch.is_tensor(leaf) else None
            here = len(ranks.among(self.neighbours)) if ranks else 1
            copied += leaf.nbytes // min(here, _MAX_SLICES)
            sent += 0 if ranks and here < len(ranks) else leaf.nbytes // min(here, _MAX_SLICES)
        return copied, sent


def lightest(slices: Collection[Share]) -> Share:
    return min(slices, key=_SIZE)


def key_of(share: Share, sample: bytes | torch.Tensor) -> str:
    """Equal keys mean the same bytes in the same places. What they stand for is in each rank's own head."""
    digest = xxhash.xxh3_128(share.extents)
    digest.update(sample if isinstance(sample, bytes) else tensors.memory(sample))
    return f"{share.name}#{digest.hexdigest()[:24]}"
