"""Takes back what a piece of code does to a graph's objects, in the middle of a step.

A restore could not: it makes new objects, and the running step holds the old ones.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CellType, ModuleType
from typing import Any

import torch

from torchpass_hpc.catalog import kinds
from torchpass_hpc.search import codecs
from torchpass_hpc.search.codecs import models, objects
from torchpass_hpc.search.graph import lru_caches, sets
from torchpass_hpc.search.graph.encoder import Encoder
from torchpass_hpc.search.graph.nodes import MISSING, is_special
from torchpass_hpc.source import name_usage
from torchpass_hpc.values import rng

Reversal = Callable[[], object]

_LARGEST_COPY = 1 << 20


def prepare(encoder: Encoder) -> Reversal:
    """For attributes, containers, generators and small arrays. The caller looks for what stays changed."""
    pairs = zip(encoder.objects, encoder.graph.nodes, strict=True)
    reversals = [reversal for thing, node in pairs for reversal in _reversals(thing, node.codec)]
    return lambda: [reverse() for reverse in reversals]


def of_object(thing: Any) -> list[Reversal]:
    """For one that is in no graph. Empty if there is no way back."""
    codec = codecs.codec_of(type(thing))
    return list(_reversals(thing, next((name for name, each in codecs.NAMED.items() if each is codec), "")))


def _reversals(thing: Any, codec: str) -> Iterator[Reversal]:
    if codec == "function" and hasattr(thing, "cache_info"):
        entries = lru_caches.entries(thing)
        yield lambda: lru_caches.refill(thing, entries)
    elif codec in ("object", "mixed", "function", "model", "draws") and not models.is_wrapper(type(thing)):
        yield _bindings(lambda: objects.members_of(thing), lambda *pair: objects.set_member(thing, *pair))
    match codec:
        case "own" if not isinstance(thing, type) and (
            names := name_usage.assigned_from_outside().intersection(getattr(thing, "__dict__", ()))
        ):
            yield _bindings(lambda: {name: vars(thing).get(name) for name in names}, vars(thing).__setitem__)
        case "module":
            yield _bindings(thing.read, lambda *pair: _set_attribute(thing.holder, *pair))
        case "class":
            yield _bindings(lambda: dict(vars(thing)), lambda *pair: _set_attribute(thing, *pair))
        case "cell" if type(thing) is CellType:
            yield _bindings(lambda: _cell(thing), lambda *pair: _set_attribute(thing, *pair))
        case "dict" | "list" | "deque" | "set" if isinstance(thing, set):
            yield _set(thing)
        case "dict" | "list" | "deque" if not isinstance(thing, tuple | frozenset):
            yield _container(thing)
        case "draws":
            state = rng.freeze(thing)
            yield lambda: rng.set_frozen(thing, state)
        case "tensor" if thing.nbytes <= _LARGEST_COPY and not (thing.requires_grad or thing.is_inference()):
            yield _tensor(thing)
        case "array" if thing.nbytes <= _LARGEST_COPY and thing.flags.writeable:
            values = thing.copy()
            yield lambda: thing.__setitem__(..., values)


def _bindings(read: Callable[[], dict[str, Any]], write: Callable[[str, Any], None]) -> Reversal:
    before = dict(read())

    def reverse() -> None:
        now = dict(read())
        for name in before.keys() | now.keys():
            old, new = before.get(name, MISSING), now.get(name, MISSING)
            if old is not new and not (is_special(name) or isinstance(new, ModuleType)):
                write(name, old)

    return reverse


def _set_attribute(owner: Any, name: str, value: Any) -> None:
    delattr(owner, name) if value is MISSING else setattr(owner, name, value)


def _cell(cell: Any) -> dict[str, Any]:
    with suppress(ValueError):
        return {"cell_contents": cell.cell_contents}
    return {}


def _container(thing: Any) -> Reversal:
    base = kinds.native_base(type(thing))
    is_dict = issubclass(base, dict)

    def read() -> list[Any]:
        return [each for pair in base.items(thing) for each in pair] if is_dict else [*base.__iter__(thing)]

    before = read()

    def reverse() -> None:
        if list(map(id, read())) == list(map(id, before)):
            return
        base.clear(thing)
        if is_dict:
            for key, value in zip(before[::2], before[1::2], strict=True):
                base.__setitem__(thing, key, value)
        else:
            base.extend(thing, before)

    return reverse


def _set(thing: set[Any]) -> Reversal:
    members, layout = sets.members(thing), sets.layout(thing)

    def reverse() -> None:
        if sets.layout(thing) != layout:
            set.clear(thing)
            set.update(thing, members)
            sets.arrange(thing, members, layout)

    return reverse


def _tensor(tensor: torch.Tensor) -> Reversal:
    memory = tensor.data
    values = memory.clone()

    def reverse() -> None:
        tensor.data = memory
        if not memory.equal(values):
            memory.copy_(values)

    return reverse
