"""A rank's state under the names that its script uses, for `torchpass verify` to compare between runs.

It does not go by the snapshot's graph, which has much that a library keeps for itself.
"""

import argparse
import sys
from collections import deque
from collections.abc import Iterator
from itertools import islice
from types import FrameType, SimpleNamespace
from typing import Any

import torch
from torch.utils.data import Dataset, Sampler
from xxhash import xxh3_64_hexdigest

from torchpass_hpc import refusal
from torchpass_hpc.search.codecs.variables import Scope
from torchpass_hpc.search.graph.nodes import is_special
from torchpass_hpc.search.graph.process_local import ProcessFacts
from torchpass_hpc.setup.descriptors import Descriptor
from torchpass_hpc.source.user_code import is_own_module
from torchpass_hpc.values import digest, rng, samples, tensors
from torchpass_hpc.wire.rehearsal import RANDOM_STATE

_MOST_ITEMS, _LAST_ITEMS = 512, 32
_MOST_VALUES = 20_000
"""Of one variable. Weights beyond that are found through their models."""
_DEEPEST = 32
_LONGEST_TEXT = 60
_LARGEST_READ = 256 << 20
_GENERATORS = {"random": "Python", "numpy": "NumPy", "torch": "torch", "cuda": "CUDA"}
_PLAIN_BASES = ("builtins", "abc", "typing")


class NamedState:
    """One look at the state. Each object is listed once, under the first name that leads to it."""

    def __init__(self, facts: ProcessFacts) -> None:
        self.trained: dict[str, torch.Tensor] = {}
        """The models' parameters and buffers, and the optimizers' state."""
        self.variables: dict[str, str] = {}
        self.temporaries: dict[str, str] = {}
        """What the script will not read again, and a restore need not bring back."""
        self._facts = facts
        self._left = refusal.names_to_leave()
        self._seen: dict[int, Any] = {}
        self._trained_ids: set[int] = set()

    def read(self, scopes: list[Scope], unnamed: dict[str, Any]) -> None:
        """`unnamed` are the models and optimizers, of which a framework may hold the only reference."""
        live, dead = dict[str, tuple[str, Any]](), dict[str, tuple[str, Any]]()
        for scope in scopes:
            for name, value in scope.read().items():
                if not (is_special(name) or name in self._left):
                    (dead if name in scope.dead else live)[_prefix(scope) + name] = name, value
        for path in sorted(live):
            self.variables.update(islice(self._values(path, *live[path]), _MOST_VALUES))
        for path, value in unnamed.items():
            self.variables.update(self._values(path, "", value))
        trained, self.trained = self.trained, {}
        for path in dead:
            self.temporaries.update(islice(self._values(path, *dead[path]), _LAST_ITEMS))
        self.trained = trained
        for name, state in rng.capture().items():
            if name in _GENERATORS:
                self.variables[_GENERATORS[name] + RANDOM_STATE] = rng.checksum(state)

    def _values(self, path: str, key: object, value: Any, depth: int = 0) -> Iterator[tuple[str, str]]:
        kind = type(value)  # A proxy may answer isinstance by running code.
        if value is None or issubclass(kind, bool | int | float | str):
            # A pid, a host, a port or a descriptor is each process's own.
            if kind is not Descriptor and not self._facts.facts_in(key, value):
                yield path, _short(repr(value))
            return
        if id(value) in self._seen or depth > _DEEPEST:
            return
        self._seen[id(value)] = value
        if text := _text_of(value):
            yield path, text
        for name, tensor in _trained_in(value):
            if id(tensor) not in self._trained_ids:
                self._trained_ids.add(id(tensor))
                self._seen[id(tensor)] = self.trained[path + name] = tensor
        for label, inner_key, inner in _members(value):
            if inner_key not in self._left:
                yield from self._values(path + label, inner_key, inner, depth + 1)


def checksum(tensor: torch.Tensor) -> str:
    if type(tensor) is torch.Tensor and tensors.is_strided(tensor) and tensors.has_memory(tensor):
        if tensor.numel() == 1:
            return repr(tensor.item())
        if tensor.is_cpu and tensor.nbytes > _LARGEST_READ:  # A data set, most likely.
            return f"checksum {samples.of_tensor(tensor):016x}"
    # Sharded training frees the memory under a tensor, and keeps its shape.
    parts = [each for _, each in digest.leaves(tensor) if tensors.has_memory(each)]
    return _hashed(repr(digest.digest(parts, tensors_only=True)))


def _prefix(scope: Scope) -> str:
    if isinstance(scope.holder, FrameType):
        return f"{scope.holder.f_code.co_name}(): "
    return "" if scope.holder.__name__ == "__main__" else f"{scope.holder.__name__}."


def _hashed(text: str) -> str:
    return f"checksum {xxh3_64_hexdigest(text.encode(errors='replace'))}"


def _short(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else _hashed(text)


def _text_of(value: Any) -> str:
    kind, numpy = type(value), sys.modules.get("numpy")
    if issubclass(kind, torch.Tensor):
        return checksum(value)
    if issubclass(kind, rng.rng_types()):
        return f"checksum {rng.checksum(rng.state_of(value))}"
    if numpy and issubclass(kind, numpy.number):
        return repr(value.item())
    if numpy and kind is numpy.ndarray and not value.dtype.hasobject:
        is_large = value.nbytes > _LARGEST_READ
        return _hashed(str(samples.of_array(value) if is_large else digest.checksum(value)))
    if issubclass(kind, list | deque | dict | set):
        return f"{len(value)} items"
    return ""


def _trained_in(value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    if issubclass(type(value), torch.nn.Module):
        for name, tensor in (*value.named_parameters(recurse=False), *value.named_buffers(recurse=False)):
            yield f".{name}", tensor
    elif issubclass(type(value), torch.optim.Optimizer) and "state" in vars(value):
        parameters = (each for group in value.param_groups for each in group["params"])
        for number, parameter in enumerate(parameters):
            for name, tensor in value.state.get(parameter, {}).items():
                if isinstance(tensor, torch.Tensor):
                    yield f".state[{number}][{name!r}]", tensor


def _members(value: Any) -> Iterator[tuple[str, object, Any]]:
    """Each with the text that leads to it, and its name or key."""
    kind = type(value)
    if issubclass(kind, dict):
        for number, (key, inner) in _some(list(dict.items(value))):
            name = key if type(key) is str else number  # Another key may be an address.
            yield f"[{name!r}]", name, inner
    elif issubclass(kind, list | tuple | deque):
        for number, inner in _some(list(value) if issubclass(kind, deque) else value):
            yield f"[{number}]", number, inner
    elif issubclass(kind, torch.optim.Optimizer):
        for number, group in enumerate(vars(value).get("param_groups", ())):
            yield f".param_groups[{number}]['lr']", "lr", group.get("lr")
    elif issubclass(kind, torch.optim.lr_scheduler.LRScheduler):
        yield ".last_epoch", "last_epoch", vars(value).get("last_epoch")
    elif not issubclass(kind, Dataset | Sampler | type):  # A loader reads ahead, by no fixed amount.
        if issubclass(kind, torch.nn.Module):
            yield from ((f".{name}", name, inner) for name, inner in value.named_children())
        if is_own_module(kind.__module__) or kind in (SimpleNamespace, argparse.Namespace):
            bases = (each.__module__ for each in kind.__mro__)
            has_library_part = any(each not in _PLAIN_BASES and not is_own_module(each) for each in bases)
            for name, inner in sorted(getattr(value, "__dict__", {}).items()):
                if not (has_library_part and name.startswith("_")):
                    yield f".{name}", name, inner


def _some(items: Any) -> Iterator[tuple[int, Any]]:
    first = len(items) - _LAST_ITEMS if len(items) > _MOST_ITEMS else 0
    return enumerate(items[first:], first)
