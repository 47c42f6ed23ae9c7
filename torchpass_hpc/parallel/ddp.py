"""DDP's hidden state. Above all its bucket layout: that fixes the order of the sums, and so their bits."""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from torchpass_hpc.comms import intercept
from torchpass_hpc.refusal import Refusal
from torchpass_hpc.state.instances import Instances


@dataclass
class WrapperState:
    buckets: list[list[int]]
    """Indices of parameters."""
    is_rebuilt: bool
    sync_buffers_next: bool


class DdpWrappers:
    def __init__(self) -> None:
        self._parameters: weakref.WeakKeyDictionary[Any, list[torch.Tensor]] = weakref.WeakKeyDictionary()
        self._layouts: weakref.WeakKeyDictionary[Any, tuple[bool, list[list[int]]]] = (
            weakref.WeakKeyDictionary()
        )
        self.instances = Instances(DistributedDataParallel, self._note_parameters)

    def obstacle(self) -> str:
        """Why a replacement could not join these wrappers' peers; empty if it could."""
        if any(wrapper.static_graph for wrapper in self._parameters):
            return "DDP's static_graph makes collectives that only a first step has"
        return ""

    def has_uneven_inputs(self) -> bool:
        """Inside DDP's join(), ranks are at different steps on purpose."""
        return any(wrapper._join_config.enable for wrapper in self._parameters)

    def settle(self) -> bool:
        """Does now the one rebuild of the buckets that the next forward pass would do.

        Every rank calls this at every boundary. False while a reduction is under way.
        """
        for wrapper in self._parameters:
            if not wrapper._has_rebuilt_buckets:
                try:
                    wrapper._has_rebuilt_buckets = wrapper.reducer._rebuild_buckets()
                except RuntimeError as error:
                    if "finished reduction" not in str(error):
                        raise
                    return False
        return True

    def capture(self) -> list[WrapperState]:
        return [
            WrapperState(
                self._buckets(wrapper), wrapper._has_rebuilt_buckets, wrapper.require_forward_param_sync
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
            wrapper.reducer._reset_state()  # Forgets a backward pass that was cut short, and any rebuild.
            if state.is_rebuilt or self._buckets(wrapper) != state.buckets:
                _impose(wrapper, state.buckets)
            if not state.is_rebuilt:
                wrapper.reducer._reset_state()
            wrapper._has_rebuilt_buckets = state.is_rebuilt
            self._layouts[wrapper] = (state.is_rebuilt, state.buckets)

    def _note_parameters(self, wrapper: Any) -> None:
        if hasattr(wrapper, "reducer"):
            self._parameters[wrapper] = wrapper._build_params_for_reducer()[0]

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
