"""DDP's hidden state. Above all its bucket layout: that fixes the order of the sums, and so their bits."""

import functools
import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook

from torchpass_hpc.comms import intercept
from torchpass_hpc.parallel import comm_hooks
from torchpass_hpc.patching import InstanceTracker
from torchpass_hpc.refusal import Refusal
from torchpass_hpc.stored import stored_as
from torchpass_hpc.values.replicas import Replicas, replicas
from torchpass_hpc.values.torch_internals import comm_hook_states

_CALLS = 12
_BY_HAND = "require_manual_backward_finalization"
"""Setting it also tells the reducer."""


@stored_as("ddp_state")
@dataclass
class WrapperState:
    buckets: list[list[int]]
    """Indices of parameters."""
    is_rebuilt: bool
    sync_buffers_next: bool
    hooks: list[dict[Any, Any] | None] = field(default_factory=list)
    """The state of each communication hook; None where the script has registered it."""
    is_finalized_by_hand: bool = False
    """Newer releases offer that. Older stored snapshots lack it."""


class DdpWrappers:
    """Knows every DDP wrapper, and saves and restores their hidden state. Called on the script's thread."""

    def __init__(self, on_obstacle: Callable[[str], None]) -> None:
        self._on_obstacle = on_obstacle
        self._replicas: weakref.WeakKeyDictionary[Any, tuple[Replicas, list[torch.Tensor]]] = (
            weakref.WeakKeyDictionary()
        )
        self._parameters: weakref.WeakKeyDictionary[Any, list[torch.Tensor]] = weakref.WeakKeyDictionary()
        self._layouts: weakref.WeakKeyDictionary[Any, tuple[bool, list[list[int]]]] = (
            weakref.WeakKeyDictionary()
        )
        self._instances = InstanceTracker(DistributedDataParallel, self._note_parameters)
        self._has_stepped_alone: bool | None = None
        register_optimizer_step_post_hook(self._after_step)

    def alive(self) -> list[DistributedDataParallel]:
        return self._instances.alive()

    def may_drift(self) -> bool:
        """Whether the last step has let the replicas differ on purpose, as local SGD does."""
        if self._has_stepped_alone is None:  # The script changes its weights by hand.
            return not all(wrapper.require_forward_param_sync for wrapper in self.alive())
        states = (state for wrapper in self.alive() for state in comm_hook_states(wrapper))
        return self._has_stepped_alone or any(type(each).__name__ == "PostLocalSGDState" for each in states)

    def _after_step(self, *_: object) -> None:
        """Not later, since an evaluation leaves the same mark as `no_sync`. So does a teacher."""
        if not torch.compiler.is_compiling():
            self._has_stepped_alone = any(
                not wrapper.require_forward_param_sync and any(each.grad is not None for each in parameters)
                for wrapper, parameters in self._parameters.items()
            )

    def end_setup(self) -> None:
        for wrapper in self._parameters:
            if wrapper.static_graph and _is_unrenewable(wrapper):
                self._on_obstacle(
                    "DDP's static graph cannot start over with a built-in hook or mixed precision"
                )

    def replicas(self) -> dict[int, Replicas]:
        """By the id of each parameter that DDP keeps equal, which one that came after it is not."""
        return {
            id(parameter): ranks for ranks, parameters in self._replicas.values() for parameter in parameters
        }

    def has_uneven_inputs(self) -> bool:
        """Inside DDP's join(), ranks are at different steps on purpose."""
        return any(wrapper._join_config.enable for wrapper in self._parameters)

    def settle(self) -> bool:
        """Does now the one rebuild of the buckets that the next forward pass would do.

        False while a reduction is under way, and between the two steps that a static graph needs for it.
        """
        for wrapper in self._parameters:
            if not wrapper._has_rebuilt_buckets:
                try:
                    wrapper._has_rebuilt_buckets = wrapper.reducer._rebuild_buckets()
                except RuntimeError as error:
                    if "finished reduction" not in str(error):
                        raise
                    return False
        return all(each._has_rebuilt_buckets or not _has_traced(each) for each in self._parameters)

    def capture(self, registered: Collection[int] = ()) -> list[WrapperState]:
        return [
            WrapperState(
                self._buckets(wrapper),
                wrapper._has_rebuilt_buckets,
                wrapper.require_forward_param_sync,
                [
                    None if id(state) in registered else comm_hooks.capture(state)
                    for _, state in wrapper._comm_hooks
                ],
                getattr(wrapper, _BY_HAND, False),
            )
            for wrapper in self._parameters
        ]

    def restore(self, states: list[WrapperState]) -> None:
        wrappers = list(self._parameters)
        if len(wrappers) != len(states):
            raise Refusal(
                f"the script had {len(states)} DDP wrappers and its replacement has {len(wrappers)}; "
                "wrap each model once, during set-up"
            )
        for wrapper, state in zip(wrappers, states, strict=True):
            wrapper.require_forward_param_sync = state.sync_buffers_next
            for (_, hook_state), carried in zip(wrapper._comm_hooks, state.hooks, strict=True):
                if carried is not None:
                    comm_hooks.restore(hook_state, carried)
            self._start_over(wrapper, state.buckets, state.is_rebuilt)
            if hasattr(wrapper, _BY_HAND):
                setattr(wrapper, _BY_HAND, state.is_finalized_by_hand)

    def restart_static_graphs(self) -> None:
        """A new process has to trace the graph, in a step with other collectives. So all ranks do."""
        for wrapper in self._parameters:
            if _has_traced(wrapper):
                self._start_over(wrapper, self._buckets(wrapper), wrapper._has_rebuilt_buckets)

    def _start_over(self, wrapper: Any, buckets: list[list[int]], is_rebuilt: bool) -> None:
        if wrapper.static_graph and not _is_unrenewable(wrapper):
            _renew_reducer(wrapper, len(buckets) if is_rebuilt else 0)
            self._layouts.pop(wrapper, None)
        wrapper.reducer._reset_state()  # Forgets a backward pass that was cut short, and any rebuild.
        if is_rebuilt or self._buckets(wrapper) != buckets:
            _impose(wrapper, buckets)
        if not is_rebuilt:
            wrapper.reducer._reset_state()
        wrapper._has_rebuilt_buckets = is_rebuilt
        self._layouts[wrapper] = (is_rebuilt, buckets)

    def _note_parameters(self, wrapper: Any) -> None:
        if hasattr(wrapper, "reducer"):
            self._parameters[wrapper] = wrapper._build_params_for_reducer()[0]
            if ranks := replicas(tuple(dist.get_process_group_ranks(wrapper.process_group))):
                named, ignored = wrapper.module.named_parameters(), wrapper.parameters_to_ignore
                self._replicas[wrapper] = (ranks, [each for name, each in named if name not in ignored])

    def _buckets(self, wrapper: Any) -> list[list[int]]:
        """Reading them allocates a model's worth of zeros, so it is done once for each layout."""
        is_rebuilt, buckets = self._layouts.get(wrapper, (None, []))
        if is_rebuilt != wrapper._has_rebuilt_buckets:
            buckets = self._read_buckets(wrapper)
            self._layouts[wrapper] = (wrapper._has_rebuilt_buckets, buckets)
        return buckets

    def _read_buckets(self, wrapper: Any) -> list[list[int]]:
        numbers = {id(parameter): number for number, parameter in enumerate(self._parameters[wrapper])}
        return [
            [numbers[id(parameter)] for parameter in bucket.parameters()]
            for bucket in wrapper.reducer._get_zeros_like_grad_buckets()
        ]


def _has_traced(wrapper: Any) -> bool:
    return bool(wrapper.static_graph and wrapper._static_graph_delay_allreduce_enqueued)


def _is_unrenewable(wrapper: Any) -> bool:
    has_built_in_hook = wrapper._get_ddp_logging_data().get("comm_hook") and not wrapper._comm_hooks
    return bool(has_built_in_hook or wrapper.mixed_precision)


def _renew_reducer(wrapper: Any, buckets_to_number: int) -> None:
    """A reducer cannot forget its static graph."""
    wrapper.reducer._remove_autograd_hooks()
    wrapper.reducer = wrapper.logger = None  # Frees the old buckets before there are new ones.
    parameters, are_sparse = wrapper._build_params_for_reducer()
    wrapper._ddp_init_helper(
        parameters, are_sparse, wrapper._build_debug_param_to_name_mapping(parameters), True
    )
    wrapper.reducer._set_static_graph()
    wrapper.logger._set_static_graph()
    wrapper._static_graph_delay_allreduce_enqueued = False
    if getattr(wrapper, _BY_HAND, False):
        setattr(wrapper, _BY_HAND, True)
    for hook, state in wrapper._comm_hooks:
        dist._register_comm_hook(wrapper.reducer, state, comm_hooks.numbering(hook, buckets_to_number))


def _impose(wrapper: Any, buckets: list[list[int]]) -> None:
    """A rebuild takes its layout from two broadcasts by rank 0, so answer those."""
    answers = [
        [*(number for bucket in buckets for number in bucket), len(buckets)],
        [len(bucket) for bucket in buckets],
    ]

    def answer(call: intercept.Call) -> dist.Work:
        call.outputs[0].copy_(torch.tensor(answers.pop(0)))
        return call.finished()

    wrapper.reducer._push_all_rebuilt_params()
    with intercept.handling(answer):
        wrapper.reducer._rebuild_buckets()
    if answers:
        raise Refusal(f"DDP in torch {torch.__version__} did not take the job's bucket layout")


class BackwardPasses:
    """Runs a callback during DDP's backward passes, in which Python otherwise runs only once a bucket."""

    def __init__(self) -> None:
        self._wrappers = InstanceTracker(DistributedDataParallel)

    @torch.inference_mode(False)
    def call_during(self, callback: Callable[[], None]) -> None:
        """A few times in each pass that will end in a collective. The model shows nothing of it."""
        for wrapper in self._wrappers.alive():
            plain = (each for each in wrapper.parameters() if type(each) is torch.nn.Parameter)
            parameters = [each for each in plain if each.requires_grad and each.is_cpu]
            hook = functools.partial(_call_if_reducing, weakref.ref(wrapper), callback)
            for parameter in parameters[:: len(parameters) // _CALLS + 1]:
                get_gradient_edge(parameter).node.register_prehook(hook)  # DDP keeps that node alive.


def _call_if_reducing(
    reference: "weakref.ref[DistributedDataParallel]", callback: Callable[[], None], _: object
) -> None:
    if not torch.compiler.is_compiling() and (wrapper := reference()) and wrapper.require_backward_grad_sync:
        callback()
