"""Goes through a model's modules once, where torch's own functions would each do so again."""

import weakref
from collections.abc import Collection, Mapping
from operator import attrgetter, is_
from typing import Any

import torch
from torch.nn import Module

_LISTING = ("modules", "named_modules", "named_parameters", "named_buffers", "parameters", "buffers")
_SAVING = ("state_dict", "_save_to_state_dict", "get_extra_state")
_METHODS = attrgetter("_version", *_LISTING, *_SAVING)


class ModuleIndex:
    """What `named_modules`, `named_parameters` and `named_buffers` give, under the name of each root."""

    def __init__(self, roots: Mapping[str, Module]) -> None:
        self.modules: dict[str, Module] = {}
        self.parameters: dict[str, torch.Tensor] = {}
        self.buffers: dict[str, torch.Tensor] = {}
        seen: set[int] = set()
        for prefix, root in roots.items():
            if id(root) not in seen:
                seen.add(id(root))
                self._add(prefix, root)

    def _add(self, prefix: str, root: Module) -> None:
        modules = dict(root.named_modules(prefix=prefix))
        self.modules.update(modules)
        kind = type(root)
        if (kind.named_parameters, kind.named_buffers) != (Module.named_parameters, Module.named_buffers):
            self.parameters.update(root.named_parameters(prefix))
            self.buffers.update(root.named_buffers(prefix))
            return
        for found, attribute in ((self.parameters, "_parameters"), (self.buffers, "_buffers")):
            seen = {id(None)}
            for path, module in modules.items():
                for name, tensor in getattr(module, attribute).items():
                    if id(tensor) not in seen:
                        seen.add(id(tensor))
                        found[f"{path}.{name}"] = tensor


class Outline:
    """All that `ModuleIndex` and a stock `state_dict` read from some models, apart from the tensors' forms.

    It reads again only the modules that the search does not vouch for, and holds none.
    """

    def __init__(self, roots: list[Module], unchanged: Collection[int]) -> None:
        """`unchanged` are ids. It is good for as long as those objects stay so."""
        found = list({id(each): each for root in roots for each in Module.modules(root)}.values())
        self._roots = list(map(weakref.ref, roots))
        self._kinds = list(set(map(type, found)))
        self._methods = list(map(_METHODS, self._kinds))
        self._others = [
            (weakref.ref(each), _tables(each)) for each in found if not _is_among(each, unchanged)
        ]
        self.has_stock_listing = all(_is_stock(each, _LISTING) for each in found)
        self.has_stock_state_dict = self.has_stock_listing and all(
            _is_stock(each, _SAVING) and not (each._state_dict_hooks or each._state_dict_pre_hooks)
            for each in found
        )

    def is_still_of(self, roots: list[Module]) -> bool:
        if len(roots) != len(self._roots) or not all(map(is_, roots, (each() for each in self._roots))):
            return False
        return list(map(_METHODS, self._kinds)) == self._methods and all(
            (module := find()) is not None and _tables(module) == tables for find, tables in self._others
        )


def _is_among(module: Module, ids: Collection[int]) -> bool:
    """The search vouches for a module's layers and parameters along with it, and for its buffers apart."""
    tables = filter(None, (module._buffers, module._non_persistent_buffers_set))
    return all(id(each) in ids for each in (module, *tables))


def _is_stock(module: Module, names: tuple[str, ...]) -> bool:
    methods = (getattr(type(module), name) for name in names)
    is_torchs = all(getattr(each, "__globals__", {}).get("__name__") == Module.__module__ for each in methods)
    return is_torchs and vars(module).keys().isdisjoint(names)


def _tables(module: Module) -> Any:
    tables = (module._modules, module._parameters, module._buffers)
    held = [[(name, id(each)) for name, each in table.items()] for table in tables]
    hooks = len(module._state_dict_hooks), len(module._state_dict_pre_hooks)
    own = vars(module).keys() & {*_LISTING, *_SAVING}
    return id(type(module)), module.training, held, hooks, own, set(module._non_persistent_buffers_set)


def with_extra_state(root: Module) -> dict[str, Module]:
    return {
        name: module
        for name, module in root.named_modules()
        if type(module).get_extra_state is not Module.get_extra_state
    }
