"""The process-wide random generators: Python, NumPy, torch and CUDA."""

import random
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from torchpass_hpc.state.digest import digest

GeneratorStates = dict[str, Any]


def capture() -> GeneratorStates:
    states: GeneratorStates = {"random": random.getstate(), "torch": torch.get_rng_state()}
    if "numpy.random" in sys.modules:
        states["numpy"] = sys.modules["numpy.random"].get_state(legacy=False)
    if torch.cuda.is_initialized():
        states["cuda"] = torch.cuda.get_rng_state_all()  # The script's GPU need not be the current one.
    return states


def restore(states: GeneratorStates) -> None:
    random.setstate(states["random"])
    torch.set_rng_state(states["torch"])
    if "numpy" in states:
        import numpy.random

        numpy.random.set_state(states["numpy"])
    if "cuda" in states:
        torch.cuda.set_rng_state_all(states["cuda"][: torch.cuda.device_count()])


def checksum(state: Any) -> str:
    """Of one of the states that `capture` returns."""
    return str(zlib.crc32(repr(state if isinstance(state, tuple) else digest(state)).encode()))


@contextmanager
def preserved() -> Iterator[None]:
    """Hide the body's draws from the script."""
    states = capture()
    try:
        yield
    finally:
        restore(states)
