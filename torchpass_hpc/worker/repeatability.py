"""Tells the user, after the first step, what on a GPU can make the bits differ from one run to the next."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from torchpass_hpc.comms import nccl
from torchpass_hpc.parallel import compiler
from torchpass_hpc.patching import patch_before_with_arguments
from torchpass_hpc.values import torch_internals
from torchpass_hpc.wire import messages as m
from torchpass_hpc.worker.connection import AgentConnection

_MOST_PASSES = 4
_RANKS_WITH_AN_ORDER = 3
"""A sum of two numbers is the same either way round."""

_TORCHS_ATTENTION = (
    "ScaledDotProductFlashAttentionBackward",
    "ScaledDotProductEfficientAttentionBackward",
    "ScaledDotProductCudnnAttentionBackward",
)
_OTHER_ATTENTION = ("FlashAttn", "FusedAttn")
"""Of flash-attn and of Transformer Engine, which each have a switch of their own."""
_OPAQUE = ("CompiledFunctionBackward", "CheckpointFunctionBackward")
"""The graph does not show their kernels."""

_UNSEEN = "compiled code or a reentrant checkpoint may hold attention that adds in no fixed order"
_ATTENTION = "attention's backward pass adds in no fixed order"
_CONVOLUTIONS = "cuDNN's convolutions may add in no fixed order"
_RNN_DROPOUT = "the dropout inside a cuDNN RNN has a random state that cannot be saved"
_BENCHMARK = "cudnn.benchmark chooses kernels by timing them"
_AUTOTUNING = "torch.compile chooses kernels by timing them"
_NVLS = "NCCL may use NVLink SHARP, whose sums can differ"
_SPARE_GPUS = "a GPU from --spare-gpus can change the order of NCCL's sums"


class RepeatabilityNotice:
    """Finds the kernels in the autograd graph of the first step. Called on the script's thread."""

    def __init__(self, connection: AgentConnection, uses_nccl: Callable[[], bool]) -> None:
        self._connection = connection
        self._uses_nccl = uses_nccl
        self._in_graph: set[str] = set()
        self._passes = 0
        self._is_due = True
        patch_before_with_arguments(torch.autograd, "backward", self._before_backward)

    def at_boundary(self) -> None:
        if not (self._is_due and self._passes):
            return
        self._is_due = False
        if causes := [*sorted(self._in_graph), *self._in_settings()]:
            text = (
                f"this job may not give the same bits twice: {'; '.join(causes)}. A move or a recovery still "
                "restores the exact state and loses no step, but the steps after it may round differently "
                "or draw other masks. See 'Repeatable runs' in docs/layouts.md"
            )
            self._connection.send(m.Notice(text))

    def _before_backward(self, tensors: Any = (), *_: object, **__: object) -> None:
        if self._is_due and self._passes < _MOST_PASSES and torch.cuda.is_initialized():
            self._passes += 1
            self._in_graph.update(filter(None, map(_cause_in, _nodes_behind(tensors))))

    def _in_settings(self) -> Iterator[str]:
        if torch.backends.cudnn.enabled and torch.backends.cudnn.benchmark:
            yield _BENCHMARK
        if compiler.may_autotune():
            yield _AUTOTUNING
        if self._uses_nccl():
            if nccl.may_use_nvls():
                yield _NVLS
            if self._connection.welcome.has_spare_gpus and dist.get_world_size() >= _RANKS_WITH_AN_ORDER:
                yield _SPARE_GPUS


def _nodes_behind(tensors: Any) -> set[Any]:
    """Anything else that `backward` takes is left alone, such as an iterator, which it has yet to read."""
    roots = tensors if isinstance(tensors, list | tuple) else [tensors]
    waiting, found = [getattr(each, "grad_fn", None) for each in roots], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found.add(node)
            waiting += (each for each, _ in node.next_functions)
    return found


def _cause_in(node: Any) -> str:
    name, is_deterministic = type(node).__name__, torch.are_deterministic_algorithms_enabled()
    if name.startswith((*_TORCHS_ATTENTION, *_OPAQUE)):
        is_strict = is_deterministic and not torch.is_deterministic_algorithms_warn_only_enabled()
        return "" if is_strict else _UNSEEN if name in _OPAQUE else _ATTENTION
    if name.startswith(_OTHER_ATTENTION):
        settings = getattr(node, "backward_objects", node)  # Newer releases of Transformer Engine have that.
        return "" if getattr(settings, "deterministic", False) else _ATTENTION
    if name.startswith("ConvolutionBackward") and torch.backends.cudnn.enabled:
        return "" if is_deterministic or torch.backends.cudnn.deterministic else _CONVOLUTIONS
    return _RNN_DROPOUT if name.startswith("CudnnRnnBackward") and torch_internals.drops_out(node) else ""
