"""Connects a worker to its agent on import, and starts the runtime once the script has imported torch."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torchpass_hpc.loop.runtime import Runtime

_runtime: Runtime | None = None
_waiting_for_torch = False


def runtime() -> Runtime | None:
    if _waiting_for_torch:
        importlib.import_module("torch")
    return _runtime


def attach() -> None:
    global _waiting_for_torch
    # Taken out of the environment, so that the script's own children do not pass for this rank.
    address = os.environ.pop("TORCHPASS_AGENT")
    os.register_at_fork(after_in_child=_detach)
    if "torch" in sys.modules:
        _start(address)
    else:
        # Importing torch here would hide from it the variables that the script is about to set.
        _waiting_for_torch = True
        sys.meta_path.insert(
            0, _AfterImport("torch", lambda: _start(address) if _waiting_for_torch else None)
        )


def _start(address: str) -> None:
    global _runtime, _waiting_for_torch
    _waiting_for_torch = False
    from torchpass_hpc.loop.agent_link import AgentLink
    from torchpass_hpc.loop.runtime import Runtime

    _runtime = Runtime(AgentLink(address))


def _detach() -> None:
    global _runtime, _waiting_for_torch
    if _runtime:
        _runtime.detach()
    _runtime, _waiting_for_torch = None, False


class _AfterImport:
    """An import hook that calls back when one module has been executed."""

    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self._name = name
        self._callback = callback
        self._searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_then_call_back(module: ModuleType) -> None:
            execute(module)
            if self in sys.meta_path:
                sys.meta_path.remove(self)
                self._callback()

        spec.loader.exec_module = execute_then_call_back  # type: ignore[method-assign]
        return spec
