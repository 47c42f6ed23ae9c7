"""Which gradients a backward pass has all-reduced, so that all replicas have the same bits of them."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.autograd.graph import get_gradient_edge

from torchpass_hpc.imports import when_imported
from torchpass_hpc.parallel.layouts import Layouts
from torchpass_hpc.patching import patch_around
from torchpass_hpc.values.replicas import Replicas, replicas
from torchpass_hpc.values.torch_internals import writes_to

_STOCK_HOOKS = "torch.distributed.algorithms.ddp_comm_hooks.default_hooks"
_EXACT_HOOKS = ("allreduce_hook", "fp16_compress_hook", "bf16_compress_hook")


class Reduced(NamedTuple):
    parameters: list[torch.Tensor]
    replicas: Replicas
    terms: object
    """What else decides the result."""


class Reductions:
    """Made for the wrappers and sharded modules that there are now. Called on the script's thread."""

    def __init__(self, layouts: Layouts) -> None:
        wrappers = layouts.ddp.reduced_parameters().items()
        self._sources: list[_Wrapper | _Group] = [
            *(_Wrapper(*each) for each in wrappers),
            *(_Group(each) for each in layouts.fsdp.hybrid_groups()),
        ]

    def before(self, is_equal: Callable[[torch.Tensor], bool]) -> None:
        """`is_equal` says whether a parameter's gradient is known to be the same on its replicas."""
        for each in self._sources:
            each.before(is_equal)

    def after(self) -> Iterator[Reduced]:
        for each in self._sources:
            if each.replicas and (found := each.after()):
                parameters = [one for one in found[0] if one.grad is not None]
                if not any(getattr(one, "_post_accumulate_grad_hooks", None) for one in parameters):
                    yield Reduced(parameters, each.replicas, found[1])

    def close(self) -> None:
        for each in self._sources:
            if isinstance(each, _Group):
                each.close()


def around_lazy_init(context: Callable[[], AbstractContextManager[None]]) -> None:
    """In a new process, FSDP's first forward pass takes the address of each shard, and writes to none."""

    def lazy_init(function: Callable[[Any], None], state: Any) -> None:
        with context() if state._is_root is None else nullcontext():
            function(state)

    when_imported(
        "torch.distributed.fsdp._fully_shard._fsdp_state",
        lambda module: patch_around(module.FSDPState, "_lazy_init", lazy_init),
    )


class _Wrapper:
    def __init__(self, wrapper: Any, parameters: list[torch.Tensor]) -> None:
        self.replicas = _replicas_in(wrapper.process_group)
        self._wrapper, self._parameters = weakref.proxy(wrapper), parameters
        self._times: list[int] = []
        self._earlier: dict[int, tuple[int, int] | None] = {}

    def before(self, _: object) -> None:
        wrapper = self._wrapper
        self._times = wrapper.reducer.get_backward_stats()
        if wrapper.find_unused_parameters or wrapper.static_graph:
            self._earlier = {id(each): _version(each) for each in self._parameters}

    def after(self) -> tuple[list[torch.Tensor], object] | None:
        """The reducer notes the time for each gradient that it takes, and overwrites all once it has all."""
        wrapper = self._wrapper
        if wrapper.reducer.get_backward_stats() == self._times or not all(
            hook.__module__ == _STOCK_HOOKS
            and hook.__name__ in _EXACT_HOOKS
            and _replicas_in(group or dist.group.WORLD) is self.replicas
            for hook, group in wrapper._comm_hooks
        ):
            return None
        try:
            wrapper.reducer._check_reducer_finalized()
        except RuntimeError:
            return None
        if not self._earlier:
            return self._parameters, None
        # It leaves the gradient of a parameter that no rank has used as it was.
        return [each for each in self._parameters if _version(each) != self._earlier[id(each)]], None


class _Group:
    """FSDP adds to a gradient that is there, and so may autograd, if the loss uses the shard itself."""

    def __init__(self, group: Any) -> None:
        self.replicas = _replicas_in(group.mesh_info.replicate_process_group)
        self._group = group
        self._parameters = [each.sharded_param for each in group.fsdp_params]
        self._had_gradient: list[bool] = []
        self._is_in_doubt = False
        with torch.inference_mode(False), torch.enable_grad():
            self._nodes = {id(each): get_gradient_edge(each).node for each in self._trained()}
        self._hooks = [node.register_prehook(self._doubt) for node in self._nodes.values()]

    def before(self, is_equal: Callable[[torch.Tensor], bool]) -> None:
        self._had_gradient = [each.grad is not None for each in self._parameters]
        self._is_in_doubt = not all(
            id(each) in self._nodes and (each.grad is None or is_equal(each)) for each in self._trained()
        )

    def after(self) -> tuple[list[torch.Tensor], object] | None:
        if self._is_in_doubt or self._group._all_reduce_hook:
            return None
        return self._trained(), (self._had_gradient, self._group.gradient_divide_factor)

    def close(self) -> None:
        for each in self._hooks:
            each.remove()

    def _trained(self) -> list[torch.Tensor]:
        return [each for each in self._parameters if each.requires_grad]

    def _doubt(self, _: object) -> None:
        self._is_in_doubt = True


def _replicas_in(group: Any) -> Replicas | None:
    return replicas(tuple(dist.get_process_group_ranks(group)))


def _version(parameter: torch.Tensor) -> tuple[int, int] | None:
    return None if parameter.grad is None else (id(parameter.grad), writes_to(parameter.grad))
