"""Replaces attributes of modules and classes, native ones included."""

import ctypes
import gc
from collections.abc import Callable
from types import ModuleType
from typing import Any

_METH_VARARGS = 1


class Patches:
    """Replacements that can be taken back."""

    def __init__(self) -> None:
        self._made: list[tuple[Any, str, Any, Any]] = []

    def set(self, holder: Any, name: str, value: Any) -> None:
        self._made.append((holder, name, getattr(holder, name), value))
        set_attribute(holder, name, value)

    def undo(self) -> None:
        """Leaves one that somebody else has replaced in turn."""
        while self._made:
            holder, name, stock, value = self._made.pop()
            if getattr(holder, name) is value:
                set_attribute(holder, name, stock)


def set_attribute(holder: Any, name: str, value: Any) -> None:
    try:
        setattr(holder, name, value)
    except TypeError:
        # A native class. A subclass in its place would fail the script's `type(x) is` and its pickles.
        gc.get_referents(vars(holder))[0][name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(holder))


class _MethodDefinition(ctypes.Structure):
    """CPython's PyMethodDef, which is part of its stable ABI."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def as_builtin(module: str, name: str, function: Callable[..., Any]) -> Any:
    """A built-in function of that name and module, which calls `function`. It takes no keywords.

    Unlike a Python function it does not bind in a class, and pickle, the compiler and the search for state
    take it for the one that it replaces. So processes with it and without it can share snapshots.
    """
    api = ctypes.pythonapi
    # CPython will call PyObject_CallObject(owner, arguments), and wants the owner to be a module.
    owner = type("module", (ModuleType,), {"__call__": staticmethod(function)})(module)
    call = ctypes.cast(api.PyObject_CallObject, ctypes.c_void_p)
    definition = _MethodDefinition(name.encode(), call, _METH_VARARGS, None)
    api.Py_IncRef(ctypes.py_object(definition))  # It must outlive the function, even at exit.
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.py_object)
    return signature(("PyCFunction_NewEx", api))(ctypes.addressof(definition), owner, module)
