"""Cuts replicated state into slices, so that the ranks of a node copy one each."""

import hashlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from torchpass_hpc.parallel.replicas import Replicas
from torchpass_hpc.state import tensors
from torchpass_hpc.state.block import aligned
from torchpass_hpc.state.residents import Residents

_MAX_SLICES = 8


@dataclass
class Share:
    name: str
    is_mine: bool
    """Whether this rank copies it. Otherwise a neighbour does, and this rank only takes its fingerprint."""
    is_elsewhere: bool
    """Whether another node should have it too."""
    size: int = 0
    contents: list[tuple[int, torch.Tensor]] = field(default_factory=list)

    def add(self, dense: torch.Tensor) -> int:
        offset = aligned(self.size)
        self.size = offset + dense.nbytes
        self.contents.append((offset, dense))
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

    def slices(self, replicas: Replicas, kind: str, device: torch.device) -> list[Share]:
        name, here = f"{kind}-{device.type}-{replicas.name}", replicas.among(self.neighbours)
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
            resident = residents.find(leaf) if torch.is_tensor(leaf) else None
            ranks = resident.replicas if resident else None
            here = len(ranks.among(self.neighbours)) if ranks else 1
            copied += leaf.nbytes // min(here, _MAX_SLICES)
            sent += 0 if ranks and here < len(ranks) else leaf.nbytes // min(here, _MAX_SLICES)
        return copied, sent


def lightest(slices: Collection[Share]) -> Share:
    return min(slices, key=lambda share: share.size)


def layout_of(share: Share) -> bytes:
    return repr([(offset, each.dtype, each.shape, each.stride()) for offset, each in share.contents]).encode()


def key_of(name: str, layout: bytes, sample: torch.Tensor) -> str:
    digest = hashlib.sha256(layout)
    digest.update(tensors.memory(sample))
    return f"{name}#{digest.hexdigest()[:24]}"
