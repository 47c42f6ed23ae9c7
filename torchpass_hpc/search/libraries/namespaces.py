"""Names, reads and assigns a library's variable, in a module, a class or an object that is opened."""

import queue
import types
from typing import Any

from torchpass_hpc.catalog import kinds, trust
from torchpass_hpc.search.graph import baseline
from torchpass_hpc.search.graph.nodes import MISSING, is_special

Address = tuple[Any, ...]
"""Of a variable: a module's name, the keys that lead to its namespace, and its own name.

The name of a container's item is its key in a tuple.
"""

_MOST_MEMBERS = 512
_DEFAULTS = ("__defaults__", "__kwdefaults__")


def name_of(address: Address) -> str:
    *keys, name = address[1:]
    steps = (f".{key[1]}" if type(key) is tuple else f"[{key!r}]" for key in keys)
    return f"{address[0]}{''.join(steps)}" + (f"[{name[0]!r}]" if type(name) is tuple else f".{name}")


def name_for(key: baseline.Key) -> Any:
    return key[1] if type(key) is tuple else (key,)


def word_for(address: Address) -> str:
    """By which the library's code names it."""
    names = (*map(name_for, address[1:-1]), address[-1])
    words = (each[0] if type(each) is tuple else each for each in reversed(names))
    return next(each for each in words if type(each) is str and each != "cell_contents").removeprefix("cell ")


def is_variable(name: Any, left: frozenset[str]) -> bool:
    return type(name) is tuple or name in _DEFAULTS or not (is_special(name) or name in left)


def can_open(thing: Any) -> bool:
    kind = type(thing)
    if not (trust.is_plain_holder(kind) or issubclass(kind, queue.Queue)):
        return False
    if issubclass(kind, dict):
        return dict.__len__(thing) <= _MOST_MEMBERS and set(map(type, dict.keys(thing))) <= {int, str}
    return not issubclass(kind, list | tuple) or kinds.native_base(kind).__len__(thing) <= _MOST_MEMBERS


def variables_in(namespace: Any) -> dict[Any, Any]:
    found: dict[Any, Any] = baseline.attributes(namespace)
    if issubclass(type(namespace), dict):
        found.update(((key,), each) for key, each in list(dict.items(namespace)))
    elif issubclass(type(namespace), list | tuple):
        items = kinds.native_base(type(namespace)).__iter__(namespace)
        found.update(((index,), each) for index, each in enumerate(items))
    return found


def value_in(namespace: Any, name: Any) -> Any:
    if issubclass(type(namespace), types.ModuleType | type):
        return (baseline.namespace_of(namespace) or {}).get(name, MISSING)
    return variables_in(namespace).get(name, MISSING)


def assign(namespace: Any, name: Any, value: Any) -> None:
    """MISSING deletes it."""
    if value_in(namespace, name) is value:
        return
    if type(name) is tuple:
        base: Any = kinds.native_base(type(namespace))
        base.__delitem__(namespace, *name) if value is MISSING else base.__setitem__(namespace, *name, value)
    else:
        base = type if isinstance(namespace, type) else object
        base.__delattr__(namespace, name) if value is MISSING else base.__setattr__(namespace, name, value)
