"""Ways to hook into the functions and classes of other packages. docs/patches.md lists every use."""

import ctypes
import functools
import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, Generic, TypeVar

_METH_VARARGS = 1

Tracked = TypeVar("Tracked")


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


@contextmanager
def patched(holder: type, name: str, value: Any) -> Iterator[None]:
    """Leaves the class exactly as it was, even if it only inherits that name."""
    own = vars(holder).get(name)
    setattr(holder, name, value)
    try:
        yield
    finally:
        delattr(holder, name) if own is None else setattr(holder, name, own)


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


def patch_before(holder: object, name: str, callback: Callable[[], None]) -> None:
    patch_before_with_arguments(holder, name, lambda *_, **__: callback())


def patch_before_with_arguments(holder: object, name: str, callback: Callable[..., None]) -> None:
    """The latest callback goes first. The compiler, which could not trace one, sees none."""
    import torch  # Not at the top, since this module is in use before the script imports torch.

    function = getattr(holder, name)

    @functools.wraps(function)
    def call_back_first(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            callback(*args, **kwargs)
        return function(*args, **kwargs)

    setattr(holder, name, call_back_first)


class InstanceTracker(Generic[Tracked]):
    """Numbered in order of creation, which a rerun of the set-up repeats. Keeps none of them alive."""

    def __init__(self, tracked: type[Tracked], on_new: Callable[[Tracked], None] | None = None) -> None:
        self._alive: weakref.WeakValueDictionary[int, Tracked] = weakref.WeakValueDictionary()
        self._count = 0
        self._setup_count: int | None = None
        construct = tracked.__init__

        @functools.wraps(construct)
        def construct_and_note(instance: Any, *args: Any, **kwargs: Any) -> None:
            construct(instance, *args, **kwargs)
            self._alive[self._count] = instance
            self._count += 1
            if on_new:
                on_new(instance)

        tracked.__init__ = construct_and_note  # type: ignore[method-assign, assignment]

    def end_setup(self) -> None:
        self._setup_count = self._count

    def alive(self) -> list[Tracked]:
        return list(self._alive.values())

    def from_setup(self) -> dict[int, Tracked]:
        limit = self._count if self._setup_count is None else self._setup_count
        return {number: instance for number, instance in self._alive.items() if number < limit}
