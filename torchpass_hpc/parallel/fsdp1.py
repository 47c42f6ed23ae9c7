"""FullyShardedDataParallel. Its first step has collectives of its own, so it is never swapped live."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from torchpass_hpc.comms import intercept
from torchpass_hpc.imports import when_imported
from torchpass_hpc.state.instances import Instances

_MODULE = "torch.distributed.fsdp.fully_sharded_data_parallel"


def watch(on_obstacle: Callable[[str], None]) -> None:
    def track(module: ModuleType) -> None:
        Instances(
            module.FullyShardedDataParallel,
            lambda _: on_obstacle(
                "FSDP1 checks the order of its layers with collectives that only a first step has"
            ),
        )

    when_imported(_MODULE, track)
    when_imported("torch.distributed.fsdp._unshard_param_utils", _refuse_before_gathering)


def is_inside(module: torch.nn.Module) -> bool:
    wrapper = getattr(sys.modules.get(_MODULE), "FullyShardedDataParallel", None)
    return wrapper is not None and any(isinstance(each, wrapper) for each in module.modules())


def _refuse_before_gathering(module: Any) -> None:
    """Refused at the all-gather itself, FSDP1 would take its empty buffer for the weights from then on."""
    validate = module._validate_unshard_params_args

    @functools.wraps(validate)
    def refuse_or_validate(*args: Any, **kwargs: Any) -> None:
        intercept.refuse_if_forbidden("an all-gather of FSDP's parameters")
        validate(*args, **kwargs)

    module._validate_unshard_params_args = refuse_or_validate
