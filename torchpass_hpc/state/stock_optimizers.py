"""Tells a step of an optimizer whose result follows from its tensors and its settings alone."""

import functools
import os
from typing import Any

import torch
from torch import optim
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adagrad, optim.Adadelta, optim.RMSprop, optim.Rprop, optim.ASGD),
)
_TORCH = os.path.dirname(torch.__file__) + os.sep


def obstacle(optimizer: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> str:
    """Why other code than torch's may run in this step, or other values enter it."""
    kind = type(optimizer)
    if kind not in _ELEMENTWISE or not _is_torchs(kind.step):
        return f"{kind.__name__} is not known to change all replicas alike"
    if any(each is not None for each in (*arguments[1:], *keywords.values())):
        return "the optimizer's step is given a closure"
    for_all = (*_global_optimizer_pre_hooks.values(), *_global_optimizer_post_hooks.values())
    if (
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or not all(getattr(each, "__module__", "").startswith("torchpass_hpc.") for each in for_all)
    ):
        return "the optimizer's step has a hook"
    if getattr(optimizer, "found_inf", None) is not None:
        return "a fused optimizer unscales the gradients"
    return ""


def settings(optimizer: optim.Optimizer) -> list[object]:
    """Of each group, in plain values. What the script has put there for itself is left out."""
    return [
        [(name, exact(group.get(name))) for name in optimizer.defaults] for group in optimizer.param_groups
    ]


def exact(value: Any) -> object:
    """For `repr`, which would round a tensor."""
    if isinstance(value, (tuple, list)):
        return [exact(each) for each in value]
    return (value.dtype, value.tolist()) if hasattr(value, "tolist") else value


@functools.cache
def _is_torchs(function: Any) -> bool:
    code, inner = getattr(function, "__code__", None), getattr(function, "__wrapped__", None)
    return bool(code and code.co_filename.startswith(_TORCH) and (inner is None or _is_torchs(inner)))
