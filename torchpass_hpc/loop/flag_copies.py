"""Looks for a variable into which the script may have copied the flag that its signal handler has set."""

import math
import sys
import types
from collections import Counter, deque
from collections.abc import Iterator
from typing import Any

import torch

from torchpass_hpc.setup.libraries import is_users_file, is_users_frame
from torchpass_hpc.transparent.graph.forms import frames

_MOST_VALUES = 5000
_MOST_ITEMS = 200
_LARGEST_FLAG = 8
_DEPTH = 4
_PLAIN = (bool, int, float, str, bytes, type(None))
_UNSET = (None, 0, -1, math.inf, "")
_CODE = (type, types.FunctionType, types.MethodType)

_Key = tuple[int, object]
"""The id of a function's code, a dict or a container, and the name or index in it."""


class FlagCopies:
    """Compares the script's variables with what they were before the handler ran. Keeps none of them alive.

    One that has changed once may hold the request. One that goes on changing is a counter or a measurement,
    unless it was unset before, as a countdown is.
    """

    def __init__(self) -> None:
        self._before = _read(is_interrupting=True)
        self._last = dict(self._before)
        self._changes: Counter[_Key] = Counter()

    def note_signal(self) -> None:
        self._changes.clear()

    def look(self) -> bool:
        """Whether there may be a copy. To be called at each step."""
        values = _read(is_interrupting=False)
        self._changes.update(key for key, value in values.items() if self._last.get(key, value) != value)
        self._last = values
        return any(self._may_be_copy(key, value) for key, value in values.items())

    def _may_be_copy(self, key: _Key, value: object) -> bool:
        if key not in self._before:
            return value is True
        return value != self._before[key] and (self._before[key] in _UNSET or self._changes[key] < 2)


def _read(is_interrupting: bool) -> dict[_Key, object]:
    """The script's variables, and then what they hold, nearest first."""
    queue = deque((place, variables, 0) for place, variables in _scopes(is_interrupting))
    seen = {place for place, _, _ in queue}
    values: dict[_Key, object] = {}
    while queue and len(values) < _MOST_VALUES:
        place, scope, depth = queue.popleft()
        for name, value in list(scope.items() if isinstance(scope, dict) else enumerate(scope)):
            if type(name) in _PLAIN and name != "__builtins__":
                values[place, name] = _summary(value)
                if depth < _DEPTH and (inner := _inside(value)) and id(inner) not in seen:
                    seen.add(id(inner))
                    queue.append((id(inner), inner, depth + 1))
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


def _inside(value: Any) -> Any:
    kind = type(value)
    if kind in _PLAIN or issubclass(kind, _CODE):
        return None
    if str(kind.__module__).partition(".")[0] in ("torch", "torchpass_hpc", "logging"):
        return None
    if issubclass(kind, (dict, list, tuple)):
        return value if len(value) <= _MOST_ITEMS else None
    scope = object.__getattribute__(value, "__dict__") if kind.__dictoffset__ else None
    if scope and issubclass(kind, types.ModuleType):
        path = scope.get("__file__")
        return scope if isinstance(path, str) and is_users_file(path, scope.get("__name__", "")) else None
    return scope


def _summary(value: Any) -> object:
    kind = type(value)
    if kind in _PLAIN:
        return "nan" if value != value else value
    if kind is torch.Tensor and value.numel() <= _LARGEST_FLAG and not value.is_inference():
        # Reading it from a GPU would wait.
        return _summary(value.item()) if value.is_cpu and value.numel() == 1 else value._version
    if kind.__name__ == "ndarray" and value.size <= _LARGEST_FLAG:
        return value.tobytes()
    return len(value) if kind in (list, set, dict, deque) else kind.__name__
