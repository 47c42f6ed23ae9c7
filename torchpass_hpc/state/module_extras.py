"""What a model holds beside its `state_dict`: modes, frozen layers, gradients and passing buffers."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from torchpass_hpc.parallel.modules import ModuleIndex
from torchpass_hpc.refusal import Refusal
from torchpass_hpc.stored import stored_as
from torchpass_hpc.values import dtensor
from torchpass_hpc.values.tensors import overwrite

Parameters = Mapping[str, torch.Tensor]


@stored_as("module_extras")
@dataclass
class ModuleExtras:
    training: dict[str, bool]
    buffers: dict[str, torch.Tensor]
    parameters: dict[str, tuple[bool, torch.Tensor | None]]


def capture(index: ModuleIndex, parameters: Parameters, saved: set[int]) -> ModuleExtras:
    """`saved` holds the addresses of the tensors that travel anyway."""
    return ModuleExtras(
        {name: module.training for name, module in index.modules.items()},
        {name: each for name, each in index.buffers.items() if dtensor.local(each).data_ptr() not in saved},
        {name: (each.requires_grad, each.grad) for name, each in parameters.items()},
    )


def restore(state: ModuleExtras, index: ModuleIndex, parameters: Parameters) -> None:
    for name, module in index.modules.items():
        module.training = state.training.get(name, module.training)
    for name, buffer in index.buffers.items():
        if name in state.buffers:
            overwrite(buffer, state.buffers[name])
    for name, (requires_grad, gradient) in state.parameters.items():
        if name in parameters:
            parameters[name].requires_grad_(requires_grad).grad = gradient
        elif gradient is not None:
            raise Refusal(f"the replacement has no parameter {name}; build the whole model during set-up")
