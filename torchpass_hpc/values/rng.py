"""The state of random generators: the global ones of Python, NumPy, torch, CUDA and C, and any other."""

import pickle
import random
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from torchpass_hpc.setup import process
from torchpass_hpc.stored import stored_as
from torchpass_hpc.values import native_rng
from torchpass_hpc.values.digest import digest
from torchpass_hpc.values.tensors import to_bytes

RngStates = dict[str, Any]
UNSEEDED = "unseeded"
"""Where the seeds of generators that are yet to be made come from."""
_ALL_GPUS = "all GPUs"


def capture() -> RngStates:
    states: RngStates = {"random": random.getstate(), "torch": torch.get_rng_state(), **native_rng.capture()}
    states[UNSEEDED] = process.unseeded_draws()
    if get_state := getattr(sys.modules.get("numpy.random"), "get_state", None):  # It may be half imported.
        states["numpy"] = get_state(legacy=False)
    if torch.cuda.is_initialized():
        states["cuda"] = torch.cuda.get_rng_state_all()  # The script's GPU need not be the current one.
    return states


def restore(states: RngStates) -> None:
    random.setstate(states["random"])
    torch.set_rng_state(states["torch"])
    native_rng.restore(states)
    if UNSEEDED in states:
        process.set_unseeded_draws(states[UNSEEDED])
    if "numpy" in states:
        import numpy.random

        numpy.random.set_state(states["numpy"])
    if "cuda" in states:
        _restore_cuda(states["cuda"][: torch.cuda.device_count()])


def _restore_cuda(states: list[torch.Tensor]) -> None:
    """Only those that differ: once one is set, cuDNN seeds its RNNs' dropout anew, with an extra draw."""
    present = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else None
    for device, state in enumerate(states):
        if present is None or not torch.equal(state, present[device]):
            torch.cuda.set_rng_state(state, device)


def state_of(generator: Any) -> Any:
    if isinstance(generator, random.SystemRandom):  # It has none, and raises if it is asked.
        return None
    if isinstance(generator, random.Random):
        return generator.getstate()
    if hasattr(generator, "get_state"):
        return generator.get_state()
    bits = generator.bit_generator
    seed = getattr(getattr(bits, "seed_seq", None), "state", None)  # What `spawn` goes by.
    return bits.state | ({"seed": seed} if seed else {})


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.SystemRandom):
        return
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, torch.Generator):
        if not torch.equal(state, generator.get_state()):  # As in `_restore_cuda`.
            generator.set_state(state)
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        if "seed" in state:
            _set_seed(generator.bit_generator, state["seed"])
        generator.bit_generator.state = state


def _set_seed(bits: Any, seed: dict[str, Any]) -> None:
    """NumPy has no setter. A sequence with the same origin stays, since the script may hold it too."""
    own = getattr(bits.seed_seq, "state", {})
    if all(repr(own.get(key)) == repr(seed[key]) for key in ("entropy", "spawn_key")):
        bits.seed_seq.__init__(**seed)
    else:
        bits.__init__(sys.modules["numpy.random"].SeedSequence(**seed))


def checksum(state: Any) -> str:
    """Of one of the states that `capture` returns."""
    return str(zlib.crc32(repr(state if isinstance(state, tuple) else digest(state)).encode()))


@contextmanager
def preserved(states: RngStates | None = None) -> Iterator[None]:
    """Hide the body's draws from the script. `states` are the present ones, if the caller has them."""
    states = states or capture()
    try:
        yield
    finally:
        restore(states)


def is_rng(value: Any) -> bool:
    return isinstance(value, rng_types())


@stored_as("rng_state")
class FrozenRng(NamedTuple):
    """The state of one generator."""

    kind: str
    data: bytes


def rng_types() -> tuple[type, ...]:
    numpy = sys.modules.get("numpy.random")
    return (torch.Generator, random.Random, *((numpy.Generator, numpy.RandomState) if numpy else ()))


def freeze_state(kind: str, state: Any) -> FrozenRng:
    if isinstance(state, list):  # One for each GPU. Equal tensors do not give equal pickles.
        return FrozenRng(_ALL_GPUS, pickle.dumps([to_bytes(each) for each in state]))
    return FrozenRng(kind, to_bytes(state) if isinstance(state, torch.Tensor) else pickle.dumps(state))


def thaw_state(draws: FrozenRng) -> Any:
    if draws.kind == _ALL_GPUS:
        return [torch.frombuffer(bytearray(each), dtype=torch.uint8) for each in pickle.loads(draws.data)]
    if draws.kind in ("random", "numpy", "numpy.Generator", UNSEEDED) or draws.kind.startswith(
        native_rng.PREFIX
    ):
        return pickle.loads(draws.data)
    return torch.frombuffer(bytearray(draws.data), dtype=torch.uint8)


def freeze(generator: Any) -> FrozenRng:
    if isinstance(generator, torch.Generator):
        return freeze_state(str(generator.device), generator.get_state())
    if isinstance(generator, random.Random):
        return freeze_state("random", state_of(generator))
    if hasattr(generator, "bit_generator"):
        return freeze_state("numpy.Generator", state_of(generator))
    return freeze_state("numpy", generator.get_state(legacy=False))


def set_frozen(generator: Any, draws: FrozenRng) -> None:
    set_state(generator, thaw_state(draws))


def from_frozen(draws: FrozenRng) -> Any:
    generator: Any
    if draws.kind == "random":
        generator = random.Random() if thaw_state(draws) else random.SystemRandom()
    elif draws.kind.startswith("numpy"):
        import numpy.random

        bits = getattr(numpy.random, thaw_state(draws)["bit_generator"])()
        generator = numpy.random.RandomState(bits) if draws.kind == "numpy" else numpy.random.Generator(bits)
    else:
        generator = torch.Generator(draws.kind)
    set_frozen(generator, draws)
    return generator
