"""Goes through a model's modules once, where torch's own functions would each do so again."""

from collections.abc import Mapping

import torch
from torch.nn import Module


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


def with_extra_state(root: Module) -> dict[str, Module]:
    return {
        name: module
        for name, module in root.named_modules()
        if type(module).get_extra_state is not Module.get_extra_state
    }
