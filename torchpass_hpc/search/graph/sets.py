"""Gives a set the order that it had in another process.

The order follows from the members' hashes and from the set's history. Where the hashes are the same, the set
gets the very table that it had, so that it also grows and pops as it would have. Members that are hashed by
their address cannot have that table. Such a set is given a subclass that remembers the order.
"""

import ctypes
import functools
import weakref
from array import array
from collections.abc import Iterator
from typing import Any

Layout = tuple[int, bytes]
"""Where `pop` goes on, and the table: an address and a hash for each slot."""

_SMALL_SLOTS = 8
_SLOT_BYTES = 16
_REMOVED = -1
"""The hash in a slot whose member has been removed."""

_allocate = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_size_t)(("PyMem_Malloc", ctypes.pythonapi))
_free = ctypes.PYFUNCTYPE(None, ctypes.c_size_t)(("PyMem_Free", ctypes.pythonapi))
_orders: dict[int, dict[int, int]] = {}
"""By the id of a set: the place of each member, by its id."""


class _Fields(ctypes.Structure):
    """CPython's `PySetObject`, after the header that all objects have."""

    _fields_ = (
        *((name, ctypes.c_ssize_t) for name in ("fill", "used", "mask", "table", "hash", "finger")),
        ("small_table", ctypes.c_char * (_SMALL_SLOTS * _SLOT_BYTES)),
    )


def layout(thing: Any) -> Layout:
    fields = _fields(thing)
    return fields.finger, ctypes.string_at(fields.table, (fields.mask + 1) * _SLOT_BYTES)


def members(thing: Any) -> list[Any]:
    """In the order in which the script gets them, whatever a subclass of its own makes of that."""
    found = list((set if isinstance(thing, set) else frozenset).__iter__(thing))
    if order := _orders.get(id(thing)):
        found.sort(key=lambda each: order.get(id(each), len(order)))
    return found


def plain_type(kind: type) -> type:
    return _PLAIN.get(kind, kind)


def arrange(thing: Any, order: list[Any], saved: Layout) -> None:
    """`order` has the very objects that are in the set."""
    table = array("q", saved[1])
    taken = [slot for slot in range(0, len(table), 2) if table[slot] and table[slot + 1] != _REMOVED]
    if sorted(map(id, order)) != sorted(map(id, members(thing))):
        return
    if [table[slot + 1] for slot in taken] == list(map(hash, order)):
        _orders.pop(id(thing), None)
        _install(thing, table, dict(zip(taken, map(id, order), strict=True)), saved[0])
    elif list(map(id, order)) != list(map(id, members(thing))) and plain_type(type(thing)) in _ORDERED:
        _remember(thing, order)


def _install(thing: Any, table: "array[int]", addresses: dict[int, int], finger: int) -> None:
    """The members stay the same, so no reference count changes."""
    used = [slot for slot in range(0, len(table), 2) if table[slot]]
    for slot in used:
        table[slot] = addresses.get(slot) or _removed_marker()
    fields, slots = _fields(thing), len(table) // 2
    small, old = ctypes.addressof(fields) + _Fields.small_table.offset, fields.table
    if not (new := small if slots == _SMALL_SLOTS else _allocate(slots * _SLOT_BYTES)):
        raise MemoryError
    contents, fill = table.tobytes(), len(used)
    ctypes.memmove(new, contents, len(contents))
    fields.table, fields.mask, fields.fill, fields.finger = new, slots - 1, fill, finger
    if old != small:
        _free(old)


def _remember(thing: Any, order: list[Any]) -> None:
    """In place, since others hold the set. Python will not assign `__class__` of a built-in object."""
    if ordered := _ORDERED.get(type(thing)):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(ordered))
        type_field = id(thing) + object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p)
        ctypes.c_size_t.from_address(type_field).value = id(ordered)
        weakref.finalize(thing, _orders.pop, id(thing), None)
    _orders[id(thing)] = {id(each): place for place, each in enumerate(order)}


def _fields(thing: Any) -> _Fields:
    return _Fields.from_address(id(thing) + object.__basicsize__)


@functools.cache
def _removed_marker() -> int:
    probe = {0}
    probe.remove(0)
    return array("q", layout(probe)[1])[0]


def _ordered_subclass(base: Any) -> type:
    def iterate(thing: Any) -> Iterator[Any]:
        return iter(members(thing))

    def pop(thing: Any) -> Any:
        if not thing:
            return base.pop(thing)
        thing.remove(first := members(thing)[0])
        return first

    def copy(thing: Any) -> Any:
        made = base(order := members(thing))
        _remember(made, order)
        return made

    methods = {
        "__iter__": iterate,
        "__repr__": lambda thing: repr(base(members(thing))),
        "__reduce_ex__": lambda thing, _: (base, (members(thing),)),
        "copy": copy,
    }
    return type(base.__name__, (base,), {"__slots__": (), **methods, **({"pop": pop} if base is set else {})})


_ORDERED = {base: _ordered_subclass(base) for base in (set, frozenset)}
_PLAIN: dict[type, type] = {ordered: base for base, ordered in _ORDERED.items()}
