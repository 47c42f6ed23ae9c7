"""Notices when one of the script's signal handlers runs, and for how long what it has set stays set.

A handler's request to stop is meant for this job. A stored snapshot that held it would stop the next one too.
"""

import _multiprocessing  # type: ignore[import-not-found]
import _signal  # type: ignore[import-not-found]
import ctypes
import functools
import logging
import math
import os
import signal
import time
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import torch

from torchpass_hpc import guard, interrupts
from torchpass_hpc.values import trees
from torchpass_hpc.values.torch_internals import writes_to
from torchpass_hpc.wire import messages as m
from torchpass_hpc.worker.signal_flags import FlagCopies

_ROUTINE = {signal.SIGCHLD, signal.SIGWINCH, signal.SIGPROF, signal.SIGVTALRM, signal.SIGPIPE, signal.SIGIO}
_STEPS_AFTER_RESET = 3
_MOST_OBJECTS = 2000
_MOST_ITEMS = 200
_LARGEST_FLAG = 8
_DEPTH = 5
_PLAIN = (bool, int, float, str, bytes, type(None))

_Probe = Callable[[], object]


class SignalHandlers:
    """Calls back with True when a handler is about to run, and with False once its effect has passed.

    That is when all that it has set is back, and no copy is left. If in doubt, the effect lasts.
    """

    def __init__(self, on_change: Callable[[bool], None]) -> None:
        self._on_change = on_change
        self._pid = os.getpid()
        self._since: float | None = None
        self._changes: list[tuple[_Probe, object]] = []
        self._copies: FlagCopies | None = None
        self._steps_left: float = 0

    def install(self) -> None:
        """Below the signal module, so that the script sees its own handlers, however it imports that."""
        set_handler, get_handler = _signal.signal, _signal.getsignal

        @functools.wraps(set_handler)
        def set_watched(signum: int, handler: Any) -> Any:
            return _unwrapped(set_handler(signum, self._wrapped(signum, handler)))

        _signal.signal = set_watched
        _signal.getsignal = functools.wraps(get_handler)(lambda signum: _unwrapped(get_handler(signum)))
        for signum in map(int, signal.valid_signals()):
            if isinstance(wrapped := self._wrapped(signum, get_handler(signum)), _Watched):
                with suppress(ValueError):  # Only the main thread may.
                    set_handler(signum, wrapped)

    def note_step(self) -> None:
        if self._since is None:
            return
        if time.monotonic() > self._since + m.LONGEST_PIN or self._has_passed():
            self._since, self._changes, self._copies, self._steps_left = None, [], None, 0
            self._on_change(False)

    def run(self, handler: Callable[..., Any], signum: int, frame: types.FrameType | None) -> None:
        if os.getpid() != self._pid:  # A loader's worker inherits the handlers.
            handler(signum, frame)
            return
        is_timer = signum == signal.SIGALRM  # That mostly sets a deadline for a call.
        before: list[tuple[_Probe, object]] = []
        if not is_timer:
            guard.note_signal()
            # The job is ending, and the script may hold that wish anywhere by now.
            self._begin(math.inf if signum == signal.SIGTERM else _STEPS_AFTER_RESET)
        copies = None
        with suppress(Exception):
            before.extend((probe, probe()) for probe in _probes(handler))
            copies = self._copies or (FlagCopies() if self._steps_left < math.inf else None)
        try:
            with interrupts.in_handler():
                handler(signum, frame)
        finally:
            changes = [(probe, value) for probe, value in before if probe() != value]
            if changes or not is_timer:
                # What has not been seen to be set cannot be seen to be reset.
                self._begin(_STEPS_AFTER_RESET if changes and copies else math.inf)
                self._changes += changes
                if copies:
                    self._copies = copies
                    copies.note_signal()

    def _has_passed(self) -> bool:
        if self._steps_left == math.inf or not self._copies:
            return False
        if any(probe() != before for probe, before in self._changes):
            self._steps_left = max(self._steps_left, _STEPS_AFTER_RESET)
            return False
        self._steps_left -= 1
        with suppress(Exception):
            return not self._copies.look() and self._steps_left < 0
        return False

    def _begin(self, steps: float) -> None:
        self._steps_left = max(self._steps_left, steps)
        if self._since is None:
            self._since = time.monotonic()
            self._on_change(True)

    def _wrapped(self, signum: int, handler: Any) -> Any:
        is_scripts = callable(handler) and handler is not signal.default_int_handler
        is_scripts &= signum != signal.SIGRTMIN + m.FENCE_SIGNAL_OFFSET
        return _Watched(self.run, handler) if is_scripts and signum not in _ROUTINE else handler


class _Watched(functools.partial[None]):
    """A handler of the script's, as it is installed."""


def _unwrapped(handler: Any) -> Any:
    return handler.args[0] if isinstance(handler, _Watched) else handler


def _probes(handler: object) -> Iterator[_Probe]:
    """One for each variable, attribute and container that the handler can easily reach."""
    probes: list[_Probe] = []
    names: set[str] = set()

    def children(path: trees.Path, value: Any) -> trees.Children:
        kind = type(value)
        if len(path) > 1 + _DEPTH or issubclass(kind, (*_PLAIN, logging.Logger)):
            return None
        further: list[Any] = []
        scope: Mapping[Any, Any] = {}
        if kind is types.FunctionType:
            names.update(value.__code__.co_names)
            scope, further = value.__globals__, [*(value.__closure__ or ())]
        elif kind is types.MethodType:
            further = [value.__func__, value.__self__]
        elif kind is functools.partial:
            further = [value.func, *value.args, value.keywords]
        elif kind is types.CellType:
            probes.append(functools.partial(_in_cell, value))
            with suppress(ValueError):
                further = [value.cell_contents]
        elif issubclass(kind, (list, set, deque, tuple)):
            probes.append(functools.partial(_in_container, value))
            further = [*value] if len(value) <= _MOST_ITEMS else []
        elif issubclass(kind, torch.Tensor) or kind.__name__ == "ndarray":
            if math.prod(value.shape) <= _LARGEST_FLAG:
                probes.append(functools.partial(_in_array, value))
        elif kind is _multiprocessing.SemLock:  # What a multiprocessing.Event keeps its flag in.
            probes.append(value._get_value)
        elif issubclass(kind, (ctypes._SimpleCData, ctypes.Array)):
            if ctypes.sizeof(value) <= _MOST_ITEMS:
                probes.append(functools.partial(bytes, value))
        elif issubclass(kind, dict):
            scope = value
        else:
            scope, further = getattr(value, "__dict__", {}), [vars(kind).get("__call__")]
        if scope or kind is dict:
            is_namespace = kind is types.FunctionType or issubclass(kind, (type, types.ModuleType))
            keys = [*names] if is_namespace or len(scope) > _MOST_ITEMS else [*scope]
            probes.extend(functools.partial(_in_scope, scope, key) for key in keys)
            probes.extend(() if is_namespace else [scope.__len__])
            further += [scope.get(key) for key in keys]
        return enumerate(further)

    for _ in islice(trees.reachable([(None, handler)], children), _MOST_OBJECTS):
        yield from probes
        probes.clear()


def _in_scope(scope: Mapping[Any, Any], key: object) -> object:
    return _summary(scope.get(key))


def _in_cell(cell: types.CellType) -> object:
    try:
        return _summary(cell.cell_contents)
    except ValueError:
        return None


def _in_container(container: Any) -> object:
    return [*map(_summary, list(container))] if len(container) <= _MOST_ITEMS else len(container)


def _in_array(array: Any) -> object:
    """A tensor is not read, since that may wait for a GPU. So it never counts as set back."""
    if isinstance(array, torch.Tensor):
        return writes_to(array)
    return array.tobytes()


def _summary(value: object) -> object:
    """Comparable without running the script's code."""
    return repr(value) if type(value) is float else value if type(value) in _PLAIN else id(value)
