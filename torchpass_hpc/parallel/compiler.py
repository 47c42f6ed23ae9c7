"""What torch.compile has done in this process, asked without importing it."""

import functools
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from torchpass_hpc.imports import when_imported
from torchpass_hpc.parallel import fsdp1
from torchpass_hpc.patching import InstanceTracker

own_globals: set[str] = set()
"""What torch.compile has put into modules. Its compiled code breaks if a restore replaces or deletes one."""
MODULE_ALIAS = "__import_"
"""How the names begin that it gives to modules."""


class Compiler:
    def __init__(self) -> None:
        _watch_globals()
        self._wrappers: list[InstanceTracker[Module]] = []
        when_imported(
            "torch._dynamo.eval_frame",
            lambda module: self._wrappers.append(InstanceTracker(module.OptimizedModule)),
        )

    def graphs(self) -> int:
        counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
        return int(counters["stats"]["unique_graphs"]) if "stats" in counters else 0

    def models(self, known: Mapping[str, Module]) -> dict[str, Module]:
        """The outermost modules that run compiled code, where a pass through one leaves nothing hidden."""
        compiled = [wrapper for instances in self._wrappers for wrapper in instances.alive()]
        roots = {**known, **{f"compiled/{number}": each for number, each in enumerate(compiled)}}
        inner = {id(each) for root in roots.values() for each in root.modules() if each is not root}
        held = {id(each) for root in known.values() for each in root.modules()}
        names = {id(root): name for name, root in roots.items() if id(root) not in inner}
        return {
            name: root
            for name in names.values()
            if (root := roots[name])._compiled_call_impl is None  # Its hooks would be compiled too.
            and any(each in compiled or each._compiled_call_impl for each in root.modules())
            and all(id(each) in held or each in compiled for each in root.modules())
            and _is_plain(root)
        }


def may_autotune() -> bool:
    """Whether Inductor has compiled anything, and is free to time kernels that round differently."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    is_deterministic = getattr(sys.modules.get("torch._inductor.config"), "deterministic", False)
    is_deterministic |= torch.are_deterministic_algorithms_enabled()
    return bool(counters.get("inductor")) and not is_deterministic


def _is_plain(root: Module) -> bool:
    wrappers = [each for each in root.modules() if isinstance(each, DistributedDataParallel)]
    return (
        all(type(each) is torch.nn.Parameter for each in root.parameters())
        and not any(each.static_graph or each._comm_hooks for each in wrappers)
        and not fsdp1.is_inside(root)
    )


@functools.cache
def _watch_globals() -> None:
    when_imported("torch._dynamo.utils", _patch)


def _patch(utils: ModuleType) -> None:
    create = utils.CleanupHook.create

    def note_then_create(scope: dict[str, Any], name: str, val: Any) -> Any:
        own_globals.add(name)
        return create(scope, name, val)

    utils.CleanupHook.create = staticmethod(note_then_create)
