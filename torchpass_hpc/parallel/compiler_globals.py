"""The globals that torch.compile puts into the module of a function that it compiles.

They belong to this process's compiled code, which breaks if a restore replaces or deletes one.
"""

import functools
from types import ModuleType
from typing import Any

from torchpass_hpc.imports import when_imported

names: set[str] = set()
ALIAS = "__import_"
"""How the names begin that it gives to modules."""


@functools.cache
def watch() -> None:
    when_imported("torch._dynamo.utils", _patch)


def _patch(utils: ModuleType) -> None:
    create = utils.CleanupHook.create

    def note_then_create(scope: dict[str, Any], name: str, val: Any) -> Any:
        names.add(name)
        return create(scope, name, val)

    utils.CleanupHook.create = staticmethod(note_then_create)
