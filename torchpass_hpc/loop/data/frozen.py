"""Generators and plain values as bytes, which compare, stay unchanged and cross processes cheaply."""

import ctypes
import io
import pickle
import random
import sys
from collections import deque
from pathlib import PurePath
from typing import Any, NamedTuple

import torch

from torchpass_hpc.state import generators
from torchpass_hpc.stored import stored_as

PLAIN_LIMIT = 32 << 20
_ALL_GPUS = "all GPUs"


@stored_as("rng_state")
class Draws(NamedTuple):
    """The state of one generator."""

    kind: str
    data: bytes


def generator_types() -> tuple[type, ...]:
    numpy = sys.modules.get("numpy.random")
    return (torch.Generator, random.Random, *((numpy.Generator, numpy.RandomState) if numpy else ()))


def freeze_draws(kind: str, state: Any) -> Draws:
    if isinstance(state, list):  # One for each GPU. Equal tensors do not give equal pickles.
        return Draws(_ALL_GPUS, pickle.dumps([_tensor_bytes(each) for each in state]))
    return Draws(kind, _tensor_bytes(state) if isinstance(state, torch.Tensor) else pickle.dumps(state))


def thaw_draws(draws: Draws) -> Any:
    if draws.kind == _ALL_GPUS:
        return [torch.frombuffer(bytearray(each), dtype=torch.uint8) for each in pickle.loads(draws.data)]
    if draws.kind in ("random", "numpy", "numpy.Generator", generators.UNSEEDED):
        return pickle.loads(draws.data)
    return torch.frombuffer(bytearray(draws.data), dtype=torch.uint8)


def freeze_generator(generator: Any) -> Draws:
    if isinstance(generator, torch.Generator):
        return freeze_draws(str(generator.device), generator.get_state())
    if isinstance(generator, random.Random):
        return freeze_draws("random", generators.state_of(generator))
    if hasattr(generator, "bit_generator"):
        return freeze_draws("numpy.Generator", generators.state_of(generator))
    return freeze_draws("numpy", generator.get_state(legacy=False))


def set_generator(generator: Any, draws: Draws) -> None:
    generators.set_state(generator, thaw_draws(draws))


def new_generator(draws: Draws) -> Any:
    generator: Any
    if draws.kind == "random":
        generator = random.Random() if thaw_draws(draws) else random.SystemRandom()
    elif draws.kind.startswith("numpy"):
        import numpy.random

        bits = getattr(numpy.random, thaw_draws(draws)["bit_generator"])()
        generator = numpy.random.RandomState(bits) if draws.kind == "numpy" else numpy.random.Generator(bits)
    else:
        generator = torch.Generator(draws.kind)
    set_generator(generator, draws)
    return generator


def freeze_plain(value: object) -> bytes | None:
    """None unless the value is made only of numbers, text, containers and arrays, and fits the limit."""
    sink = _LimitedSink()
    pickler = _PlainPickler(sink, protocol=4)
    pickler.fast = True  # without the memo, equal values give equal bytes
    try:
        pickler.dump(value)
    except (pickle.PicklingError, AttributeError, RuntimeError, ValueError):
        return None
    return sink.getvalue()


class _LimitedSink(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + len(data) > PLAIN_LIMIT:
            raise pickle.PicklingError("too large")
        return super().write(data)


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is torch.Tensor and value.is_cpu and not value.requires_grad and value.nbytes <= PLAIN_LIMIT:
            return _tensor, (_tensor_bytes(value), value.dtype, tuple(value.shape))
        if isinstance(value, type | torch.dtype | range | deque | dict | PurePath) or value is _tensor:
            return NotImplemented
        numpy = sys.modules.get("numpy")
        if numpy and (kind is numpy.ndarray or isinstance(value, numpy.generic | numpy.dtype)):
            if getattr(value, "nbytes", 0) <= PLAIN_LIMIT:
                return NotImplemented
        elif callable(value) and getattr(value, "__name__", "") in ("_reconstruct", "scalar"):
            return NotImplemented  # how NumPy rebuilds the above
        raise pickle.PicklingError("not plain")


def _tensor_bytes(tensor: torch.Tensor) -> bytes:
    dense = tensor.contiguous()
    return ctypes.string_at(dense.data_ptr(), dense.nbytes)


@stored_as("plain_tensor")
def _tensor(data: bytes, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    if not data:
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(bytearray(data), dtype=dtype).reshape(shape).clone()
