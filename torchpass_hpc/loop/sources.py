"""What it takes to have the source of one of the library's loops again, after that loop has ended."""

import functools
import gc
import types
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.utils.data import DataLoader

from torchpass_hpc import data
from torchpass_hpc.data import recipes
from torchpass_hpc.data.recipes import Parts, Recipe
from torchpass_hpc.data.sources import without_progress_bar
from torchpass_hpc.data.torch_internals import kept_by_loader
from torchpass_hpc.data.walk import attributes_of, is_custom
from torchpass_hpc.source import waiting
from torchpass_hpc.values import rng

_MOST_OBJECTS = 2000
_MOST_BYTES = 32 << 20
_SCALARS = frozenset({type(None), bool, int, float, str, bytes, range, torch.dtype, torch.device})

IsFromSetup = Callable[[object], bool]


def take_apart(source: Any, frame: FrameType | None) -> tuple[Recipe | None, Parts]:
    """`frame` is asking for the first item. A variable that holds the iterator would not get the new one."""
    source = without_progress_bar(source)
    if isinstance(source, Iterator):
        held = waiting.held_by(frame.f_code.co_filename, frame.f_code, frame.f_lineno, None) if frame else ()
        if not (held and waiting.is_made_in_heading(held[-1].statement, source)):
            return None, ()
    return recipes.take_apart(source)


def is_constant(item: object, is_from_setup: IsFromSetup) -> bool:
    """Whether it is still right after a restore, which may make all else anew."""
    if type(item) is tuple:
        return all(is_constant(each, is_from_setup) for each in item)
    return type(item) in _SCALARS or is_from_setup(item)


def is_worth_saving(parts: Parts, is_from_setup: IsFromSetup) -> bool:
    """Whether what the epoch has made of them is small, and of kinds that the search is sure to save."""
    if not all(is_from_setup(each) or data.is_self_contained(each) for each in parts):
        return False
    unseen, seen, size = list(parts), set[int](), 0
    while unseen:
        thing = unseen.pop()
        if id(thing) in seen or is_from_setup(thing):
            continue
        seen.add(id(thing))
        if isinstance(thing, torch.Tensor) or type(thing).__module__ == "numpy":
            size += getattr(thing, "nbytes", 0)
        elif (inside := _inside(thing)) is None:
            return False
        else:
            size += 8 * len(inside)
            unseen += [each for each in inside if type(each) not in _SCALARS] if size <= _MOST_BYTES else []
        if len(seen) > _MOST_OBJECTS or size > _MOST_BYTES:
            return False
    return True


def _inside(thing: Any) -> Any:
    """None for what is not plain."""
    if type(thing) in (list, tuple):
        return thing
    if type(thing) is dict:
        return [*thing, *thing.values()]
    if rng.is_rng(thing) or isinstance(thing, type | types.ModuleType):
        return []
    if type(thing) is types.FunctionType:
        return [*(thing.__closure__ or ()), *(thing.__defaults__ or ())]
    if type(thing) is types.CellType:
        return gc.get_referents(thing)
    if type(thing) is types.MethodType:
        return [thing.__self__]
    if type(thing) is functools.partial:
        return [thing.func, thing.args, thing.keywords]
    left = kept_by_loader(thing) if isinstance(thing, DataLoader) else ()
    members = [each for name, each in attributes_of(thing).items() if name not in left]
    kind: Any = type(thing)
    is_plain = kind.__new__ is object.__new__
    return members if is_plain and hasattr(thing, "__dict__") and is_custom(thing) else None
