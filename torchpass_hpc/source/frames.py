"""Reads and writes the variables of a running function."""

import ctypes
import sys
import types
from typing import Any

_HAS_LIVE_LOCALS = sys.version_info >= (3, 13)


def read_frame(frame: types.FrameType) -> dict[str, Any]:
    variables = frame.f_locals
    copied = dict(variables)
    if not _HAS_LIVE_LOCALS:
        variables.clear()  # It is a copy too, and would keep the last step's tensors alive.
    return copied


def write_frame(frame: types.FrameType, changed: dict[str, Any], deleted: list[str]) -> None:
    variables = frame.f_locals
    variables.update(changed)
    for name in deleted:
        if sys.version_info < (3, 12):
            variables.pop(name, None)
        else:
            variables[name] = None
    if not _HAS_LIVE_LOCALS:
        ctypes.pythonapi.PyFrame_LocalsToFast(
            ctypes.py_object(frame), ctypes.c_int(sys.version_info < (3, 12))
        )
        variables.clear()
