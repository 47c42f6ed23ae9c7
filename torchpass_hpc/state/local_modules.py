"""A model whose `state_dict` gathers from other ranks is carried by its own tensors instead."""

import weakref
from typing import Any

import torch

from torchpass_hpc.parallel import fsdp1, modules
from torchpass_hpc.refusal import CollectiveRefused, Refusal
from torchpass_hpc.state.tensors import overwrite
from torchpass_hpc.stored import stored_as

_gathering: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()


@stored_as("local_module_state")
class LocalState(dict[str, Any]):
    """Parameters, buffers and extra states, by name."""


def capture(model: torch.nn.Module) -> Any:
    if model not in _gathering:
        try:
            if not fsdp1.is_inside(model):
                return model.state_dict()
        except CollectiveRefused:
            pass
        _gathering.add(model)
    extras = {name: module.get_extra_state() for name, module in _with_extra_state(model).items()}
    return LocalState({name: tensor.detach() for name, tensor in _tensors(model).items()} | extras)


def restore(model: torch.nn.Module, state: Any) -> None:
    if not isinstance(state, LocalState):
        model.load_state_dict(state)
        return
    _gathering.add(model)
    own, extras = _tensors(model), _with_extra_state(model)
    for name in state.keys() ^ {*own, *extras}:
        raise Refusal(f"only one of the two processes has {name}; build the whole model during set-up")
    for name, tensor in own.items():
        overwrite(tensor, state[name])
    for name, module in extras.items():
        module.set_extra_state(state[name])


def _tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return dict([*model.named_parameters(), *model.named_buffers()])


def _with_extra_state(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    return {f"{name}._extra_state": module for name, module in modules.with_extra_state(model).items()}
