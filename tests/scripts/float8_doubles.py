"""Doubles that keep FP8 state as torchao and Transformer Engine do."""

import os
import pickle

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
_KEEP_THE_CLASS = (
    *(aten.detach.default, aten.empty_like.default, aten.new_zeros.default, aten.slice.Tensor),
    *(aten.copy_.default, aten.view.default, aten.as_strided.default, aten.split.Tensor, aten.clone.default),
)


class ScaledWeight(torch.Tensor):
    """As torchao's weights for FSDP2. The script sets `scale`, and no operation passes it on."""

    def __new__(cls, values):
        form = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        return torch.Tensor._make_wrapper_subclass(cls, values.shape, **form)

    def __init__(self, values):
        self.inner, self.scale = values, None

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments, keywords=None):
        arguments, keywords = tree_map_only(cls, lambda each: each.inner, (arguments, keywords or {}))
        result = function(*arguments, **keywords)
        return tree_map_only(torch.Tensor, cls, result) if function in _KEEP_THE_CLASS else result

    def __tensor_flatten__(self):
        return ["inner"] + ["scale"] * (self.scale is not None), None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return ScaledWeight(inner["inner"])

    def fsdp_pre_all_gather(self, mesh):
        """With no scale it enters a collective, which the other ranks must do too."""
        if (scale := self.scale) is None:
            scale = self.inner.abs().max()
            torch.distributed.all_reduce(scale, torch.distributed.ReduceOp.MAX, mesh.get_group())
        return ((self.inner / scale).half(),), scale

    def fsdp_post_all_gather(self, outputs, scale, dtype, *, out=None):
        values = outputs[0].to(dtype) * scale
        if out is None:
            return values, (values,)
        out.data.copy_(values)
        return None


class DelayedScaling(nn.Linear):
    """As Transformer Engine's layers. The first pass makes its history, which is saved as a pickle."""

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.meta = {}

    def forward(self, x):
        history = self.meta.setdefault("amax_history", torch.ones(4))
        scale = history.max()
        history.copy_(torch.cat([history[1:], x.detach().abs().max()[None]]))
        return super().forward((x / scale).half().float() * scale)

    def get_extra_state(self):
        if not self.meta:
            return torch.empty(0, dtype=torch.uint8)
        # Real ones differ by their tensors' addresses, which a test could not count on.
        state = {"amax_history": self.meta["amax_history"].clone(), "address": os.urandom(8)}
        return torch.frombuffer(bytearray(pickle.dumps(state)), dtype=torch.uint8)

    def set_extra_state(self, state):
        if not state.numel():
            return
        if os.environ.get("NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE") != "1":
            raise RuntimeError("Refusing to load pickled Transformer Engine extra state")
        saved = pickle.loads(state.numpy().tobytes())["amax_history"]
        self.meta.setdefault("amax_history", torch.ones(4)).copy_(saved)
