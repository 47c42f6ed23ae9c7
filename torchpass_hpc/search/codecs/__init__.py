"""A codec for each type of object: how it is encoded as a node, and brought back."""

import enum
import functools
import io
import sys
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from concurrent.futures import Future
from contextvars import ContextVar

import torch

from torchpass_hpc.catalog import kinds
from torchpass_hpc.search.codecs import arrays, code, data_sets, files, models, natives, objects, variables
from torchpass_hpc.search.codecs.base import Codec, Exempt, Refused, Skipped, Unsaved
from torchpass_hpc.search.iterators import ResumableIterator
from torchpass_hpc.setup.descriptors import Descriptor
from torchpass_hpc.source.user_code import is_own_module
from torchpass_hpc.values.rng import rng_types

NAMED: dict[str, Codec] = {
    "left": Skipped(),
    "exempt": Exempt(),
    "object": objects.Plain(),
    "mixed": objects.Mixed(),
    "handle": models.Handle(),
    **dict.fromkeys(("list", "dict", "set", "tuple", "deque"), objects.Container()),
    "constant": objects.Constant(),
    "element": objects.Element(),
    "number": objects.Number(),
    "model": models.Model(),
    **dict.fromkeys(("tensor", "hollow", "whole", "gathered"), arrays.TensorOrGathered()),
    **dict.fromkeys(("array", "slice", "mapped"), arrays.Array()),
    "draws": arrays.Rng(),
    "named": code.Named(),
    "function": code.Function(),
    "cell": code.Cell(),
    "class": code.Class(),
    "method": code.Method(),
    "partial": code.Partial(),
    "member": code.Member(),
    "weakref": code.WeakReference(),
    "own": natives.ProcessLocal(),
    "table": data_sets.Table(),
    "file": files.File(),
    "descriptor": files.RawDescriptor(),
    "future": natives.EndedFuture(),
    "pickled": natives.Pickled(),
    **dict.fromkeys(("reduced", "buffer"), natives.Native()),
    "roots": variables.Root(),
    **dict.fromkeys(("scope", "module"), variables.Variables()),
    "generator": variables.Generator(),
    "reading": variables.DataIterator(),
}
"""By the names that nodes give them, which are part of the stored format."""

_BY_BASE: list[tuple[type | tuple[type, ...], str]] = [
    (variables.Roots, "roots"),
    (variables.Scope, "scope"),
    (ResumableIterator, "reading"),
    (torch.Tensor, "tensor"),
    (torch.nn.Module, "model"),
    (type, "class"),
    (enum.Enum, "member"),
    (types.FunctionType, "function"),
    ((types.CellType, ContextVar), "cell"),
    ((types.MethodType, types.BuiltinFunctionType, types.MethodWrapperType), "method"),
    ((types.ModuleType, types.MethodDescriptorType, types.WrapperDescriptorType), "named"),
    (types.GeneratorType, "generator"),
    (functools.partial, "partial"),
    ((weakref.ref, *weakref.ProxyTypes), "weakref"),
    (torch.utils.hooks.RemovableHandle, "handle"),
    (Future, "future"),
    ((io.StringIO, io.BytesIO), "reduced"),
    (Descriptor, "descriptor"),
    (io.IOBase, "file"),
]
_WRAPPERS = (staticmethod, classmethod, property, functools.cached_property, type(functools.cache(int)))
_CONTAINERS = (list, dict, set, frozenset, tuple, deque, OrderedDict, defaultdict)
# Another thread or process changes these, at a time of its own.
_SHARED = ("queue", "_queue", "multiprocessing", "asyncio")


@kinds.per_type
def codec_of(kind: type) -> Codec | None:
    """None for a plain value."""
    if kind is int:
        return NAMED["number"]
    if kind is Unsaved:
        return Refused()
    if kinds.is_atom(kind):
        kinds.ATOMS.add(kind)
        return None
    for base, name in _BY_BASE:
        if issubclass(kind, base) and not (name == "file" and kinds.is_process_local(kind)):
            return NAMED[name]
    if issubclass(kind, _WRAPPERS):
        return code.Wrapper()
    if is_own_module(kind.__module__) and kinds.is_process_local(kind):
        return NAMED["mixed"]
    if issubclass(kind, getattr(sys.modules.get("datasets.table"), "Table", ())):
        return NAMED["table"]
    if kinds.is_pickled(kind):
        return NAMED["pickled"]
    if (
        kinds.is_process_local(kind)
        or kind.__name__ == "ufunc"
        or issubclass(kind, torch.autograd.graph.Node)
    ):
        return NAMED["own"]
    if issubclass(kind, rng_types()):
        return NAMED["draws"]
    if issubclass(kind, getattr(sys.modules.get("numpy"), "ndarray", ())):
        return NAMED["array"]
    if any(
        kinds.module_of(base).partition(".")[0] in _SHARED and "sharedctypes" not in kinds.module_of(base)
        for base in kind.__mro__
    ):
        return natives.Opaque()
    base = kinds.native_base(kind)
    if base in _CONTAINERS:
        return NAMED["list"]
    return NAMED["object" if base in (object, types.SimpleNamespace, threading.local) else "reduced"]
