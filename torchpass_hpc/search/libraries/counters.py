"""Finds a counter in a library's object that cannot be carried, such as a client made on first use."""

import types
import weakref
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

from torchpass_hpc.search.graph import baseline, kinds, naming
from torchpass_hpc.search.graph.setup_objects import SetupObjects
from torchpass_hpc.search.libraries import bytecode, trust
from torchpass_hpc.source import name_usage
from torchpass_hpc.values import rng

_MOST_VALUES = 10_000
_LOOKED_INTO = (types.CellType, weakref.WeakKeyDictionary, deque)


class UnsavedCounters:
    """A number counts if the library adds to it and returns it, or if it changes and anything reads it."""

    def __init__(self, setup: SetupObjects) -> None:
        self._setup = setup
        self._latest: dict[str, dict[object, object]] = {}
        self._found: dict[str, str] = {}
        self._uses: dict[tuple[str, str], bytecode.Uses] = {}

    def find(self, name: str, value: Any, package: str) -> str | None:
        """The counter's name. To be called for each snapshot."""
        before = self._latest.get(name, {})
        now = self._latest[name] = {}
        for way, holder, key, each in islice(self._walk(value), _MOST_VALUES):
            if name in self._found:
                break
            is_number = type(each) in (int, float)
            now[way] = state = each if is_number else baseline.state_of(each)
            has_changed = before.get(way, state) != state and state == state
            home = trust.package(type(holder).__module__)
            if self._counts(key, each, has_changed, home if trust.is_watched(home) else package):
                self._found[name] = f"{name}.{key}" if type(key) is str else name
        return self._found.get(name)

    def _counts(self, key: object, value: Any, has_changed: bool, package: str) -> bool:
        if type(value) not in (int, float) or type(key) is not str:
            return has_changed and type(value) is not float
        if key in bytecode.assigned_by(bytecode.threads_of(package), package):
            return False  # That follows the clock, not the steps.
        if (key, package) not in self._uses:
            self._uses[key, package] = bytecode.uses(key, package)
        uses = self._uses[key, package]
        if uses.is_added_to and uses.is_returned:
            return True
        is_read = uses.is_read or name_usage.is_used_as_attribute(key)
        return has_changed and is_read and (uses.is_added_to or type(value) is int)

    def _walk(self, value: Any) -> Iterator[tuple[object, Any, object, Any]]:
        """The numbers, iterators and random generators, but not those inside the resources themselves."""
        waiting: list[tuple[tuple[object, ...], Any]] = [((), value)]
        seen, left = {id(value)}, naming.names_to_leave()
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
                if type(key) is str and key in left:
                    continue
                if type(each) in (int, float) or _advances(each):
                    yield step, holder, key, each
                elif not kinds.is_scalar(each) and id(each) not in seen:
                    seen.add(id(each))
                    waiting.append((step, each))


def _advances(thing: Any) -> bool:
    return issubclass(type(thing), rng.rng_types()) or type(thing).__module__ == "itertools"
