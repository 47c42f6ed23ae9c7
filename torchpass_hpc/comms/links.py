"""Says which ranks each group connects. A generation connects anew those that it cannot keep."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist

from torchpass_hpc.comms import gloo
from torchpass_hpc.comms.backends import Kinds
from torchpass_hpc.stored import stored_as
from torchpass_hpc.wire.messages import Address

_STORE_TIMEOUT = timedelta(seconds=60)


@stored_as("group_spec")
@dataclass(frozen=True)
class GroupSpec:
    name: str
    """The same on all its ranks."""
    ranks: tuple[int, ...]
    timeout: timedelta
    kinds: Kinds

    def uses(self, kind: str) -> bool:
        return kind in self.kinds.values()


@stored_as("late_groups")
@dataclass
class LateGroups:
    specs: dict[str, GroupSpec]
    count: int


class Generation:
    """The gloo backends of a membership to come. Dropping it changes nothing.

    NCCL connects only once training has paused, since doing so beside running collectives can deadlock.
    """

    def __init__(self, number: int, address: Address) -> None:
        self.number = number
        self.address = address
        self.store = dist.TCPStore(address.host, address.port, is_master=False, timeout=_STORE_TIMEOUT)
        self.backends: dict[str, gloo.Backend] = {}
        self.kept: set[str] = set()
        """The keys of the groups that go on with their present backends."""

    def keep(self, specs: dict[str, GroupSpec], moved: Collection[int]) -> None:
        """NCCL, and gloo where it connects lazily, would go on using the old store, which is closed."""
        if moved and os.environ.get("TORCH_GLOO_LAZY_INIT", "0") == "0":
            gone = set(moved)
            self.kept = {
                key for key, spec in specs.items() if not spec.uses("nccl") and gone.isdisjoint(spec.ranks)
            }

    def connect(self, specs: dict[str, GroupSpec], rank: int) -> None:
        # One order for all ranks, or two could wait for each other in different groups.
        for key, spec in sorted(specs.items(), key=lambda pair: pair[1].name):
            if spec.uses("gloo") and key not in self.kept:
                self.backends[key] = gloo.connect(self.store, spec.name, spec.ranks, rank, spec.timeout)
