"""What a model holds beside its `state_dict`: modes, frozen layers, gradients and passing buffers."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from torchpass_hpc.parallel import dtensor
from torchpass_hpc.refusal import Refusal
from torchpass_hpc.state.tensors import overwrite

Modules = Mapping[str, torch.nn.Module]
Parameters = Mapping[str, torch.Tensor]


@dataclass
class Unlisted:
    training: dict[str, bool]
    buffers: dict[str, torch.Tensor]
    parameters: dict[str, tuple[bool, torch.Tensor | None]]


def capture(modules: Modules, parameters: Parameters, saved: set[int]) -> Unlisted:
    """`saved` holds the addresses of the tensors that travel anyway."""
    return Unlisted(
        {name: module.training for name, module in _submodules(modules).items()},
        {
            name: buffer
            for name, buffer in _buffers(modules).items()
            if dtensor.local(buffer).data_ptr() not in saved
        },
        {name: (each.requires_grad, each.grad) for name, each in distinct(modules, parameters).items()},
    )


def restore(state: Unlisted, modules: Modules, parameters: Parameters) -> None:
    for name, module in _submodules(modules).items():
        module.training = state.training.get(name, module.training)
    for name, buffer in _buffers(modules).items():
        if name in state.buffers:
            overwrite(buffer, state.buffers[name])
    own = distinct(modules, parameters)
    for name, (requires_grad, gradient) in state.parameters.items():
        if name in own:
            own[name].requires_grad_(requires_grad).grad = gradient
        elif gradient is not None:
            raise Refusal(f"the replacement has no parameter {name}; build the whole model during set-up")


def _submodules(modules: Modules) -> dict[str, torch.nn.Module]:
    return {
        name: each for prefix, root in modules.items() for name, each in root.named_modules(prefix=prefix)
    }


def _buffers(modules: Modules) -> dict[str, torch.Tensor]:
    return {name: each for prefix, root in modules.items() for name, each in root.named_buffers(prefix)}


def distinct(modules: Modules, parameters: Parameters) -> dict[str, torch.Tensor]:
    named = [pair for prefix, root in modules.items() for pair in root.named_parameters(prefix)]
    first_names: dict[int, tuple[str, torch.Tensor]] = {}
    for name, parameter in (*named, *parameters.items()):
        if parameter.is_leaf:
            first_names.setdefault(id(parameter), (name, parameter))
    return dict(first_names.values())
