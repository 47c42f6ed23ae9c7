"""ZeroRedundancyOptimizer's own `state_dict` needs a gather, so a rank carries its shard instead."""

import sys
from typing import Any

import torch

from torchpass_hpc.refusal import Refusal

_MODULE = "torch.distributed.optim.zero_redundancy_optimizer"


def is_zero(optimizer: object) -> bool:
    return isinstance(optimizer, getattr(sys.modules.get(_MODULE), "ZeroRedundancyOptimizer", ()))


def local_optimizer(optimizer: Any) -> torch.optim.Optimizer | None:
    """None for any other optimizer."""
    return optimizer.optim if is_zero(optimizer) and not optimizer._overlap_with_ddp else None


def capture(optimizer: Any) -> dict[str, Any]:
    if optimizer._overlap_with_ddp:
        raise Refusal("ZeroRedundancyOptimizer steps inside the backward pass; use overlap_with_ddp=False")
    groups = [{key: group[key] for key in group if key != "params"} for group in optimizer.param_groups]
    return {"shard": optimizer.optim.state_dict(), "param_groups": groups}


def restore_groups(optimizer: Any, state: dict[str, Any]) -> None:
    for group, saved in zip(optimizer.param_groups, state["param_groups"], strict=True):
        group.update(saved)
