"""Connects a worker to its agent, and starts the runtime once the script has imported torch.

The launcher attaches before the script's first line, so that the runtime sees the whole set-up. It is dormant
until the script or transparent mode imports the library: it takes no snapshots, and an error ends it as under
torchrun.
"""

from __future__ import annotations

import gc
import importlib
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torchpass_hpc import guard
from torchpass_hpc.imports import HiddenModule, when_imported
from torchpass_hpc.setup import process
from torchpass_hpc.values.torch_internals import WRAPPERS
from torchpass_hpc.worker.held_output import HeldOutput

if TYPE_CHECKING:
    from torchpass_hpc.loop.runtime import Runtime

_ADDRESS = "TORCHPASS_AGENT"

_runtime: Runtime | None = None
_waiting_for_torch = False
_is_dormant = False
_hidden: HiddenModule | None = None
_held_output: HeldOutput | None = None
_when_started: list[Callable[[Runtime], None]] = []


def when_started(callback: Callable[[Runtime], None]) -> None:
    """Never, if no agent has started this process."""
    callback(_runtime) if _runtime else _when_started.append(callback)


def is_under_agent() -> bool:
    return _waiting_for_torch or is_started()


def is_started() -> bool:
    return _runtime is not None


def runtime() -> Runtime | None:
    if _waiting_for_torch:
        importlib.import_module("torch")
    return _runtime


def before_script() -> None:
    """As the interpreter starts."""
    global _is_dormant, _hidden, _held_output
    _begin(is_early=True)
    _held_output = HeldOutput() if os.environ.get("TORCHPASS_TRIAL") == "1" else None
    _is_dormant, _hidden = True, HiddenModule("torchpass_hpc", on_import)
    _connect_after_torch(os.environ[_ADDRESS])
    if _held_output and not guard.is_up():
        runtime()  # It refuses the trial, before the script's first line.


def on_import() -> None:
    """The script uses the library. Behind --no-python this is the first that is heard of it."""
    global _is_dormant
    if _ADDRESS not in os.environ:
        return
    _begin(is_early=False)
    process.share_with_spawned_children()
    # Taken out of the environment, so that the script's own children do not pass for this rank. It stays
    # until now, because a script that does not use the library may start a program that does.
    address, _is_dormant = os.environ.pop(_ADDRESS), False
    if not (_waiting_for_torch or (_runtime and _runtime.worker.connection.wake())):
        _connect_after_torch(address)


def _begin(is_early: bool) -> None:
    if not process.has_begun():
        process.begin(is_early)
        guard.begin(process.journal())


def _connect_after_torch(address: str) -> None:
    global _waiting_for_torch
    os.register_at_fork(after_in_child=_detach)
    is_late = "torch" in sys.modules
    # Importing torch here would hide from it the variables that the script is about to set.
    _waiting_for_torch = True
    when_imported("torch", lambda _: _start(address, is_late) if _waiting_for_torch else None)


def _start(address: str, is_late: bool) -> None:
    global _runtime, _waiting_for_torch
    _waiting_for_torch = False
    stock_hook = sys.excepthook
    if _hidden:
        _hidden.show()  # The library's own imports are no sign that the script uses it.
    from torchpass_hpc.loop.runtime import Runtime
    from torchpass_hpc.worker.connection import AgentConnection

    _runtime = Runtime(connection := AgentConnection(address, _is_dormant), _held_output)
    if _hidden and _is_dormant:
        _hidden.hide()
        own_hook = sys.excepthook
        sys.excepthook = lambda *error: (stock_hook if connection.is_dormant else own_hook)(*error)
    if is_late and (missed := _missed_wrapper()):
        _runtime.worker.protection.refuse(
            "late import",
            f"torchpass_hpc was imported after a {missed} had been made, whose state cannot be followed; "
            "import it at the top",
        )
    for callback in _when_started:
        callback(_runtime)


def _missed_wrapper() -> str:
    distributed: Any = sys.modules["torch"].distributed
    kinds = set(map(type, gc.get_objects())) if distributed.is_initialized() else ()
    return min(
        (kind.__name__ for kind in kinds if WRAPPERS & {base.__name__ for base in kind.__mro__}), default=""
    )


def _detach() -> None:
    global _runtime, _waiting_for_torch
    if _runtime:
        _runtime.detach()
    _runtime, _waiting_for_torch = None, False
