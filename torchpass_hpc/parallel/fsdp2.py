"""What `fully_shard` keeps between steps. It decides which all-gathers a rank skips or sends ahead.

A replacement has none of it, so after a swap every rank goes back to having none. Only gathered weights and
the script's own settings are restored.
"""

import functools
import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch

from torchpass_hpc.imports import when_imported
from torchpass_hpc.parallel import fsdp2_gathered
from torchpass_hpc.parallel.fsdp2_gathered import Gathered
from torchpass_hpc.patching import InstanceTracker
from torchpass_hpc.refusal import Refusal
from torchpass_hpc.stored import stored_as

_OF_GROUPS = (
    *("gradient_divide_factor", "force_sum_reduction_for_comms", "reduce_scatter_unused_params"),
    *("reduce_scatter_max_input_buffers", "unshard_async_op"),
)
_PREFETCHES = ("_states_to_forward_prefetch", "_states_to_backward_prefetch")

_SWITCHES = ("reduce_grads", "all_reduce_grads", "reshard_after_backward", "unshard_in_backward")
_PENDING_IN_GROUP = (
    *("_post_reduce_event", "_reshard_after_forward_event"),
    *("_partial_reduce_output", "_all_reduce_state"),
)
_QUEUES_IN_GROUP = ("_post_forward_indices", "_partial_reduce_output_layout")
_PENDING_IN_CONTEXT = ("all_gather_state", "reduce_scatter_state", "active_gradient_reduction")
_QUEUES_IN_CONTEXT = ("reduce_scatter_states", "_last_post_reduce_events", "post_forward_order")
_NEEDED: tuple[str, ...] = ("all_gather_state", "reduce_scatter_states?", "post_forward_order")
_NEEDED += (*_PENDING_IN_GROUP, "_post_forward_indices")
"""Patterns for those of the above that every release of torch has had."""

Switches = list[tuple[bool, list[list[bool]]]]
Place = tuple[int, int, torch.dtype, tuple[Any, ...] | None]
"""A parameter's number, the size and type of its gathered memory, and any view of that."""

_looked_at: list["ShardedModules"] = []
"""While `as_sharded` is in force."""


@stored_as("fsdp_settings")
@dataclass
class Settings:
    """What a script may set in mid-training: they decide a rank's collectives and its gradients' divisor."""

    groups: list[dict[str, Any]]
    reshards_after_forward: list[bool | None]
    """None where it is resharded to fewer ranks, which only the set-up can ask for."""
    is_automatic: bool | None
    prefetches: list[list[int]]
    is_finalized_by_hand: bool = False
    """From torch 2.15, for a root. Older stored snapshots lack it."""


def _capture_settings(states: list[Any], groups: list[list[Any]]) -> list[Settings]:
    numbers = {id(state): number for number, state in enumerate(states)}
    return [
        Settings(
            [{name: vars(group)[name] for name in _OF_GROUPS if name in vars(group)} for group in own],
            [None if group._use_post_forward_mesh else group._reshard_after_forward for group in own],
            state._auto_reshard_after_forward,
            [[numbers[id(each)] for each in getattr(state, name)] for name in _PREFETCHES],
            state._is_root is not False and getattr(state._state_ctx, "manual_backward_finalization", False),
        )
        for state, own in zip(states, groups, strict=True)
    ]


def _restore_settings(states: list[Any], groups: list[list[Any]], saved: list[Settings]) -> None:
    for state, own, settings in zip(states, groups, saved, strict=True):
        state._auto_reshard_after_forward = settings.is_automatic
        if state._is_root is not False:  # The others share their root's context.
            _set_existing(state._state_ctx, manual_backward_finalization=settings.is_finalized_by_hand)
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


class ShardedModules:
    """Knows every module under `fully_shard`. Called on the script's thread."""

    def __init__(self, on_obstacle: Callable[[str], None]) -> None:
        self._on_obstacle = on_obstacle
        self._instances: list[InstanceTracker[Any]] = []
        self._hidden: dict[Any, Any] = {}
        """The groups that `as_sharded` has found gathered, with their states."""
        self._gathered_memory: dict[int, int] = {}
        """By a storage's address: the number of its parameter."""
        when_imported("torch.distributed.fsdp._fully_shard._fsdp_state", self._track)

    def gradients_waiting(self) -> bool:
        """Without gradient sync they pile up where the optimizer's parameters do not show them."""
        return any(
            getattr(state._state_ctx, "manual_backward_finalization_active", None) for state in self._states()
        ) or any(
            group._partial_reduce_output is not None
            or any(
                getattr(parameter, "unsharded_accumulated_grad", None) is not None
                or getattr(getattr(parameter, "_unsharded_param", None), "grad", None) is not None
                for parameter in group.fsdp_params
            )
            for group in self._groups()
        )

    @contextmanager
    def as_sharded(self) -> Iterator[None]:
        """Modules show their shards, so that `state_dict` does not end a gathering that the script left."""
        if _looked_at or not self._instances:
            yield
            return
        _looked_at.append(self)
        try:
            self._hide()
            yield
        finally:
            _looked_at.clear()
            self._show()

    def capture_gathered(self) -> dict[int, Gathered]:
        """By the group's number."""
        with self.as_sharded():
            return {
                number: fsdp2_gathered.capture(group, self._hidden[group])
                for number, group in enumerate(self._groups())
                if group in self._hidden
            }

    def restore_gathered(self, saved: dict[int, Gathered]) -> None:
        with self.as_sharded():
            self._reshard()
            groups = self._groups()
            for number, gathered in saved.items():
                fsdp2_gathered.restore(groups[number], gathered)
            self._hide()

    def capture_prefetches(self) -> dict[int, Any]:
        """By the group's number. Like gathered weights, they do not follow the shards."""
        found = enumerate(map(fsdp2_gathered.finished_prefetch, self._groups()))
        return {number: result for number, result in found if result is not None}

    def restore_prefetches(self, saved: dict[int, Any]) -> None:
        for number, group in enumerate(self._groups()):
            if number in saved:
                group.lazy_init()
            group._all_gather_result = saved.get(number)

    def capture(self) -> Switches:
        return [
            (
                state._state_ctx.is_last_backward,
                [[getattr(group, name) for name in _SWITCHES] for group in _groups_of(state)],
            )
            for state in self._states()
        ]

    def restore(self, switches: Switches) -> None:
        states = self._states()
        if len(states) != len(switches):
            raise Refusal(
                f"the script had {len(switches)} modules under fully_shard and its replacement has "
                f"{len(states)}; shard each model once, during set-up"
            )
        for state, (is_last_backward, groups) in zip(states, switches, strict=True):
            state._state_ctx.is_last_backward = is_last_backward
            for group, values in zip(_groups_of(state), groups, strict=True):
                vars(group).update(zip(_SWITCHES, values, strict=True))

    def capture_settings(self) -> list[Settings]:
        states = self._states()
        return _capture_settings(states, list(map(_groups_of, states)))

    def restore_settings(self, saved: list[Settings]) -> None:
        states = self._states()
        _restore_settings(states, list(map(_groups_of, states)), saved)

    def reset(self) -> None:
        """From anywhere in a step, on an idle device."""
        self.forget_passes()
        self.restore_prefetches({})
        self._reshard()

    def forget_passes(self) -> None:
        """`reset_iter_state` would keep stale gradients, and drop the gathered weights."""
        for state in self._states():
            context, idle = state._state_ctx, type(state._training_state).IDLE
            context.iter_forward_root = context.post_optim_event = None
            context.post_backward_final_callback_queued = False
            _set_existing(context, manual_backward_finalization_active=None, gradient_reduction_pending=False)
            state._training_state = idle
            state._modules_to_run_forward.clear()
            _forget(state._comm_ctx, _PENDING_IN_CONTEXT, _QUEUES_IN_CONTEXT)
            for group in _groups_of(state):
                _forget(group, _PENDING_IN_GROUP, _QUEUES_IN_GROUP)
                group._training_state = idle
                _set_existing(group, _post_backward_pending=False)
                for parameter in group.fsdp_params:
                    _forget_gradient(parameter)

    def _reshard(self) -> None:
        self._show()
        for group in self._groups():
            group._to_sharded()

    def _hide(self) -> None:
        self._hidden = {group: fsdp2_gathered.hide(group) for group in self._groups() if not group.is_sharded}
        for number, (group, parameter) in enumerate(self._parameters() if self._hidden else ()):
            if group in self._hidden:
                self._gathered_memory[parameter.all_gather_outputs[0].untyped_storage()._cdata] = number

    def _show(self) -> None:
        self._gathered_memory.clear()
        while self._hidden:
            fsdp2_gathered.show(*self._hidden.popitem())

    def _parameters(self) -> list[tuple[Any, Any]]:
        return [(group, parameter) for group in self._groups() for parameter in group.fsdp_params]

    def _track(self, module: ModuleType) -> None:
        def check_names(_: object) -> None:
            if missing := _missing_name(module.FSDPParamGroup):
                self._on_obstacle(f"fully_shard in torch {torch.__version__} has no `{missing}` to reset")

        self._instances.append(InstanceTracker(module.FSDPState, check_names))

    def _states(self) -> list[Any]:
        return [state for instances in self._instances for state in instances.alive()]

    def _groups(self) -> list[Any]:
        return [group for state in self._states() for group in _groups_of(state)]


def is_sharded(module: object) -> bool:
    return hasattr(module, "_get_fsdp_state")


def _groups_of(state: Any) -> list[Any]:
    groups = getattr(state, "_fsdp_param_groups", None)
    return list(filter(None, [state._fsdp_param_group] if groups is None else groups))


def gathered_memory() -> dict[int, int]:
    """What `place_in_gathered` goes by."""
    return dict(_looked_at[0]._gathered_memory) if _looked_at else {}


def place_in_gathered(tensor: torch.Tensor) -> Place | None:
    """None for any other tensor, and outside `as_sharded`."""
    if not (_looked_at and (modules := _looked_at[0])._gathered_memory):
        return None
    local = getattr(tensor, "_local_tensor", tensor)
    if type(local) not in (torch.Tensor, torch.nn.Parameter) or local.layout is not torch.strided:
        return None
    if (number := modules._gathered_memory.get(local.untyped_storage()._cdata)) is None:
        return None
    parameter = modules._parameters()[number][1]
    is_parameter, output = tensor is parameter._unsharded_param, parameter.all_gather_outputs[0]
    if not (is_parameter or (local is tensor and tensor.dtype == output.dtype)):
        raise Refusal("it is a view of FSDP's gathered weights; keep the parameter itself")
    view = None if is_parameter else (tuple(tensor.shape), tensor.stride(), tensor.storage_offset())
    return number, output.numel(), output.dtype, view


def tensor_at(place: Place) -> torch.Tensor:
    """Its values come with `restore_gathered`."""
    (number, size, dtype, view), modules = place, _looked_at[0]
    group, parameter = modules._parameters()[number]
    output = fsdp2_gathered.allocate(group, parameter, size, dtype)
    modules._gathered_memory[output.untyped_storage()._cdata] = number
    return output.data.as_strided(*view) if view else parameter._unsharded_param


@functools.cache
def _missing_name(group_class: type) -> str:
    methods = filter(inspect.isfunction, map(inspect.unwrap, vars(group_class).values()))
    used = " ".join(name for method in methods for name in method.__code__.co_names)
    return next((name for name in _NEEDED if not re.search(rf"\b{name}\b", used)), "")


def _forget_gradient(parameter: Any) -> None:
    _set_existing(parameter, unsharded_accumulated_grad=None)  # From 2.15 it only shows the one below.
    if hasattr(parameter, "_unsharded_param"):
        parameter._unsharded_param.grad = None
        if hasattr(parameter, "unsharded_grad_dtype"):  # A pass changes it, and puts it back at its end.
            parameter._unsharded_param.grad_dtype = parameter.unsharded_grad_dtype


def _set_existing(holder: Any, **values: object) -> None:
    """For attributes that only some releases of torch have."""
    vars(holder).update({name: value for name, value in values.items() if name in vars(holder)})


def _forget(holder: Any, pending: tuple[str, ...], queues: tuple[str, ...]) -> None:
    """Some are there only after a first pass. `_missing_name` has made sure that none has been renamed."""
    for name in vars(holder).keys() & pending:
        setattr(holder, name, None)
    for name in vars(holder).keys() & queues:
        getattr(holder, name).clear()
