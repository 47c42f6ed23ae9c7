"""For each codec whose nodes can be taken over: all that `encode` has read, as readers for a `Watch`.

A codec that comes to read more must say so here.
"""

import gc
import sys
import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, repeat
from operator import attrgetter, eq
from typing import Any

import torch
from torch.utils.data import DataLoader

from torchpass_hpc.catalog import kinds
from torchpass_hpc.search import iterators
from torchpass_hpc.search.codecs import models
from torchpass_hpc.search.graph import baseline, hooks, process_local, sets
from torchpass_hpc.search.graph.encoder import Encoder, Purpose
from torchpass_hpc.search.graph.memory import GRADIENT
from torchpass_hpc.search.graph.nodes import Node
from torchpass_hpc.search.graph.unchanged import Readers
from torchpass_hpc.search.graph.watch import Reader, is_immutable
from torchpass_hpc.source.user_code import is_own_code
from torchpass_hpc.values import dtensor, tensors
from torchpass_hpc.values.torch_internals import LAYERS, PARAMETERS

_Parts = list[tuple[Any, tuple[Reader, ...]]]


def _objects(read: Callable[[Any], Any]) -> Reader:
    return Reader(lambda things: map(read, things))


def _values(read: Callable[[Any], Any]) -> Reader:
    return Reader(lambda things: map(read, things), is_by_identity=False)


def _fields(kind: Any, *names: str) -> tuple[Reader, ...]:
    """By their descriptors, which refuse an object of any other type."""
    found = (next(vars(base)[name] for base in kind.__mro__ if name in vars(base)) for name in names)
    return tuple(_objects(each.__get__) for each in found)


_TYPE = _objects(type)
_LENGTH = _values(len)
_REFERENTS = Reader(lambda things: gc.get_referents(*things))
_KEYS = Reader(lambda things: chain.from_iterable(map(dict.keys, things)))
# From Python 3.13 an object's dict may leave it to the object to tell the collector of its values.
_VALUES = Reader(lambda things: chain.from_iterable(map(dict.values, things)))
_NAMESPACE = Reader(lambda things: map(object.__getattribute__, things, repeat("__dict__")))
_CONTAINERS: dict[type, tuple[Reader, ...]] = {
    list: (_LENGTH, _REFERENTS),
    tuple: (_LENGTH, _REFERENTS),
    dict: (_LENGTH, _KEYS, _REFERENTS if sys.version_info < (3, 13) else _VALUES),
    OrderedDict: (_LENGTH, _KEYS, _REFERENTS),
    defaultdict: (_LENGTH, _KEYS, _REFERENTS),
}
_SET = (_LENGTH, _REFERENTS, _values(sets.layout))
_CELL = _fields(types.CellType, "cell_contents")
_CODE = (_values(attrgetter("__code__")), _values(lambda function: len(function.__dict__)))
_FUNCTION = (
    *_fields(types.FunctionType, "__dict__", "__defaults__", "__kwdefaults__", "__closure__"),
    _values(attrgetter("__code__", "__qualname__", "__module__")),
)
_NAMES = _values(attrgetter("__name__", "__qualname__", "__module__"))
_CLASS = (_objects(baseline.namespace_of), *_fields(type, "__bases__"), _NAMES)
_HOOKS = _fields(torch.Tensor, *hooks.TENSOR_TABLES)
_IS_LEAF = _values(attrgetter("is_leaf"))
_TRAITS = attrgetter("dtype", "shape", "requires_grad", "is_leaf")
_METHODS = attrgetter("data_ptr", "stride", "storage_offset", "is_neg", "is_inference")(torch.Tensor)
_EXTRAS = attrgetter(*hooks.TENSOR_TABLES, "__dict__")
_NO_EXTRAS: object = (None, None, {})


def _forms(things: Sequence[Any], *more: Iterable[Any]) -> Iterable[Any]:
    """All of one tensor, and then the next, so that each comes from memory once."""
    return zip(*(map(read, things) for read in (_TRAITS, *_METHODS)), *more, strict=False)


_FORM = Reader(_forms, is_by_identity=False)
_BARE_FORM = Reader(
    lambda things: _forms(things, map(eq, map(_EXTRAS, things), repeat(_NO_EXTRAS))), is_by_identity=False
)
"""For one that has no hook and no attribute."""
_CONJUGATION = _values(torch.Tensor.is_conj)


def readers_of(number: int, encoder: Encoder) -> Readers | None:
    """None for a node that each walk must make anew."""
    thing, node = encoder.objects[number], encoder.graph.nodes[number]
    if node.codec not in _BY_CODEC or number in encoder.graph.chunks:
        return None
    if isinstance(thing, Iterator) or iterators.is_stream(thing):  # These may be exempt at other times.
        return None
    if not encoder.setup.large_objects.has_none_of([id(thing)]):
        return None
    return _BY_CODEC[node.codec](thing, node, encoder)


def _opened(container: Any) -> _Parts:
    """A function in it stays each process's own, and has no node, until it is given an attribute."""
    if container is None:
        return []
    if not container and type(container) is not defaultdict:
        return [(container, (_LENGTH,))]
    held = dict.values(container) if isinstance(container, dict) else ()
    functions = [(each, _CODE) for each in held if type(each) is types.FunctionType]
    return [(container, _CONTAINERS[type(container)]), *functions]


def _instance(thing: Any) -> _Parts | None:
    kind = type(thing)
    if kinds.slots_of(kind) or type(namespace := baseline.namespace_of(thing)) is not dict:
        return None
    return [(thing, (_TYPE, _NAMESPACE)), (kind, (_NAMES,)), *_opened(namespace)]


def _object(thing: Any, *_: object) -> _Parts | None:
    kind = type(thing)
    is_plain = kinds.native_base(kind) in (object, types.SimpleNamespace) and not kinds.is_process_local(kind)
    return _instance(thing) if is_plain and not isinstance(thing, DataLoader) else None


def _model(thing: Any, _: Node, encoder: Encoder) -> _Parts | None:
    kind = type(thing)
    is_late_wrapper = models.is_wrapper(kind) and not encoder.is_from_setup(thing)
    if is_late_wrapper or isinstance(thing, torch.jit.ScriptModule) or hasattr(kind, "training"):
        return None
    if not (parts := _instance(thing)) or "training" not in vars(thing):
        return None
    for name, table in vars(thing).items():
        if name in (LAYERS, PARAMETERS) or name.startswith(hooks.LAYER_TABLES):
            if type(table) not in (dict, OrderedDict):
                return None
            parts += _opened(table)
        elif name in models.STOCK and isinstance(table, dict | set):
            parts.append((table, (_LENGTH,)))
    return parts


def _container(thing: Any, node: Node, _: Encoder) -> _Parts | None:
    kind = type(thing)
    if kind not in _CONTAINERS:
        return None
    if kind is tuple and list not in map(type, node.items) and is_immutable(thing):
        return [(thing, ())]
    if kind is OrderedDict:
        return [(thing, (_TYPE, _NAMESPACE)), *_opened(vars(thing)), *_opened(thing)]
    return [(thing, (_TYPE,)), *_opened(thing)] if kind is defaultdict else _opened(thing)


def _set(thing: Any, node: Node, _: Encoder) -> _Parts | None:
    return [(thing, _SET)] if type(thing) is set and list not in map(type, node.items) else None


def _tensor(thing: Any, node: Node, encoder: Encoder) -> _Parts | None:
    """One that is all of its memory, and has that to itself. `UnchangedPart.check_apart` keeps it so."""
    if type(thing) not in (torch.Tensor, torch.nn.Parameter) or not tensors.is_strided(thing):
        return None
    how = encoder.graph.blocks[node.recipe].how
    is_kept = how == "absent" and thing.is_contiguous() if encoder.purpose is Purpose.EPOCH else how == "view"
    if not is_kept or thing.storage_offset() or thing.is_inference():
        return None
    # One that is made from an array gets another block once a variable leads to that array.
    if not (thing.untyped_storage().resizable() or encoder.is_from_setup(thing)):
        return None
    if not thing.is_leaf or GRADIENT in node.attributes:
        return None
    readers = (*([_TYPE] if node.attributes else []), *([_CONJUGATION] if thing.is_complex() else []))
    if _EXTRAS(thing) == _NO_EXTRAS:
        return [(thing, (*readers, _BARE_FORM))]
    return [(thing, (*readers, _NAMESPACE, _FORM)), *_opened(vars(thing)), *_hooks(thing)]


def _whole(thing: Any, *_: object) -> _Parts | None:
    return (
        [(thing, (_TYPE, _IS_LEAF)), *_hooks(thing)] if dtensor.is_dtensor(thing) and thing.is_leaf else None
    )


def _hooks(tensor: Any) -> _Parts:
    tables = [getattr(tensor, name) for name in hooks.TENSOR_TABLES]
    return [(tensor, _HOOKS), *(part for table in tables for part in _opened(table))]


def _named(thing: Any, node: Node, _: Encoder) -> _Parts | None:
    if process_local.look_up(*node.data) is not thing:
        return None
    if type(thing) is types.FunctionType:
        return [(thing, (*_CODE, _NAMES))]
    if isinstance(thing, type):
        return [(thing, (_NAMES,))]
    return [(thing, ())] if isinstance(thing, types.ModuleType | types.BuiltinFunctionType) else None


def _function(thing: Any, *_: object) -> _Parts | None:
    if type(thing) is not types.FunctionType or not is_own_code(thing.__code__):
        return None
    parts = (vars(thing), thing.__closure__)
    return [(thing, _FUNCTION), *(each for part in parts for each in _opened(part))]


def _cell(thing: Any, node: Node, _: Encoder) -> _Parts | None:
    if type(thing) is not types.CellType or not node.attributes:
        return None
    is_function = type(thing.cell_contents) is types.FunctionType
    return [(thing, _CELL), *([(thing.cell_contents, _CODE)] if is_function else [])]


def _class(thing: Any, *_: object) -> _Parts | None:
    return [(thing, _CLASS), *_opened(baseline.namespace_of(thing)), *_opened(thing.__bases__)]


def _method(thing: Any, *_: object) -> _Parts | None:
    return [(thing, (_REFERENTS,))] if type(thing) is types.MethodType else None


_BY_CODEC: dict[str, Callable[[Any, Node, Encoder], _Parts | None]] = {
    "object": _object,
    "model": _model,
    **dict.fromkeys(("list", "tuple", "dict"), _container),
    "set": _set,
    "tensor": _tensor,
    "whole": _whole,
    "named": _named,
    "function": _function,
    "cell": _cell,
    "class": _class,
    "method": _method,
}
