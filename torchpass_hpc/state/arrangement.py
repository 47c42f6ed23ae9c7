"""Decides where in an archive each tensor goes.

That depends on the tensors' forms alone, which seldom change. So most snapshots reuse an earlier arrangement.
"""

import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torchpass_hpc.state import shares, staging, tensors
from torchpass_hpc.state.block import aligned
from torchpass_hpc.state.residents import Residents, Role
from torchpass_hpc.state.shares import Share, Sharing
from torchpass_hpc.wire.packets import MAX_DESCRIPTORS

Form = tuple[Any, ...]
"""All about a tensor but its values and its address. Equal for two that are the same view of one memory."""


class Slot(NamedTuple):
    number: int
    """Of the tensor, among those that were arranged."""
    offset: int
    size: int
    is_raw: bool
    """Whether the bytes at its address are its values, with no gaps."""
    is_steady: bool
    """Whether only an optimizer should write to it."""


def forms_of(found: Sequence[torch.Tensor], residents: Residents) -> list[Form]:
    firsts: dict[int, int] = {}
    role_at = residents.roles.get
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


class Arrangement:
    def __init__(self, found: Sequence[torch.Tensor], forms: list[Form], sharing: Sharing) -> None:
        self._forms, self._sharing = forms, sharing.as_it_stands()
        self.own: list[Slot] = []
        """In the head, from wherever these begin there."""
        self.own_size = 0
        self.shares: dict[Share, list[Slot]] = {}
        self._slices: dict[object, list[Share]] = {}
        placed: dict[object, tuple[Any, ...]] = {}
        table = []
        for number, (tensor, form) in enumerate(zip(found, forms, strict=True)):
            # Tied weights are two objects in a state_dict.
            same = form if tensor.nbytes else number
            if same not in placed:
                placed[same] = self._place(number, tensor, *form[1:3])
            table.append(placed[same])
        self.table = pickle.dumps(table, 5)
        """What a reader needs to find each tensor."""

    def fits(self, forms: list[Form], sharing: Sharing) -> bool:
        return forms == self._forms and sharing == self._sharing

    def _place(self, number: int, tensor: torch.Tensor, role: Role | None, tracked: bool) -> tuple[Any, ...]:
        name, kind, _ = role or (None, "", None)
        dense, device = tensors.dense(tensor), str(tensor.device)
        share = self._share_for(role, device) if role else None
        if share:
            offset = share.claim(dense.nbytes)
        else:
            offset = aligned(self.own_size)
            self.own_size = offset + dense.nbytes
        is_raw = dense.is_cpu and not staging.is_on_gpu(dense) and dense.data_ptr() == tensor.data_ptr()
        home = None if kind == "gradients" else name
        slot = Slot(number, offset, dense.nbytes, is_raw, home is not None)
        (self.shares[share] if share else self.own).append(slot)
        block = share.number if share else 0
        return number, tracked, block, offset, dense.dtype, (*dense.shape,), dense.stride(), device, home

    def _share_for(self, role: Role, device: str) -> Share | None:
        _, kind, replicas = role
        if not replicas:
            return None
        topic = (replicas, kind, device)
        if not (slices := self._slices.get(topic)):
            slices = self._slices[topic] = self._sharing.slices(*topic)
        share = shares.lightest(slices)
        if not share.number and len(self.shares) < MAX_DESCRIPTORS - 1:
            self.shares[share] = []
            share.number = len(self.shares)
        return share if share.number else None
