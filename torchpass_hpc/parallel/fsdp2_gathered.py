"""The weights of a `fully_shard` group that a pass without backward has left gathered.

They are state: the next pass uses them as they are, even if the shards have changed since.
"""

from dataclasses import dataclass
from typing import Any

import torch

from torchpass_hpc.refusal import Refusal
from torchpass_hpc.stored import stored_as


@stored_as("fsdp_gathered")
@dataclass
class Gathered:
    """One group's weights, flat. With `is_partial`, this rank's part under `reshard_after_forward=N`."""

    weights: list[torch.Tensor]
    requires_grad: list[bool]
    is_partial: bool


def hide(group: Any) -> Any:
    """Shows the shards, as `reshard` would, but frees nothing. Returns the state to give to `show`."""
    state = group._sharded_state
    _switch(group, type(state).SHARDED, "sharded_param")
    return state


def show(group: Any, state: Any) -> None:
    _switch(group, state, "_sharded_post_forward_param" if _is_partial(state) else "_unsharded_param")


def capture(group: Any, state: Any) -> Gathered:
    parameters = group.fsdp_params
    if any(hasattr(each._sharded_local_tensor, "fsdp_post_all_gather") for each in parameters):
        raise Refusal(
            "a module under fully_shard is still gathered, and its tensor subclass hides the gathered "
            "weights; call its reshard() after a pass without backward"
        )
    is_partial = _is_partial(state)
    return Gathered(
        [
            each._sharded_post_forward_param_data if is_partial else each.all_gather_outputs[0]
            for each in parameters
        ],
        [each._unsharded_param.requires_grad for each in parameters],
        is_partial,
    )


def restore(group: Any, saved: Gathered) -> None:
    """Into a sharded group, with no collective."""
    copies = group.post_forward_mesh_info.shard_mesh_size if saved.is_partial else 1
    for parameter, weights in zip(group.fsdp_params, saved.weights, strict=True):
        output = allocate(group, parameter, weights.numel() * copies, weights.dtype)
        output.data.view(copies, -1).copy_(weights)
    group._to_unsharded()
    for parameter, requires_grad in zip(group.fsdp_params, saved.requires_grad, strict=True):
        parameter._unsharded_param.requires_grad_(requires_grad)
    if saved.is_partial:
        group._to_sharded_post_forward()


def finished_prefetch(group: Any) -> Any:
    """The all-gather that the script has started ahead of the next pass, as plain data. Usually None."""
    if (result := group._all_gather_result) is None:
        return None
    if result.all_gather_work is not None:
        result.all_gather_work.wait()
    if result.all_gather_event is not None:
        group.device_handle.current_stream().wait_event(result.all_gather_event)
    return result._replace(all_gather_event=None, all_gather_work=None)


def allocate(group: Any, parameter: Any, size: int, dtype: torch.dtype) -> torch.Tensor:
    """The memory that an all-gather fills. A new process has not had one yet."""
    if not parameter.all_gather_outputs:
        group.lazy_init()
        parameter.init_all_gather_outputs([size], [dtype], 1, group.device)
    parameter.alloc_all_gather_outputs()
    parameter.init_unsharded_param()
    output: torch.Tensor = parameter.all_gather_outputs[0]
    return output


def _is_partial(state: Any) -> bool:
    return state is type(state).SHARDED_POST_FORWARD


def _switch(group: Any, state: Any, shown: str) -> None:
    group._sharded_state = state
    for parameter in group.fsdp_params:
        parameter._setattr_on_modules(getattr(parameter, shown))
        parameter.sharded_state = state
