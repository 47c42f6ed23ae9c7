"""Lets `torchpass-run` move this rank to another node. Under any other launcher it does nothing."""

import os as _os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchpass_hpc.api import epochs, is_replacement, protect, register, step, steps

__all__ = ["epochs", "is_replacement", "protect", "register", "step", "steps"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from torchpass_hpc import api

    globals()[name] = value = getattr(api, name)
    return value


if "TORCHPASS_AGENT" in _os.environ:
    from torchpass_hpc.attach import on_import as _on_import

    _on_import()
