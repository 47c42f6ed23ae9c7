"""Settings of the whole process that a script may change: such as torch's, and its environment."""

import decimal
import functools
import importlib
import os
import sys
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from operator import attrgetter
from typing import Any

import torch
from torch.utils import _config_module

from torchpass_hpc.catalog import kinds
from torchpass_hpc.search.environment import Environment
from torchpass_hpc.search.graph.process_local import ProcessFacts

Setting = tuple[Callable[[], Any], Callable[[Any], object]]

_OF_THE_GENERATION = ("MASTER_ADDR", "MASTER_PORT")
_PRECISIONS = (
    *("backends", "backends.cudnn", "backends.cuda.matmul", "backends.cudnn.conv", "backends.cudnn.rnn"),
    *("backends.mkldnn.matmul", "backends.mkldnn.conv", "backends.mkldnn.rnn"),
)
_UNCLEAR = "unclear"
_DIRECTORY = "working directory"
_HAS_LATER = "later switches"
_CONFIG = "="
"""Between a module and a setting of its. No variable of the environment has it in its name."""
_CONFIGS = (
    *("torch.compiler.config", "torch._dynamo.config", "torch._inductor.config", "torch._functorch.config"),
    "torch.fx.experimental._config",
)
_MATMUL_FLAGS = (
    *("allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction"),
    "allow_fp16_accumulation",
)


def _attribute(holder: object, name: str) -> Setting:
    return (lambda: getattr(holder, name)), (lambda value: setattr(holder, name, value))


def _older(read: Callable[[], Any], write: Callable[[Any], object]) -> Setting:
    """torch will not read one of its older settings while a newer one contradicts it."""

    def read_if_clear() -> Any:
        try:
            return read()
        except RuntimeError:
            return _UNCLEAR

    return read_if_clear, lambda value: value == _UNCLEAR or write(value)


def _library(prefer: Callable[..., Any]) -> Setting:
    return (lambda: prefer().name.lower()), prefer


def _of_decimal(name: str) -> Setting:
    return (lambda: getattr(decimal.getcontext(), name)), (
        lambda value: setattr(decimal.getcontext(), name, value)
    )


def _flushes_denormals() -> bool:
    """torch has no way to ask, but the setting is the processor's."""
    return sys.float_info.min / 2 == 0


def _numpy_errors() -> tuple[tuple[str, str], ...]:
    return tuple(sys.modules["numpy"].geterr().items()) if "numpy" in sys.modules else ()


def _of_autocast(device: str) -> dict[str, Setting]:
    return {
        f"{device} autocast": (
            functools.partial(torch.is_autocast_enabled, device),
            functools.partial(torch.set_autocast_enabled, device),
        ),
        f"{device} autocast dtype": (
            functools.partial(torch.get_autocast_dtype, device),
            functools.partial(torch.set_autocast_dtype, device),
        ),
    }


# Setting one may change those below it.
_SETTINGS: dict[str, Setting] = {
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
_LATER: dict[str, Setting] = {
    **{f"matmul {name}": _attribute(torch.backends.cuda.matmul, name) for name in _MATMUL_FLAGS},
    **_of_autocast("cpu"),
    **_of_autocast("cuda"),
    "oneDNN determinism": _attribute(torch.backends.mkldnn, "deterministic"),
    "filling of new memory": _attribute(torch.utils.deterministic, "fill_uninitialized_memory"),
    "default device": (
        torch.get_default_device,
        lambda device: torch.set_default_device(None if device.type == "cpu" else device),
    ),
    "flushing of denormals": (_flushes_denormals, torch.set_flush_denormal),
    "anomaly detection": (
        lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        lambda both: torch.set_anomaly_enabled(*both),
    ),
    "NumPy's errors": (
        _numpy_errors,
        lambda kept: kept and importlib.import_module("numpy").seterr(**dict(kept)),
    ),
    "autocast's cache": (torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
    "quantized engine": _attribute(torch.backends.quantized, "engine"),
    "half reductions in attention": (
        torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed,
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp,
    ),
    "BLAS library": _library(torch.backends.cuda.preferred_blas_library),
    "linear algebra library": _library(torch.backends.cuda.preferred_linalg_library),
    "recursion limit": (sys.getrecursionlimit, sys.setrecursionlimit),
    "decimal precision": _of_decimal("prec"),
    "decimal rounding": _of_decimal("rounding"),
}
"""The first release's snapshots say nothing of these, nor of `_CONFIGS`, which then stay as they are."""
_SETTINGS |= _LATER


class ProcessSettings:
    """Remembers them as of the end of the set-up, and saves what has changed since."""

    def __init__(self, started_in: str) -> None:
        self._configs = _Configs()
        self._environment, self._from_setup = Environment(), self._read()
        self._home = started_in or _directory()
        """The directory that this process is in unless the job is in another."""

    def end_setup(self) -> None:
        self._environment, self._from_setup = Environment(), self._read()
        if ProcessFacts().facts_in(None, _directory()):
            self._home = _directory()

    def changes(self) -> dict[str, Any]:
        """Since the set-up. None stands for a variable that has been removed."""
        now = self._read()
        names = () if now == self._from_setup else sorted(now.keys() | self._from_setup.keys())
        changes = {name: now.get(name) for name in names if now.get(name) != self._from_setup.get(name)}
        if exported := self._environment.changes():
            changes |= {name: value for name, value in exported.items() if name not in _OF_THE_GENERATION}
            changes = dict(sorted(changes.items()))
        changes[_HAS_LATER] = True
        return changes if _directory() == self._home else changes | {_DIRECTORY: _directory()}

    def apply(self, changes: dict[str, Any]) -> None:
        wanted: dict[str, Any] = self._environment.first | self._from_setup | changes
        if _HAS_LATER not in changes:
            wanted |= {
                name: value for name, value in self._read().items() if name in _LATER or _CONFIG in name
            }
        if (directory := changes.get(_DIRECTORY, self._home)) not in (_directory(), ""):
            os.chdir(directory)
        for name, (read, write) in _SETTINGS.items():
            if read() != wanted[name]:
                write(wanted[name])
        for name in (self.changes().keys() | changes.keys()) - _SETTINGS.keys() - {_DIRECTORY, _HAS_LATER}:
            if _CONFIG in name:
                module, setting = name.split(_CONFIG)
                (value,) = wanted.get(name) or (_config_module._UNSET_SENTINEL,)
                setattr(importlib.import_module(module), setting, value)
            elif (value := wanted.get(name)) is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    def _read(self) -> dict[str, Any]:
        return self._configs.read() | {name: read() for name, (read, _) in _SETTINGS.items()}


def _directory() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return ""


class _Configs:
    """The plain settings of torch.compile that have been given a value. There are about a thousand."""

    def __init__(self) -> None:
        self._sizes: list[int] = []
        self._entries: dict[str, Any] = {}
        self._names: dict[ContextVar[Any], str] = {}
        """Where torch keeps each in a context variable. The context has only those that have been set."""

    def read(self) -> dict[str, tuple[Any]]:
        tables = [getattr(sys.modules.get(module), "_config", {}) for module in _CONFIGS]
        if (sizes := list(map(len, tables))) != self._sizes:
            self._sizes, self._entries, self._names = sizes, {}, {}
            for module, table in zip(_CONFIGS, tables, strict=True):
                for name, entry in table.items():
                    if type(entry.user_override) is ContextVar:
                        self._names[entry.user_override] = f"{module}{_CONFIG}{name}"
                    else:
                        self._entries[f"{module}{_CONFIG}{name}"] = entry
        given = [(self._names[each], value) for each, value in copy_context().items() if each in self._names]
        unset = _config_module._UNSET_SENTINEL
        given += [
            (name, each.user_override)
            for name, each in self._entries.items()
            if each.user_override is not unset
        ]
        return {name: (value,) for name, value in given if value is not unset and kinds.is_scalar(value)}
