"""Compares many objects by identity, and many dicts by their versions, with no Python for each."""

import ctypes
import functools
import sys
from array import array
from collections.abc import Iterable
from typing import Any

import torch

from torchpass_hpc.values import tensors

POINTER = ctypes.sizeof(ctypes.c_void_p)

_ITEMS_OF_A_LIST = list.__basicsize__ - 2 * POINTER
_TYPE, _VERSION_OF_A_DICT = object.__basicsize__ - POINTER, object.__basicsize__ + POINTER
_pointer_at = ctypes.c_size_t.from_address
_ALL_WORDS = tensors.memory_at(POINTER, 1 << 60)
"""All memory but its first word, since a tensor cannot begin at 0."""


def of(things: list[Any]) -> memoryview:
    """The list's own array of pointers. Valid while the caller holds the list, and nobody changes it."""
    return tensors.memory_at(_pointer_at(id(things) + _ITEMS_OF_A_LIST).value, POINTER * len(things))


@functools.cache
def has_dict_versions() -> bool:
    """CPython gives a dict a number that no other has had, at each write (PEP 509). 3.14 has dropped that."""
    probe = {"key": 0}
    before = _pointer_at(id(probe) + _VERSION_OF_A_DICT).value
    probe["key"] = 1
    return _pointer_at(id(probe) + _VERSION_OF_A_DICT).value != before


class DictVersions:
    """Holds none of the dicts. While it reads, the caller must hold an object at each of their addresses."""

    def __init__(self, dicts: Iterable[Any], may_be_freed: bool = False) -> None:
        """The address of a dict that is freed may go to an object of another type."""
        starts = torch.frombuffer(array("q", map(id, dicts)), dtype=torch.int64)
        fields = (_VERSION_OF_A_DICT, _TYPE) if may_be_freed else (_VERSION_OF_A_DICT,)
        self._words = torch.stack([(starts + each) // POINTER - 1 for each in fields], 1).flatten()
        self._fields = len(fields)
        self._latest = self._read()

    def written(self) -> list[int]:
        """The positions of those that have changed since the last call."""
        before, self._latest = self._latest, self._read()
        if before.equal(self._latest):
            return []
        return (before != self._latest).view(-1, self._fields).any(1).nonzero().flatten().tolist()

    def _read(self) -> torch.Tensor:
        """The tensor is not kept, since a script that hunts for leaks would find it through `gc`."""
        return torch.frombuffer(_ALL_WORDS, dtype=torch.int64).index_select(0, self._words)


def counts_every_write() -> bool:
    """From Python 3.13, assigning an attribute may leave the version of the object's dict as it is."""
    return sys.version_info < (3, 13) and has_dict_versions()
