"""What is known about types: which are plain values, and which belong to a process, not to the training."""

import datetime
import decimal
import fractions
import functools
import pathlib
import re
import struct
import sys
import uuid
from collections.abc import Callable, Iterable
from types import CodeType, FunctionType
from typing import Any, TypeVar

import torch

from torchpass_hpc.source.user_code import is_own_module

Answer = TypeVar("Answer")

ATOMS: set[type] = {
    *(type(None), bool, float, complex, str, bytes, range, type(...), re.Pattern, uuid.UUID),
    *(decimal.Decimal, fractions.Fraction, pathlib.PosixPath, pathlib.PurePosixPath),
    *(datetime.datetime, datetime.date, datetime.time, datetime.timedelta, datetime.timezone),
    *(torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format),
}
"""`int` is not among them, since a large one may be an object's address."""

LEAST_ADDRESS = 1 << 40

# Output, coordination, compilers and read-only data. Each process keeps its own, and nobody looks inside.
_PROCESS_LOCAL = """
    logging loguru warnings threading _thread.lock _thread.RLock socket subprocess signal tempfile sqlite3
    concurrent.futures.thread concurrent.futures.process multiprocessing.synchronize multiprocessing.context
    multiprocessing.pool.Pool _multiprocessing
    multiprocessing.process psutil filelock os._Environ csv.DictWriter _csv.writer
    argparse._ActionsContainer argparse.Action contextlib._ typing types.GenericAlias types.UnionType inspect
    _abc __future__ _frozen_importlib dataclasses _struct ctypes.CDLL _ctypes.CFuncPtr random.SystemRandom
    _contextvars _lsprof tqdm rich matplotlib click typer pynvml triton
    tensorboard tensorboardX wandb mlflow comet_ml neptune clearml aim swanlab
    tokenizers tiktoken sentencepiece transformers.tokenization pyarrow h5py lmdb
    safetensors builtins.safe_open
    datasets.arrow_dataset datasets.table datasets.info datasets.features
    torch._ torch.Stream torch.Event torch.Script torch.jit torch.fx torch.library torch.cuda.streams
    torch.cuda.graphs torch.profiler torch.autograd.profiler torch.utils.tensorboard torch.utils.hooks
    torch.distributed torchpass_hpc.comms torchpass_hpc.loop.runtime torchpass_hpc.transparent.loops
    torchpass_hpc.setup
""".split()  # noqa: SIM905
_NOT_PROCESS_LOCAL = (
    *("torch.distributed.optim", "torch.distributed.algorithms", "torch.distributed.elastic.utils.data"),
    *("torch.distributed.fsdp.sharded_grad_scaler", "torch._C.Generator"),
)
# Their insides are native, but a pickle holds all of them.
_PICKLED = (
    "pandas",
    "polars",
    "scipy.sparse",
    "PIL",
    "omegaconf",
    "torch.distributed.tensor.placement_types",
)

CACHE = "cache"
"""The `data` of a node for a function with an `lru_cache`."""

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_POINTER = struct.calcsize("P")


def per_type(function: Callable[[type], Answer]) -> Callable[[Any], Answer]:
    return functools.cache(function)


def mark_process_local(*prefixes: str) -> None:
    """Each process keeps its own objects of the classes whose full names begin so."""
    _PROCESS_LOCAL.extend(prefixes)


def process_local_count() -> int:
    return len(_PROCESS_LOCAL)


def module_of(named: Any) -> str:
    """Of a class or function. Empty where `__module__` is None, or a descriptor as in Cython's own types."""
    module = getattr(named, "__module__", None)
    return module if isinstance(module, str) else ""


def full_name(named: Any) -> str:
    return f"{getattr(named, '__module__', None)}.{getattr(named, '__qualname__', '')}"


def is_process_local_name(name: str) -> bool:
    """A package's name must match whole, so that `aim` is not `aiming`."""
    if name.startswith(_NOT_PROCESS_LOCAL) or is_own_module(name.partition(".")[0]):
        return False
    return name.startswith(_prefixes(len(_PROCESS_LOCAL)))


@functools.cache
def _prefixes(count: int) -> tuple[str, ...]:
    return tuple(each if "." in each else each + "." for each in _PROCESS_LOCAL[:count])


def process_local_packages() -> list[str]:
    return [each for each in _PROCESS_LOCAL if "." not in each]


@per_type
def is_process_local(kind: type) -> bool:
    """A class of the script's is so only by inheritance, and a mixin does not make it so."""
    if full_name(kind).startswith(_NOT_PROCESS_LOCAL):
        return False
    if is_process_local_name(full_name(kind)) and not is_own_module(kind.__module__):
        return True
    bases = (base for base in kind.__bases__ if base.__module__ != "typing" and not _is_mixin(base))
    return any(map(is_process_local, bases))


def is_pickled(kind: type) -> bool:
    return module_of(kind).startswith(_PICKLED)


def is_scalar(value: object) -> bool:
    return type(value) in ATOMS or type(value) is int


def are_scalars(values: Iterable[object]) -> bool:
    return set(map(type, values)) - {int} <= ATOMS


def is_numeric_array(thing: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return bool(numpy and issubclass(type(thing), numpy.ndarray) and not thing.dtype.hasobject)


def is_atom(kind: type) -> bool:
    """For types that are not in `ATOMS` yet."""
    numpy = sys.modules.get("numpy")
    return bool(numpy and issubclass(kind, numpy.number | numpy.bool_ | numpy.str_ | numpy.dtype))


@per_type
def names_in_libraries(kind: type) -> frozenset[str]:
    """The names that the code around its base classes uses, where those are not the script's."""
    bases = (module_of(base) for base in kind.__mro__ if base is not torch.nn.Module)
    return frozenset().union(*(_names_in_package(each) for each in bases if not is_own_module(each)))


@functools.cache
def _names_in_package(module: str) -> frozenset[str]:
    """Of that module and those beside it, unless they are a whole library."""
    package = module.rpartition(".")[0]
    beside = [name for name in list(sys.modules) if "." in package and name.startswith(f"{package}.")]
    waiting = [each for name in {module, *beside} for each in _members(sys.modules.get(name))]
    waiting += [each for kind in waiting if issubclass(type(kind), type) for each in _members(kind)]
    names: set[str] = set()
    for each in waiting:
        if type(each) is CodeType:
            names.update(each.co_names, (text for text in each.co_consts if type(text) is str))
            waiting += (inner for inner in each.co_consts if type(inner) is CodeType)
        elif type(each) is FunctionType:
            waiting += (each.__code__, vars(each).get("__wrapped__"))
        elif type(each) is property:
            waiting += (each.fget, each.fset)
        elif type(each) is functools.cached_property:
            names.add(str(each.attrname))
    return frozenset(names)


def _members(namespace: object) -> list[Any]:
    return list(getattr(namespace, "__dict__", {}).values())


@per_type
def native_base(kind: type) -> Any:
    """The nearest class that is written in C."""
    return next(base for base in kind.__mro__ if _is_native(base))


@per_type
def slots_of(kind: type) -> dict[str, Any]:
    return {
        name: member
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if type(member).__name__ == "member_descriptor"
    }


def _is_mixin(base: type) -> bool:
    return module_of(base).startswith(
        ("torch.distributed.checkpoint", "torch.distributed.algorithms", "contextlib")
    )


def _is_native(kind: type) -> bool:
    if not kind.__flags__ & _HEAP_TYPE or kind.__flags__ & _IMMUTABLE_TYPE:
        return True
    if type(vars(kind).get("__new__")).__name__ == "builtin_function_or_method":
        return True
    room = _POINTER * (2 + len(slots_of(kind)))
    return kind.__base__ is not None and kind.__basicsize__ > kind.__base__.__basicsize__ + room
