"""FullyShardedDataParallel. Its first step has collectives of its own, so it is never swapped live."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType

import torch

from torchpass_hpc.comms import intercept
from torchpass_hpc.imports import when_imported
from torchpass_hpc.patching import InstanceTracker, patch_before

_MODULE = "torch.distributed.fsdp.fully_sharded_data_parallel"
_WAYS_TO_A_GATHER = {
    "_state_dict_utils": "_enter_unshard_params_ctx",
    "_unshard_param_utils": "_validate_unshard_params_args",
}


def watch(on_obstacle: Callable[[str], None]) -> None:
    def track(module: ModuleType) -> None:
        InstanceTracker(
            module.FullyShardedDataParallel,
            lambda _: on_obstacle(
                "FSDP1 checks the order of its layers with collectives that only a first step has"
            ),
        )

    when_imported(_MODULE, track)
    for module, function in _WAYS_TO_A_GATHER.items():
        when_imported(f"torch.distributed.fsdp.{module}", functools.partial(_refuse_at, function))


def is_inside(module: torch.nn.Module) -> bool:
    wrapper = getattr(sys.modules.get(_MODULE), "FullyShardedDataParallel", None)
    return wrapper is not None and any(isinstance(each, wrapper) for each in module.modules())


def _refuse_at(name: str, module: ModuleType) -> None:
    """Refused at the all-gather itself, FSDP1 would take its empty buffer for the weights from then on."""
    patch_before(module, name, lambda: intercept.refuse_if_forbidden("an all-gather of FSDP's parameters"))
