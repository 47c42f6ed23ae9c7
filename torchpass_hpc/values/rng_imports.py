"""Modules that draw from a global random generator as they are imported, as `rich.style` does.

A module runs only once in a process. So a new process must import such a one before it gets the job's random
states, and a process that has imported one cannot repeat that step.
"""

import importlib
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType

import torch

from torchpass_hpc.imports import around_each_import
from torchpass_hpc.values import rng
from torchpass_hpc.values.rng import FrozenRng, freeze_state

_names: list[str] = []
_thread: int | None = None


def follow() -> None:
    """From now on, on the calling thread."""
    global _thread
    if _thread is None:
        around_each_import(_noting_draws)
    _thread = threading.get_ident()
    _names.clear()


def so_far() -> tuple[str, ...]:
    """A module comes before those that it has imported."""
    return tuple(_names)


def repeat(names: Iterable[str]) -> None:
    for name in names:
        with rng.preserved():
            importlib.import_module(name)
            if name not in _names:
                _names.append(name)


@contextmanager
def _noting_draws(module: ModuleType) -> Iterator[None]:
    # One that is reloaded, or loaded by its path, runs again whenever the script asks.
    is_followed = threading.get_ident() == _thread and getattr(module.__spec__, "_initializing", False)
    if not is_followed or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        yield
        return
    before, position = _states(), len(_names)
    yield
    if not before <= _states():
        _names.insert(position, module.__name__)


def _states() -> set[FrozenRng]:
    return {freeze_state(*each) for each in rng.capture().items() if each[0] != rng.UNSEEDED}
