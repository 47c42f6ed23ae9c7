"""What the search for state leaves to the script, which has told the library how to save it."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchpass_hpc.state.registry import StateRegistry

_DEEPEST_CALL = 3


class Exemptions:
    """None by default. A script that uses the library's loops gets a subclass."""

    def is_saved_elsewhere(self, thing: object) -> bool:
        """Whether the search must not look inside it."""
        return False

    def excuses(self, holders: Sequence[object], labels: Sequence[Any], thing: object) -> bool:
        """Whether an object that the search cannot save is no reason to refuse the script.

        `holders` and `labels` are the way to it from the roots.
        """
        return False

    def stays(self, own: object, saved: object) -> bool:
        """Whether a plain value of this process's is to be kept in place of the one that was saved."""
        return False


class RegisteredExemptions(Exemptions):
    """Excuses what a registered object saves itself. The search still saves all that it can see into."""

    def __init__(self, registry: StateRegistry) -> None:
        self._registry = registry

    def excuses(self, holders: Sequence[object], labels: Sequence[Any], thing: object) -> bool:
        if any(self._registry.has(each) and _saves_itself(each) for each in (*holders, thing)):
            return True
        if any(map(_has_extra_state, holders)) and any(map(self._registry.has, holders)):
            return True
        name = next((each for each in reversed(labels) if isinstance(each, str)), None)
        if labels[-1:] == ["value"] and str(labels[-2]).startswith("__cell "):
            name = labels[-2].removeprefix("__cell ").removesuffix("__")
        kinds = [type(each) for each in holders]
        return any(
            name in _names_used(load, kinds, _DEEPEST_CALL) for load in self._registry.load_functions()
        )


def _saves_itself(thing: object) -> bool:
    """A module's `state_dict` has only its tensors, and a container's elements are saved one by one."""
    return hasattr(type(thing), "load_state_dict") and not isinstance(thing, torch.nn.Module)


def _has_extra_state(thing: object) -> bool:
    stock = torch.nn.Module.set_extra_state
    return isinstance(thing, torch.nn.Module) and type(thing).set_extra_state is not stock


def _names_used(function: Callable[..., Any], kinds: list[type], depth: int) -> set[str]:
    """By a function, and by the functions and the methods of those classes that it names."""
    function = getattr(function, "func", function)
    codes = [function.__code__] if hasattr(function, "__code__") else []
    names: set[str] = set()
    while codes:
        code = codes.pop()
        names.update(code.co_names, code.co_freevars)
        codes += filter(inspect.iscode, code.co_consts)
    called = [function.__globals__.get(name) for name in names]
    called += [inspect.getattr_static(kind, name, None) for kind in kinds for name in names]
    inner = filter(inspect.isfunction, called if depth else ())
    return names.union(*(_names_used(each, kinds, depth - 1) for each in inner))
