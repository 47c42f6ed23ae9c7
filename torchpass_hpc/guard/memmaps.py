"""Notes what a NumPy memmap is about to overwrite. The C library sees no call for such a write."""

import ctypes
import functools
import mmap
import os
from collections.abc import Iterator
from itertools import zip_longest
from types import ModuleType
from typing import Any

from torchpass_hpc.guard.library import NO_SNAPSHOT, Library

_IN_PLACE = ("__setitem__", "fill", "put", "sort", "partition")


def follow(library: Library, numpy: ModuleType) -> None:
    note = library.native.tp_note_overwrite
    note.argtypes = (ctypes.c_char_p, ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)

    def before_writing(array: Any, key: Any) -> None:
        is_shared = array._mmap is not None and array.filename and array.mode in ("r+", "w+")
        if not is_shared or library.shared.snapshot == NO_SNAPSHOT:
            return
        path, aligned = os.fsencode(os.path.realpath(array.filename)), array.offset // mmap.PAGESIZE
        file_start = numpy.frombuffer(array._mmap, "u1").ctypes.data - aligned * mmap.PAGESIZE
        for address, length in _runs(numpy, array.view(numpy.ndarray), key):
            note(path, address - file_start, address, length)

    def noting(name: str) -> Any:
        stock = getattr(numpy.ndarray, name)

        @functools.wraps(stock)
        def method(array: Any, *args: Any, **kwargs: Any) -> Any:
            before_writing(array, args[0] if name == "__setitem__" else ())
            return stock(array, *args, **kwargs)

        return method

    def plain(value: Any) -> Any:
        return value.view(numpy.ndarray) if isinstance(value, numpy.memmap) else value

    def call_ufunc(array: Any, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        """Operators such as `+=` come through here too."""
        outputs = options.get("out", ())
        targets = [inputs[:2]] if method == "at" else [(each, ()) for each in outputs]
        for target, key in targets:
            if isinstance(target, numpy.memmap):
                before_writing(target, key)
        options = {name: plain(each) for name, each in options.items()}
        options |= {"out": tuple(map(plain, outputs))} if outputs else {}
        result = getattr(ufunc, method)(*map(plain, inputs), **options)
        made = result if type(result) is tuple else (result,)
        wrapped = (array.__array_wrap__(each) if type(each) is numpy.ndarray else each for each in made)
        results = tuple(each if given is None else given for each, given in zip_longest(wrapped, outputs))
        return results if type(result) is tuple else results[0]

    for name in _IN_PLACE:
        setattr(numpy.memmap, name, noting(name))
    numpy.memmap.__array_ufunc__ = call_ufunc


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
