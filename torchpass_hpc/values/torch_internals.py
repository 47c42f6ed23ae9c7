"""The private names of torch's tensors, modules and scalers that the rest of this package needs.

It is in use before the script imports torch, so it must not import torch itself.
"""

import sys
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any

from torchpass_hpc.imports import when_imported

LAYERS, PARAMETERS, BUFFERS = MODULE_TABLES = ("_modules", "_parameters", "_buffers")
"""The attributes in which an `nn.Module` keeps these by name."""
EXTRA_STATE = "_extra_state"
"""How the key ends under which a `state_dict` has what `get_extra_state` gives."""
COMM_HOOKS = "_comm_hooks"
"""The attribute in which a DDP wrapper keeps its hooks with their states."""
PIPELINE_STAGES = ("_stage", "_stages")
"""The attributes in which a pipeline's schedule keeps them."""
WRAPPERS = {"DistributedDataParallel", "FSDPModule", "FullyShardedDataParallel", "_PipelineStageBase"}
"""The classes whose hidden state can be followed only from their construction."""


def writes_to(tensor: Any) -> int:
    """As far as torch counts them."""
    return 0 if tensor.is_inference() else int(tensor._version)


def writes_to_each(tensors: Iterable[Any]) -> Iterable[int]:
    """None of them may be an inference tensor."""
    return map(attrgetter("_version"), tensors)


def storage_id(tensor: Any) -> int:
    """Equal for two tensors on one memory, also while that memory is freed."""
    return int(tensor.untyped_storage()._cdata)


def comm_hook_states(module: Any) -> list[Any]:
    """Of a DDP wrapper. Any other module has none."""
    return [state for _, state in vars(module).get(COMM_HOOKS, ())]


def is_under_functorch() -> bool:
    """Under vmap or grad, no tensor shows its memory."""
    return bool(sys.modules["torch"]._C._are_functorch_transforms_active())


def drops_out(node: Any) -> bool:
    """Of the autograd node of a cuDNN RNN."""
    return bool(node._saved_train and node._saved_dropout)


def print_options() -> dict[str, Any]:
    return dict(vars(sys.modules["torch"]._tensor_str.PRINT_OPTS))


def forget_unscaling(scaler: Any) -> None:
    """Between `unscale_` and `update`, it would refuse to unscale the repeated step's gradients."""
    if scaler.is_enabled():
        scaler._per_optimizer_states.clear()


def never_compile(function: Callable[..., Any]) -> None:
    """For calls after a graph break. Unlike `torch.compiler.disable`, this adds nothing to each."""
    when_imported("torch._dynamo.eval_frame", lambda module: module.skip_code(function.__code__))
