"""Finds state in a library's object that cannot be carried, such as a client made on first use."""

import queue
import types
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from torchpass_hpc import refusal
from torchpass_hpc.catalog import kinds, trust
from torchpass_hpc.search.graph import baseline, hashing
from torchpass_hpc.search.graph.setup_objects import SetupObjects
from torchpass_hpc.search.libraries import bytecode
from torchpass_hpc.source import name_usage
from torchpass_hpc.values import rng

_LOOKED_INTO = (types.CellType, weakref.WeakKeyDictionary, deque)
_CONTAINERS = (list, deque, set, dict)
_QUEUES = (queue.Queue, queue.SimpleQueue)


class UnsavedCounters:
    """A value counts once it has changed, unless a thread of the library's works on it, or nothing reads it.

    An iterator, a random generator and a queue that feeds the script count even before they change.
    """

    def __init__(self, setup: SetupObjects) -> None:
        self._setup = setup
        self._latest: dict[str, dict[object, object]] = {}
        self._found: dict[str, str] = {}
        self._uses: dict[tuple[str, str], bytecode.Uses] = {}

    def find(self, name: str, value: Any, package: str) -> str | None:
        """The counter's name. To be called for each snapshot."""
        before = self._latest.get(name, {})
        now = self._latest[name] = {}
        if isinstance(value, _QUEUES) and _feeds_script(name.rpartition(".")[2], value, package):
            self._found[name] = name
        for way, holder, key, each in self._walk(value):
            if name in self._found:
                break
            now[way] = state = _state_of(each)
            has_changed = before.get(way, state) != state and state == state and state is not None
            home = trust.package(kinds.module_of(type(holder)))
            if self._counts(key, each, has_changed, home if trust.is_watched(home) else package):
                self._found[name] = f"{name}.{key}" if type(key) is str else name
        return self._found.get(name)

    def _counts(self, key: object, value: Any, has_changed: bool, package: str) -> bool:
        if _advances(value):
            return True
        if type(key) is not str:
            return has_changed and type(value) is not float
        if isinstance(value, _QUEUES):
            return _feeds_script(key, value, package)
        is_number, threads = type(value) in (int, float), bytecode.threads_of(package)
        if key in (bytecode.assigned_by if is_number else bytecode.used_by)(threads, package):
            return False  # That follows the clock, not the steps.
        if not is_number:
            return has_changed
        if (key, package) not in self._uses:
            self._uses[key, package] = bytecode.uses(key, package)
        uses = self._uses[key, package]
        is_read = uses.is_read or name_usage.is_used_as_attribute(key)
        if uses.is_added_to:
            return uses.is_returned or (is_read and (has_changed or bool(value)))
        return has_changed and is_read and type(value) is int

    def _walk(self, value: Any) -> Iterator[tuple[object, Any, object, Any]]:
        """The values that may be state, but not those inside the resources themselves."""
        waiting: list[tuple[tuple[object, ...], Any]] = [((), value)]
        seen, left = {id(value)}, refusal.names_to_leave()
        for way, holder in waiting:
            is_closure = type(holder) is types.FunctionType and trust.is_watched_code(holder)
            is_open = is_closure or trust.is_plain_holder(type(holder)) or type(holder) in _LOOKED_INTO
            if not is_open or id(holder) in self._setup.numbers:
                continue
            members: list[tuple[Any, Any]] = list(baseline.attributes(holder).items())
            if issubclass(type(holder), dict):
                members += list(dict.items(holder))
            elif issubclass(type(holder), list | tuple | deque):
                members += [pair for pair in enumerate(list(holder)) if not kinds.is_scalar(pair[1])]
            for key, each in members:
                step = (*way, key if kinds.is_scalar(key) or type(key) is weakref.ref else id(key))
                if (type(key) is str and key in left) or id(each) in self._setup.numbers:
                    continue
                is_data = issubclass(type(each), (torch.Tensor, *_CONTAINERS, *_QUEUES))
                if is_data or type(each) in (int, float) or kinds.is_numeric_array(each) or _advances(each):
                    yield step, holder, key, each
                if not kinds.is_scalar(each) and id(each) not in seen:
                    seen.add(id(each))
                    waiting.append((step, each))


def _state_of(thing: Any) -> object:
    """None for a container of resources. A dict's values are looked at one by one."""
    if type(thing) in (int, float):
        return thing
    if not isinstance(thing, _CONTAINERS):
        return None if isinstance(thing, _QUEUES) else baseline.state_of(thing)
    fingerprint = hashing.fingerprint(thing)
    return fingerprint and (len(thing) if isinstance(thing, dict) else fingerprint)


def _feeds_script(name: str, channel: Any, package: str) -> bool:
    """A pool of connections is a queue too, but holds no data."""
    has_data = any(map(hashing.fingerprint, baseline.queued(channel)))
    return has_data and bytecode.is_taken_from(name, bytecode.threads_of(package), package)


def _advances(thing: Any) -> bool:
    if isinstance(thing, rng.rng_types()):
        return rng.state_of(thing) is not None
    return type(thing).__module__ == "itertools"
