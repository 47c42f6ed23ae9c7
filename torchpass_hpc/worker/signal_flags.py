"""Looks for a variable into which the script may have copied the flag that its signal handler has set."""

import math
import sys
import types
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch

from torchpass_hpc.catalog import kinds
from torchpass_hpc.search.graph import baseline
from torchpass_hpc.setup.libraries import is_users_file, is_users_frame
from torchpass_hpc.source import frames
from torchpass_hpc.values import trees
from torchpass_hpc.values.torch_internals import writes_to

_MOST_VALUES = 20_000
_MOST_ITEMS = 200
_LARGEST_FLAG = 8
_PLAIN = (bool, int, float, str, bytes, type(None))
_UNSET = (None, 0, -1, math.inf, "")
_CONTAINERS = (dict, list, tuple, deque, set, frozenset)

_Key = tuple[int, object]
"""The id of a function's code, a module's globals or an object, and the name or index in it."""


class FlagCopies:
    """Compares the script's variables with what they were before the handler ran. Keeps none of them alive.

    One that has changed once may hold the request. One that goes on changing is a counter or a measurement,
    unless it was unset before, as a countdown is. If there are too many to read, any may hold it.
    """

    def __init__(self) -> None:
        self._before = _read(is_interrupting=True)
        self._last = dict(self._before)
        self._is_too_many = len(self._before) > _MOST_VALUES
        self._changes: Counter[_Key] = Counter()

    def note_signal(self) -> None:
        self._changes.clear()

    def look(self) -> bool:
        """Whether there may be a copy. To be called at each step."""
        if self._is_too_many:
            return True
        values = _read(is_interrupting=False)
        self._is_too_many = len(values) > _MOST_VALUES
        self._changes.update(key for key, value in values.items() if self._last.get(key, value) != value)
        self._last = values
        return self._is_too_many or any(self._may_be_copy(key, value) for key, value in values.items())

    def _may_be_copy(self, key: _Key, value: object) -> bool:
        if key not in self._before:
            return value is True
        return value != self._before[key] and (self._before[key] in _UNSET or self._changes[key] < 2)


def _read(is_interrupting: bool) -> dict[_Key, object]:
    """The script's variables, and then what they hold. It stops once it has over `_MOST_VALUES`."""
    values: dict[_Key, object] = {}

    def children(path: trees.Path, node: Any) -> Iterator[tuple[object, Any]]:
        place, members = (id(node), _inside(node)) if path[1:] else (path[0], list(node.items()))
        for name, value in members:
            if len(values) <= _MOST_VALUES and name not in ("__builtins__", "__loader__", "__spec__"):
                values[place, name] = _summary(value)
                yield from () if type(value) in _PLAIN else [(name, value)]

    for _ in trees.reachable(_scopes(is_interrupting), children):
        if len(values) > _MOST_VALUES:
            break
    return values


def _scopes(is_interrupting: bool) -> Iterator[tuple[int, Any]]:
    frame: types.FrameType | None = sys._getframe()
    while frame:
        if frame.f_code is frames.write_frame.__code__:
            raise RuntimeError("reading a frame now would undo what is being written to it")
        if is_users_frame(frame):
            yield id(frame.f_globals), frame.f_globals
            if frame.f_code.co_name != "<module>":
                # read_frame empties a dict that the interrupted code may be reading.
                yield id(frame.f_code), dict(frame.f_locals) if is_interrupting else frames.read_frame(frame)
        frame = frame.f_back


def _inside(value: Any) -> Iterator[tuple[object, Any]]:
    kind = type(value)
    if kinds.module_of(kind).partition(".")[0] in ("torch", "torchpass_hpc", "logging"):
        return
    if issubclass(kind, baseline.CODE) and not _is_users(value):
        return
    if issubclass(kind, _CONTAINERS):
        yield from _items(value)
    with suppress(AttributeError, TypeError):
        for name, each in baseline.attributes(value).items():
            yield (baseline.ATTRIBUTE, name), each


def _items(container: Any) -> Iterator[tuple[object, Any]]:
    """Many plain values count as one."""
    base = next(each for each in _CONTAINERS if issubclass(type(container), each))
    items = list(dict.values(container) if base is dict else base.__iter__(container))
    if len(items) > _MOST_ITEMS and kinds.are_scalars(items):
        yield None, hash(tuple(items))
    elif base is dict:
        keys = (key if type(key) in _PLAIN else id(key) for key in list(dict.keys(container)))
        yield from zip(keys, items, strict=False)
    else:
        yield from enumerate(items)


def _is_users(code: Any) -> bool:
    """Of a module, a class or a function."""
    if type(code) is types.FunctionType:
        scope = code.__globals__
    else:
        module = sys.modules.get(code.__module__) if issubclass(type(code), type) else code
        scope = baseline.attributes(module)
    path = scope.get("__file__")
    return isinstance(path, str) and is_users_file(path, scope.get("__name__", ""))


def _summary(value: Any) -> object:
    kind = type(value)
    if kind in _PLAIN:
        return "nan" if value != value else value
    if kind is torch.Tensor and value.numel() <= _LARGEST_FLAG and not value.is_inference():
        # Reading it from a GPU would wait.
        return _summary(value.item()) if value.is_cpu and value.numel() == 1 else writes_to(value)
    if kind.__name__ == "ndarray" and value.size <= _LARGEST_FLAG:
        return value.tobytes()
    return len(value) if kind in (list, set, dict, deque) else kind.__name__
