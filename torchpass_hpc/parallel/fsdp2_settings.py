"""What a script may set on a module under `fully_shard` in mid-training, beyond the switches of each step.

These decide which collectives a rank makes, in which order, and what it divides the gradients by.
"""

from dataclasses import dataclass
from typing import Any

from torchpass_hpc.stored import stored_as

_OF_GROUPS = (
    *("gradient_divide_factor", "force_sum_reduction_for_comms", "reduce_scatter_unused_params"),
    *("reduce_scatter_max_input_buffers", "unshard_async_op"),
)
_PREFETCHES = ("_states_to_forward_prefetch", "_states_to_backward_prefetch")


@stored_as("fsdp_settings")
@dataclass
class Settings:
    groups: list[dict[str, Any]]
    reshards_after_forward: list[bool | None]
    """None where it is resharded to fewer ranks, which only the set-up can ask for."""
    is_automatic: bool | None
    prefetches: list[list[int]]


def capture(states: list[Any], groups: list[list[Any]]) -> list[Settings]:
    numbers = {id(state): number for number, state in enumerate(states)}
    return [
        Settings(
            [{name: vars(group)[name] for name in _OF_GROUPS if name in vars(group)} for group in own],
            [None if group._use_post_forward_mesh else group._reshard_after_forward for group in own],
            state._auto_reshard_after_forward,
            [[numbers[id(each)] for each in getattr(state, name)] for name in _PREFETCHES],
        )
        for state, own in zip(states, groups, strict=True)
    ]


def restore(states: list[Any], groups: list[list[Any]], saved: list[Settings]) -> None:
    for state, own, settings in zip(states, groups, saved, strict=True):
        state._auto_reshard_after_forward = settings.is_automatic
        for name, numbers in zip(_PREFETCHES, settings.prefetches, strict=True):
            setattr(state, name, [states[number] for number in numbers])
        # torch settles this once, in the first forward pass, which may have come after the snapshot.
        stays_gathered = state._is_root and settings.is_automatic
        for group, values, reshards in zip(
            own, settings.groups, settings.reshards_after_forward, strict=True
        ):
            vars(group).update(values)
            if reshards is not None:
                group.post_forward_mesh_info = group.mesh_info if reshards and not stays_gathered else None
