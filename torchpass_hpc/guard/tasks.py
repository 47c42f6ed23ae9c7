"""Runs a pool's task so that its changes count as those of the step that gave it. See native/tasks.c.

A pool's process may have been spawned, so this needs nothing but the preloaded library.
"""

import ctypes
import functools
import logging
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torchpass_hpc.guard import open_files

_Open = tuple[int, str]

_listed = (ctypes.c_int * 4096)()
_objects: dict[_Open, list[weakref.ref[Any]]] = {}


@functools.cache
def _library() -> ctypes.CDLL:
    native = ctypes.CDLL(None)
    native.tp_set_born.argtypes, native.tp_set_born.restype = (ctypes.c_int64,), ctypes.c_int64
    native.tp_note_held.argtypes = (ctypes.c_int, ctypes.c_int64)
    native.tp_has_opened.restype = ctypes.c_bool
    return native


def run(giver: int, snapshot: int, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`giver` is the worker's pid, and `snapshot` was its latest when it gave the task."""
    native, is_child = _library(), os.getpid() != giver
    if is_child:
        _use_log_handlers(os.getpid())
    before = _flush() if is_child else {}
    own = native.tp_set_born(snapshot)
    try:
        if is_child:
            native.tp_begin_process_task()
        return function(*args, **kwargs)
    finally:
        # No rollback takes back a process's open files, so it must not remove or rewind them under it.
        for each, files in _flush().items() if is_child else ():
            if not files or (each not in before and native.tp_has_opened(each[0])):
                native.tp_note_held(each[0], own)
        native.tp_set_born(own)


@functools.cache
def _use_log_handlers(pid: int) -> None:
    """Once in each process. They flush every record, so their first holds no earlier task's text."""
    for handler in (each() for each in vars(logging)["_handlerList"]):
        if isinstance(handler, logging.FileHandler) and (stream := handler.stream):
            with suppress(OSError, ValueError):
                os.write(stream.fileno(), b"")
                _objects[stream.fileno(), open_files.path_of(stream.fileno())] = [weakref.ref(stream)]


def _flush() -> dict[_Open, list[weakref.ref[Any]]]:
    """So that no write holds the lines of two tasks. Returns the open files, with their Python objects."""
    global _objects
    _library().tp_list_used(_listed)
    known, _objects = _objects, {}
    for descriptor in _listed[1 : 1 + _listed[0]]:
        with suppress(OSError, ValueError):
            key = descriptor, open_files.path_of(descriptor)
            is_known = key in known and not any(getattr(each(), "closed", True) for each in known[key])
            _objects[key] = known[key] if is_known else open_files.layers_of(descriptor)
            for each in _objects[key]:
                if (file := each()) is not None:
                    file.flush()
    return _objects
