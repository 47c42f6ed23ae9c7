"""Settings of the whole process that a script may change: torch's, its directory and its environment."""

import os
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch

from torchpass_hpc.transparent.graph.own_values import OwnValues

Switch = tuple[Callable[[], Any], Callable[[Any], object]]

_OF_THE_GENERATION = ("MASTER_ADDR", "MASTER_PORT")
_PRECISIONS = (
    *("backends", "backends.cudnn", "backends.cuda.matmul", "backends.cudnn.conv", "backends.cudnn.rnn"),
    *("backends.mkldnn.matmul", "backends.mkldnn.conv", "backends.mkldnn.rnn"),
)
_UNCLEAR = "unclear"
_DIRECTORY = "working directory"


def _attribute(holder: object, name: str) -> Switch:
    return (lambda: getattr(holder, name)), (lambda value: setattr(holder, name, value))


def _older(read: Callable[[], Any], write: Callable[[Any], object]) -> Switch:
    """torch will not read one of its older settings while a newer one contradicts it."""

    def read_if_clear() -> Any:
        try:
            return read()
        except RuntimeError:
            return _UNCLEAR

    return read_if_clear, lambda value: value == _UNCLEAR or write(value)


# Setting one may change those below it.
_OF_TORCH: dict[str, Switch] = {
    "gradients": (torch.is_grad_enabled, torch.set_grad_enabled),
    "default dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "number of threads": (torch.get_num_threads, torch.set_num_threads),
    "deterministic algorithms": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    "cuDNN": _attribute(torch.backends.cudnn, "enabled"),
    "oneDNN": _attribute(torch.backends.mkldnn, "enabled"),
    **{
        f"{kernel} attention": (
            getattr(torch.backends.cuda, f"{kernel}_sdp_enabled"),
            getattr(torch.backends.cuda, f"enable_{kernel}_sdp"),
        )
        for kernel in ("flash", "mem_efficient", "math", "cudnn")
    },
    "cuDNN benchmark": _attribute(torch.backends.cudnn, "benchmark"),
    "cuDNN determinism": _attribute(torch.backends.cudnn, "deterministic"),
    "float32 matmul": _older(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    "cuDNN TF32": _older(*_attribute(torch.backends.cudnn, "allow_tf32")),
    **{f"{path} precision": _attribute(attrgetter(path)(torch), "fp32_precision") for path in _PRECISIONS},
}


class Switches:
    def __init__(self, started_in: str) -> None:
        self._from_setup = _read()
        self._home = started_in or _directory()
        """The directory that this process is in unless the job is in another."""

    def end_setup(self) -> None:
        self._from_setup = _read()
        if OwnValues().facts_in(None, _directory()):
            self._home = _directory()

    def changes(self) -> dict[str, Any]:
        """Since the set-up. None stands for a variable that has been removed."""
        now = _read()
        names = () if now == self._from_setup else sorted(now.keys() | self._from_setup.keys())
        changes = {name: now.get(name) for name in names if now.get(name) != self._from_setup.get(name)}
        return changes if _directory() == self._home else changes | {_DIRECTORY: _directory()}

    def apply(self, changes: dict[str, Any]) -> None:
        wanted = self._from_setup | changes
        if (directory := changes.get(_DIRECTORY, self._home)) not in (_directory(), ""):
            os.chdir(directory)
        for name, (read, write) in _OF_TORCH.items():
            if read() != wanted[name]:
                write(wanted[name])
        for name in (self.changes().keys() | changes.keys()) - _OF_TORCH.keys() - {_DIRECTORY}:
            if (value := wanted.get(name)) is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _directory() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return ""


def _read() -> dict[str, Any]:
    variables = {name: value for name, value in os.environ.items() if name not in _OF_THE_GENERATION}
    return variables | {name: read() for name, (read, _) in _OF_TORCH.items()}
