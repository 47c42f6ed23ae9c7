"""Reads the state of one registered object, and writes it back into the same object."""

import os
import sys
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch

from torchpass_hpc.parallel import fsdp1, modules, zero
from torchpass_hpc.refusal import CollectiveRefused, Refusal
from torchpass_hpc.state.unchanged import Unchanged, module_state, optimizer_state
from torchpass_hpc.stored import stored_as
from torchpass_hpc.values import rng, trees
from torchpass_hpc.values.rng import is_rng
from torchpass_hpc.values.tensors import overwrite
from torchpass_hpc.values.trees import Path

_TRUSTS_EXTRA_STATE = "NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE"

_gathering: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()


@stored_as("registered_element")
@dataclass
class Original:
    """Stands for a container's element that the script may also hold under a name of its own."""

    path: Path
    state: Any


class InPlaceState:
    """In a list or dict, elements that set-up put there are restored in place; the rest are replaced."""

    def __init__(self, root: Any) -> None:
        self.root = root
        self._originals: dict[Path, Any] = {}
        self._paths: dict[int, Path] = {}
        self.note_originals()

    def note_originals(self) -> None:
        self._originals = dict(_elements(self.root, (), set()))
        self._paths = {id(element): path for path, element in self._originals.items()}

    def members(self) -> list[Any]:
        return [self.root, *self._originals.values()]

    def capture(self, unchanged: Unchanged | None = None) -> Any:
        """With `unchanged`, the tree is good only for a writer."""
        if not is_restorable(self.root):
            raise Refusal(
                f"a {type(self.root).__name__} cannot be restored in place; keep it in a registered dict, "
                "or give it state_dict and load_state_dict"
            )
        return self._state(self.root, unchanged)

    def restore(self, state: Any) -> None:
        self._write(self.root, state)

    def _state(self, value: Any, unchanged: Unchanged | None) -> Any:
        if isinstance(value, torch.nn.Module):
            if unchanged:
                return module_state(value, unchanged, lambda: _capture_module(value))
            return _capture_module(value)
        if zero.is_zero(value):
            return zero.capture(value)
        if unchanged and isinstance(value, torch.optim.Optimizer):
            return optimizer_state(value.state_dict(), unchanged)
        if _is_stateful(value):
            return value.state_dict()
        if isinstance(value, torch.Tensor):
            return value.detach()
        if isinstance(value, dict):
            return {key: self._element(element, unchanged) for key, element in value.items()}
        if isinstance(value, list):
            return [self._element(element, unchanged) for element in value]
        if is_rng(value):
            return rng.state_of(value)
        if any(_is_stateful(member) for member in getattr(value, "__dict__", {}).values()):
            raise Refusal(
                f"a {type(value).__name__} in it holds a model or the like, and would come back with a copy; "
                "give it state_dict and load_state_dict"
            )
        return value

    def _element(self, value: Any, unchanged: Unchanged | None) -> Any:
        if id(value) in self._paths:
            return Original(self._paths[id(value)], self._state(value, unchanged))
        if _is_stateful(value) and not isinstance(value, torch.nn.Module):
            # A copy would come back tied to copies of the model or optimizer, not to the script's.
            raise Refusal(f"it holds a {type(value).__name__} made after set-up; register that by itself")
        return value

    def _write(self, target: Any, state: Any) -> None:
        if isinstance(target, torch.nn.Module):
            with _trusting_extra_state():
                _restore_module(target, state)
        elif shard := zero.local_optimizer(target):
            _load_optimizer(shard, state["shard"])
            zero.restore_groups(target, state)
        elif isinstance(target, torch.optim.Optimizer):
            _load_optimizer(target, state)
        elif _is_stateful(target):
            target.load_state_dict(state)
        elif isinstance(target, torch.Tensor):
            overwrite(target, state)
        elif isinstance(target, dict):
            entries = {key: self._resolve(element) for key, element in state.items()}
            target.clear()
            for key, element in entries.items():
                target[key] = element
        elif isinstance(target, list):
            target[:] = [self._resolve(element) for element in state]
        elif is_rng(target):
            rng.set_state(target, state)
        else:
            _write_plain(target, state)

    def _resolve(self, element: Any) -> Any:
        if not isinstance(element, Original):
            return element
        if element.path not in self._originals:
            raise Refusal(f"this run's set-up put nothing at {list(element.path)} in it, as the first did")
        self._write(self._originals[element.path], element.state)
        return self._originals[element.path]


def is_restorable(value: Any) -> bool:
    is_container = isinstance(value, (torch.Tensor, dict, list, set, deque))
    return is_container or _is_stateful(value) or is_rng(value) or _is_array(value) or _is_record(value)


def _is_array(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ()))


def _is_record(value: Any) -> bool:
    """An object that is its attributes, such as a dataclass or a meter."""
    is_shared = isinstance(value, (type, FunctionType, MethodType, ModuleType, Enum, tuple, str, int, float))
    return hasattr(value, "__dict__") and not is_shared


def _write_plain(target: Any, source: Any) -> None:
    if _is_array(target) or isinstance(target, (set, deque)):
        trees.refill(target, source)
    elif source is not target:  # A logger, say, unpickles as itself.
        trees.refill(vars(target), vars(source))


def _is_stateful(value: Any) -> bool:
    # Asked of the class, since attribute dicts answer to any name.
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def _elements(container: Any, path: Path, seen: set[int]) -> Iterator[tuple[Path, Any]]:
    if _is_stateful(container) or not isinstance(container, (dict, list)) or id(container) in seen:
        return
    seen.add(id(container))
    for key, element in trees.items(container) or ():
        if not isinstance(element, (int, float, str)) and is_restorable(element):
            yield (*path, key), element
            yield from _elements(element, (*path, key), seen)


def _load_optimizer(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    groups, held = optimizer.param_groups, optimizer.state
    optimizer.load_state_dict(state)
    # Loading makes new ones, and the script may hold the old: `group = optimizer.param_groups[0]`.
    if optimizer.param_groups is not groups:
        for old, new in zip(groups, optimizer.param_groups, strict=True):
            if old is not new:
                trees.refill(old, new)
        optimizer.param_groups = groups
    if optimizer.state is not held:
        trees.refill(held, optimizer.state)
        optimizer.state = held
    # Loading casts each moment to its parameter's dtype, which rounds float32 moments of bfloat16 weights.
    numbers = [number for group in state.get("param_groups", ()) for number in group["params"]]
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for number, parameter in zip(numbers, parameters, strict=False):
        for key, saved in state.get("state", {}).get(number, {}).items():
            loaded = optimizer.state.get(parameter, {}).get(key)
            if torch.is_tensor(saved) and torch.is_tensor(loaded) and loaded.dtype != saved.dtype:
                optimizer.state[parameter][key] = saved


@stored_as("local_module_state")
class LocalState(dict[str, Any]):
    """Parameters, buffers and extra states by name, for a model whose `state_dict` gathers from others."""


def _capture_module(model: torch.nn.Module) -> Any:
    if model not in _gathering:
        try:
            if not fsdp1.is_inside(model):
                return model.state_dict()
        except CollectiveRefused:
            pass
        _gathering.add(model)
    extras = {name: module.get_extra_state() for name, module in _with_extra_state(model).items()}
    return LocalState({name: tensor.detach() for name, tensor in _tensors(model).items()} | extras)


def _restore_module(model: torch.nn.Module, state: Any) -> None:
    if not isinstance(state, LocalState):
        model.load_state_dict(state)
        return
    _gathering.add(model)
    own, extras = _tensors(model), _with_extra_state(model)
    for name in state.keys() ^ {*own, *extras}:
        raise Refusal(f"only one of the two processes has {name}; build the whole model during set-up")
    for name, tensor in own.items():
        overwrite(tensor, state[name])
    for name, module in extras.items():
        module.set_extra_state(state[name])


@contextmanager
def _trusting_extra_state() -> Iterator[None]:
    """Transformer Engine unpickles its FP8 state only if told to. This is the job's own, from a snapshot.

    A value that the user has given to the variable stands.
    """
    if "transformer_engine" not in sys.modules or _TRUSTS_EXTRA_STATE in os.environ:
        yield
        return
    os.environ[_TRUSTS_EXTRA_STATE] = "1"
    try:
        yield
    finally:
        del os.environ[_TRUSTS_EXTRA_STATE]


def _tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return dict([*model.named_parameters(), *model.named_buffers()])


def _with_extra_state(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    return {f"{name}._extra_state": module for name, module in modules.with_extra_state(model).items()}
