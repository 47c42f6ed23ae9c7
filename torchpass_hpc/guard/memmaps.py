"""Tells the guard which bytes of a NumPy memmap an assignment is about to overwrite.

Any other write to a mapping traps (native/mappings.c). That is dearer for a large one, and notes whole pages,
which other processes may have a part of.
"""

import functools
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from torchpass_hpc.guard.library import NO_SNAPSHOT, Library

_IN_PLACE = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "fill")


def follow(library: Library, numpy: ModuleType) -> None:
    native = library.native

    def announcing(name: str) -> Any:
        stock = getattr(numpy.ndarray, name)

        @functools.wraps(stock)
        def method(array: Any, *args: Any, **kwargs: Any) -> Any:
            if library.shared.snapshot == NO_SNAPSHOT or not native.tp_is_mapped(array.ctypes.data):
                return stock(array, *args, **kwargs)
            try:
                for run in _runs(numpy, array.view(numpy.ndarray), args[0] if name == "__setitem__" else ()):
                    native.tp_announce(*run)
                native.tp_send(False)
                return stock(array, *args, **kwargs)
            finally:
                native.tp_close_mappings()

        return method

    for name in _IN_PLACE:
        setattr(numpy.memmap, name, announcing(name))


def _runs(numpy: ModuleType, array: Any, key: Any) -> Iterator[tuple[int, int]]:
    """The address and length of each stretch that `key` selects. Other ranks may own what lies between."""
    parts = key if isinstance(key, tuple) else (key,)
    is_field = isinstance(key, str) or (isinstance(key, list) and any(isinstance(each, str) for each in key))
    # With an ellipsis, even a single element comes as a view.
    chosen = array[key if is_field or any(each is ... for each in parts) else (*parts, ...)]
    if not chosen.size:
        return
    if numpy.may_share_memory(chosen, array):
        if chosen.flags.forc:
            yield chosen.ctypes.data, chosen.nbytes
            return
        array, key = chosen, ...
    axes = zip(numpy.indices(array.shape, sparse=True), array.strides, strict=True)
    offsets = sum(numpy.broadcast_to(places * stride, array.shape)[key] for places, stride in axes)
    offsets = numpy.unique(offsets) + array.ctypes.data
    for run in numpy.split(offsets, numpy.flatnonzero(numpy.diff(offsets) != array.itemsize) + 1):
        yield int(run[0]), len(run) * array.itemsize
