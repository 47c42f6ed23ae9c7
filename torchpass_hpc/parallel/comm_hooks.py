"""The state of a DDP communication hook, such as PowerSGD's errors and generator."""

import logging
from collections import deque
from collections.abc import Callable
from enum import Enum
from typing import Any

import torch
import torch.distributed as dist

from torchpass_hpc.refusal import Refusal
from torchpass_hpc.values.rng import is_rng

_FROM_SETUP = (dist.ProcessGroup, torch.nn.Module, torch.nn.Parameter, logging.Logger, torch.Stream)
_VALUES = (type(None), str, bytes, int, float, complex, Enum, torch.dtype, torch.device, torch.Tensor)


def capture(state: Any) -> dict[Any, Any]:
    """Its attributes, or a container's items, without those that the set-up makes."""
    carried = {name: value for name, value in _contents(state).items() if not _is_from_setup(value)}
    for name, value in carried.items():
        if not _is_data(value):
            raise Refusal(
                f"the state of a DDP communication hook holds a {type(value).__name__} ({name}), which "
                "cannot be carried; give that state state_dict and load_state_dict, and register it"
            )
    return carried


def restore(state: Any, carried: dict[Any, Any]) -> None:
    for name in sorted(
        capture(state).keys() - carried.keys(), key=lambda name: -name if type(name) is int else 0
    ):
        state.pop(name) if isinstance(state, (dict, list)) else delattr(state, name)
    for name, value in carried.items():
        if isinstance(state, list):
            state[name : name + 1] = [value]
        elif isinstance(state, dict):
            state[name] = value
        else:
            setattr(state, name, value)


def numbering(hook: Callable[[Any, Any], Any], count: int) -> Callable[[Any, Any], Any]:
    """In the step that traces a static graph, DDP calls every bucket the first. A later step would not."""
    numbers = iter(range(count))

    def with_true_index(state: Any, bucket: dist.GradBucket) -> Any:
        number = next(numbers, None)
        return hook(state, bucket if number is None else _Numbered(bucket, number, count))

    return with_true_index


class _Numbered:
    def __init__(self, bucket: dist.GradBucket, number: int, count: int) -> None:
        self._bucket = bucket
        self.index = lambda: number
        self.is_last = lambda: number + 1 == count

    def __getattr__(self, name: str) -> Any:
        return getattr(self._bucket, name)


def _contents(state: Any) -> dict[Any, Any]:
    if isinstance(state, (dict, list)):
        return dict(state.items() if isinstance(state, dict) else enumerate(state))
    if _is_from_setup(state):
        return {}
    slots = [name for kind in type(state).__mro__ for name in getattr(kind, "__slots__", ())]
    return {
        name: getattr(state, name)
        for name in (*slots, *getattr(state, "__dict__", ()))
        if hasattr(state, name)
    }


def _is_from_setup(value: Any) -> bool:
    return isinstance(value, _FROM_SETUP) or callable(value)


def _is_data(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_data, (*value, *value.values())))
    if isinstance(value, (list, tuple, set, deque)):
        return all(map(_is_data, value))
    is_value = isinstance(value, _VALUES) or is_rng(value) or hasattr(value, "__array_interface__")
    return is_value and not _is_from_setup(value)
