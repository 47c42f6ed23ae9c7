"""The small attributes of an iterable dataset that change during a pass, and that no state_dict() names."""

import types
from collections.abc import Mapping

from torchpass_hpc import stored
from torchpass_hpc.data.walk import Path, attributes_of, global_names, is_followed, walk
from torchpass_hpc.data.worker_memory import small_contents
from torchpass_hpc.refusal import names_to_leave
from torchpass_hpc.values import trees

Values = dict[Path, bytes]

_CLOCKS = frozenset({"time", "monotonic", "perf_counter", "process_time", "thread_time"})


class LeftOut:
    """For one pass. What its first fetch changes does not count, since a resumed pass does that too."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        things = {path: thing for path, thing in walk(roots) if is_followed(type(thing).__module__)}
        self._owners = {path: attributes_of(thing) for path, thing in things.items()}
        self._covered = set(names_to_leave())
        self._timed: set[str] = set()
        for kind in set(map(type, things.values())):
            self._covered |= _names_in_state_dict(kind)
            self._timed |= _names_beside_a_clock(kind)
        self._first: Values | None = None
        self._changed: set[Path] = set()

    def capture(self) -> Values:
        """After each fetch."""
        now = {
            (*path, name): contents
            for path, members in self._owners.items()
            for name, value in list(members.items())
            if name not in self._covered
            and not (type(value) is float and name in self._timed)
            and (contents := small_contents(value)) is not None
        }
        self._first = now if self._first is None else self._first
        self._changed.update(path for path, contents in now.items() if self._first.get(path) != contents)
        return {path: contents for path, contents in now.items() if path in self._changed}

    def inherit(self, values: Values, is_assigned: bool) -> None:
        """From the worker whose place this one takes."""
        self._changed.update(values)
        for path, contents in values.items() if is_assigned else ():
            members, name, value = self._owners[path[:-1]], str(path[-1]), stored.loads(contents)
            if type(old := members.get(name)) is type(value) and hasattr(old, "clear"):
                trees.refill(old, value)
            else:
                members[name] = value


def _names_beside_a_clock(kind: type) -> set[str]:
    """In the methods that read one. A float of such a name may be a time, which never comes out the same."""
    members = (each for base in kind.__mro__ for each in vars(base).values())
    named = (global_names(each.__code__) for each in members if type(each) is types.FunctionType)
    return {name for names in named if not _CLOCKS.isdisjoint(names) for name in names}


def _names_in_state_dict(kind: type) -> set[str]:
    """And in the methods that it calls."""

    def children(_: Path, name: str) -> trees.Children:
        members = (vars(base).get(name) for base in kind.__mro__)
        functions = (each.fget if type(each) is property else each for each in members)
        codes = (each.__code__ for each in functions if type(each) is types.FunctionType)
        return [(None, each) for code in codes for each in global_names(code)]

    return {name for _, name in trees.reachable([(None, "state_dict")], children)}
