"""Decides where in a snapshot each tensor goes.

State that several ranks have alike is cut into slices, so that the ranks of a node copy one each. The layout
depends only on the tensors' types and shapes, which seldom change, so most snapshots reuse an earlier one.
"""

import operator
import pickle
from array import array
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
import xxhash

from torchpass_hpc.parallel import zero
from torchpass_hpc.snapshot import staging
from torchpass_hpc.snapshot.staging import Span, aligned
from torchpass_hpc.values import dtensor, tensors
from torchpass_hpc.values.replicas import Replicas
from torchpass_hpc.wire.packets import MAX_DESCRIPTORS

_MAX_SLICES = 8
_SIZE = operator.attrgetter("size")

TensorSpec = tuple[Any, ...]
"""All about a tensor but its values and its address. Equal for two that are the same view of one memory."""

TensorRole = tuple[str, str, Replicas | None]
"""A name that is the same in a replacement, a kind, and the ranks that should hold the same bits."""

_STOCK = (torch.Tensor, torch.nn.Parameter)


class LiveTensors:
    """Parameters, gradients and optimizer state, with their replicas. Of a DTensor, the local tensor."""

    def __init__(
        self,
        parameters: Mapping[str, torch.Tensor] = {},
        optimizers: Mapping[str, torch.optim.Optimizer] = {},
        under_ddp: Mapping[int, Replicas] = {},
    ) -> None:
        self.roles: dict[tuple[int, int], TensorRole] = {}
        """By address and size."""
        self._by_name: dict[str, torch.Tensor] = {}
        self._by_placements: dict[object, Replicas | None] = {}
        names = {id(parameter): name for name, parameter in parameters.items()}
        for name, parameter in parameters.items():
            self._add(name, parameter, "parameters", under_ddp.get(id(parameter)))
        self.add_gradients(parameters, under_ddp)
        for label, optimizer in optimizers.items():
            shard = zero.local_optimizer(optimizer)
            for parameter, state in (shard or optimizer).state.items():
                if id(parameter) in names and isinstance(state, dict):
                    name, replicas = names[id(parameter)], None if shard else under_ddp.get(id(parameter))
                    for key, value in state.items():
                        if isinstance(value, torch.Tensor) and value.ndim:
                            self._add(f"{name}/{label}/{key}", value, "moments", replicas)

    def add_gradients(
        self, parameters: Mapping[str, torch.Tensor], under_ddp: Mapping[int, Replicas]
    ) -> None:
        for name, parameter in parameters.items():
            if parameter.grad is not None:
                self._add(f"{name}/grad", parameter.grad, "gradients", under_ddp.get(id(parameter)))

    def replicas_of(self, tensor: torch.Tensor) -> Replicas | None:
        role = self.roles.get((tensor.data_ptr(), tensor.nbytes))
        return role[2] if role else None

    def find(self, name: str | None, layout: tuple[object, ...]) -> torch.Tensor | None:
        """If it has that layout."""
        tensor = self._by_name.get(name or "")
        if tensor is None or (tensor.dtype, tensor.shape, tensor.stride(), str(tensor.device)) != layout:
            return None
        return tensor if type(tensor) is torch.Tensor and not tensor.requires_grad else tensor.detach()

    def take(self, name: str | None, layout: tuple[object, ...]) -> torch.Tensor | None:
        """To be overwritten. Once only, since two names may share memory by now."""
        tensor = self.find(name, layout)
        if tensor is None or self.roles.pop((tensor.data_ptr(), tensor.nbytes), None) is None:
            return None
        return tensor

    def _add(self, name: str, tensor: torch.Tensor, kind: str, replicas: Replicas | None) -> None:
        if type(tensor) not in _STOCK and dtensor.is_dtensor(tensor):
            tensor, replicas = dtensor.local(tensor), self._placed_on(tensor)
        if type(tensor) not in _STOCK:
            tensor = tensors.unwrapped(tensor).detach()
        is_usable = type(tensor) in _STOCK and tensors.is_strided(tensor) and tensor.ndim
        if is_usable and not (tensor.is_conj() or tensor.is_neg()) and (size := tensor.nbytes):
            self._by_name[name] = tensor
            self.roles.setdefault((tensor.data_ptr(), size), (name, kind, replicas))

    def _placed_on(self, tensor: Any) -> Replicas | None:
        key = dtensor.placement_key(tensor)
        if key not in self._by_placements:
            self._by_placements[key] = dtensor.replicas_of(tensor)
        return self._by_placements[key]


@dataclass(eq=False)
class ReplicaSlice:
    name: str
    is_mine: bool
    """Whether this rank copies it. Otherwise a neighbour does, and this rank only takes its fingerprint."""
    is_elsewhere: bool
    """Whether another node should have it too."""
    number: int = 0
    """Of its buffer in the archive. 0 is the rank-local part, for as long as it has no buffer."""
    size: int = 0
    extents: "array[int]" = field(default_factory=lambda: array("q"))
    """Where each tensor ends."""
    tensor_names: list[str] = field(default_factory=list)

    def claim(self, size: int) -> int:
        offset = aligned(self.size)
        self.size = offset + size
        self.extents.append(self.size)
        return offset


@dataclass
class SlicePlan:
    """Says which of a node's ranks copies which slice."""

    rank: int = 0
    neighbours: range = range(1)
    """The ranks of this node."""
    vetoed: set[str] = field(default_factory=set)
    """Replica sets that have turned out to differ within the node. Of those each rank copies all slices."""
    is_alone: bool = False
    """Whether to count on no neighbour at all."""

    def as_it_stands(self) -> "SlicePlan":
        """Vetoes come in on another thread."""
        return replace(self, vetoed=set(self.vetoed))

    def slices(self, replicas: Replicas, kind: str, device: str) -> list[ReplicaSlice]:
        name, here = f"{kind}-{device.partition(':')[0]}-{replicas.name}", replicas.among(self.neighbours)
        count = min(len(here), _MAX_SLICES)
        copies_all = self.is_alone or name in self.vetoed
        return [
            ReplicaSlice(
                f"{name}:{each}of{count}", copies_all or here[each] == self.rank, len(here) < len(replicas)
            )
            for each in range(count)
        ]

    def estimate(self, leaves: Iterable[Any], live_tensors: LiveTensors) -> tuple[int, int]:
        """The bytes that this rank copies, and how many of them go to another node."""
        copied = sent = 0
        distinct = {tensors.identity(leaf) if torch.is_tensor(leaf) else id(leaf): leaf for leaf in leaves}
        for leaf in distinct.values():
            ranks = live_tensors.replicas_of(leaf) if torch.is_tensor(leaf) else None
            here = len(ranks.among(self.neighbours)) if ranks else 1
            copied += leaf.nbytes // min(here, _MAX_SLICES)
            sent += 0 if ranks and here < len(ranks) else leaf.nbytes // min(here, _MAX_SLICES)
        return copied, sent


def _smallest(slices: Collection[ReplicaSlice]) -> ReplicaSlice:
    return min(slices, key=_SIZE)


def key_of(replica_slice: ReplicaSlice, sample: bytes | torch.Tensor) -> str:
    """Equal keys mean the same bytes in the same places. What they stand for is in the rank-local part."""
    digest = xxhash.xxh3_128(replica_slice.extents)
    digest.update(sample if isinstance(sample, bytes) else tensors.memory(sample))
    return f"{replica_slice.name}#{digest.hexdigest()[:24]}"


class Slot(NamedTuple):
    number: int
    """Of the tensor, among those that were laid out."""
    offset: int
    size: int
    is_raw: bool
    """Whether the bytes at its address are its values, with no gaps."""
    optimizer_only: bool
    """Whether only an optimizer should write to it."""


def specs_of(found: Sequence[torch.Tensor], live_tensors: LiveTensors) -> list[TensorSpec]:
    firsts: dict[int, int] = {}
    role_at = live_tensors.roles.get
    return [
        (
            firsts.setdefault(address := each.data_ptr(), number),
            role_at((address, each.nbytes)),
            each.requires_grad and each.is_leaf,
            each.device,
            each.dtype,
            each.shape,
            each.stride(),
            each.is_conj(),
            each.is_neg(),
        )
        for number, each in enumerate(found)
    ]


class TensorLayout:
    """Gives each of a list of tensors a place, in the rank-local part or in a slice."""

    def __init__(
        self, found: Sequence[torch.Tensor], specs: list[TensorSpec], slice_plan: SlicePlan, summary: object
    ) -> None:
        """`summary` is equal only for equal `specs`, and is quicker to make."""
        self._summary, self._slice_plan = summary, slice_plan.as_it_stands()
        self.own: list[Slot] = []
        """In the rank-local part, from wherever these begin there."""
        self.own_size = 0
        self.numbers: list[Span] = []
        """The runs of those that are no tensors of bytes, in which libraries keep pickles."""
        self.replica_slices: dict[ReplicaSlice, list[Slot]] = {}
        self._slices: dict[object, list[ReplicaSlice]] = {}
        placed: dict[object, tuple[Any, ...]] = {}
        table = []
        for number, (tensor, spec) in enumerate(zip(found, specs, strict=True)):
            # Tied weights are two objects in a state_dict.
            same = spec if tensor.nbytes else number
            if same not in placed:
                placed[same] = self._place(number, tensor, *spec[1:3])
            table.append(placed[same])
        self.table = pickle.dumps(table, 5)
        """What a reader needs to find each tensor."""

    def fits(self, summary: object, slice_plan: SlicePlan) -> bool:
        return summary == self._summary and slice_plan == self._slice_plan

    def _place(
        self, number: int, tensor: torch.Tensor, role: TensorRole | None, tracked: bool
    ) -> tuple[Any, ...]:
        name, kind, _ = role or (None, "", None)
        dense, device = tensors.dense(tensor), str(tensor.device)
        replica_slice = self._slice_for(role, device) if role else None
        if replica_slice:
            offset = replica_slice.claim(dense.nbytes)
            replica_slice.tensor_names.append(name or "")
        else:
            offset = aligned(self.own_size)
            if dense.dtype not in (torch.uint8, torch.int8):
                is_adjacent = self.numbers and sum(self.numbers[-1]) == self.own_size
                start = self.numbers.pop()[0] if is_adjacent else offset
                self.numbers.append((start, offset + dense.nbytes - start))
            self.own_size = offset + dense.nbytes
        is_raw = dense.is_cpu and not staging.is_on_gpu(dense) and dense.data_ptr() == tensor.data_ptr()
        home = None if kind == "gradients" else name
        slot = Slot(number, offset, dense.nbytes, is_raw, home is not None)
        (self.replica_slices[replica_slice] if replica_slice else self.own).append(slot)
        buffer = replica_slice.number if replica_slice else 0
        return number, tracked, buffer, offset, dense.dtype, (*dense.shape,), dense.stride(), device, home

    def _slice_for(self, role: TensorRole, device: str) -> ReplicaSlice | None:
        _, kind, replicas = role
        if not replicas:
            return None
        topic = (replicas, kind, device)
        if not (slices := self._slices.get(topic)):
            slices = self._slices[topic] = self._slice_plan.slices(*topic)
        replica_slice = _smallest(slices)
        if not replica_slice.number and len(self.replica_slices) < MAX_DESCRIPTORS - 1:
            self.replica_slices[replica_slice] = []
            replica_slice.number = len(self.replica_slices)
        return replica_slice if replica_slice.number else None
