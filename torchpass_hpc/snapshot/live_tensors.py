"""The tensors that make up the bulk of a rank's state, and which other ranks should have the same."""

from collections.abc import Mapping
from typing import Any

import torch

from torchpass_hpc.parallel import zero
from torchpass_hpc.values import dtensor, tensors
from torchpass_hpc.values.replicas import Replicas

TensorRole = tuple[str, str, Replicas | None]
"""A name that is the same in a replacement, a kind, and the ranks that should hold the same bits."""

_STOCK = (torch.Tensor, torch.nn.Parameter)


class LiveTensors:
    """Parameters, their gradients and their optimizer state: always the local tensor of a DTensor."""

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
            if parameter.grad is not None:
                self._add(f"{name}/grad", parameter.grad, "gradients", under_ddp.get(id(parameter)))
        for label, optimizer in optimizers.items():
            shard = zero.local_optimizer(optimizer)
            for parameter, state in (shard or optimizer).state.items():
                if id(parameter) in names and isinstance(state, dict):
                    name, replicas = names[id(parameter)], None if shard else under_ddp.get(id(parameter))
                    for key, value in state.items():
                        if isinstance(value, torch.Tensor) and value.ndim:
                            self._add(f"{name}/{label}/{key}", value, "moments", replicas)

    def replicas_of(self, tensor: torch.Tensor) -> Replicas | None:
        role = self.roles.get((tensor.data_ptr(), tensor.nbytes))
        return role[2] if role else None

    def take(self, name: str | None, layout: tuple[object, ...]) -> torch.Tensor | None:
        """To be overwritten, if it has that layout. Once only, since two names may share memory by now."""
        tensor = self._by_name.get(name or "")
        if tensor is None or (tensor.dtype, tensor.shape, tensor.stride(), str(tensor.device)) != layout:
            return None
        if not self.roles.pop((tensor.data_ptr(), tensor.nbytes), None):
            return None
        return tensor if type(tensor) is torch.Tensor and not tensor.requires_grad else tensor.detach()

    def _add(self, name: str, tensor: torch.Tensor, kind: str, replicas: Replicas | None) -> None:
        if type(tensor) not in _STOCK and dtensor.is_dtensor(tensor):
            tensor, replicas = dtensor.local(tensor), self._placed_on(tensor)
        if type(tensor) not in _STOCK:
            tensor = tensor.detach()
        is_usable = type(tensor) in _STOCK and tensors.is_strided(tensor) and tensor.ndim
        if is_usable and not (tensor.is_conj() or tensor.is_neg()) and (size := tensor.nbytes):
            self._by_name[name] = tensor
            self.roles.setdefault((tensor.data_ptr(), size), (name, kind, replicas))

    def _placed_on(self, tensor: Any) -> Replicas | None:
        key = dtensor.placement_key(tensor)
        if key not in self._by_placements:
            self._by_placements[key] = dtensor.replicas_of(tensor)
        return self._by_placements[key]
