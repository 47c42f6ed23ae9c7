"""Keeps torch and NumPy out of a forked worker's sight until the script imports them."""

import copy
import os
import sys
import warnings
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

from torchpass_launcher.forkserver.variables import READ_LATE, differing

# Each package, with those that importing it brings in.
PACKAGES = {"numpy": ("numpy",), "torch": ("numpy", "torch")}
_READ_AT_START = ("PYTHONHASHSEED", "LD_PRELOAD")


class HiddenPackages:
    """An import hook, gone after `import torch`. That moment shows whatever the inspection missed."""

    def __init__(self, startup_filters: list[Any]) -> None:
        self._env = dict(os.environ)
        self._modules: dict[str, dict[str, ModuleType]] = {package: {} for package in PACKAGES}
        for name in list(sys.modules):
            if (package := name.partition(".")[0]) in PACKAGES:
                self._modules[package][name] = sys.modules.pop(name)
        self._filters = [entry for entry in warnings.filters if entry not in startup_filters]
        _set_filters(startup_filters)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        module = self._modules.get(name, {}).get(name)
        if module is None or module.__spec__ is None:
            return None
        spec = copy.copy(module.__spec__)
        spec.loader = _RevealingLoader(self, name, str(spec.origin))
        return spec

    def reveal(self, name: str) -> None:
        for package in PACKAGES[name]:
            sys.modules.update(self._modules.pop(package, {}))
        _set_filters([*self._filters, *warnings.filters])
        self._filters = []
        if name == "torch" and self in sys.meta_path:
            sys.meta_path.remove(self)
            self._check_environment()

    def _check_environment(self) -> None:
        # Starting again would repeat whatever the script has done so far, so this can only repair and tell.
        missed = [name for name in differing(self._env, dict(os.environ)) if not name.startswith(READ_LATE)]
        missed = [name for name in missed if name not in _READ_AT_START]
        threads = os.environ.get("OMP_NUM_THREADS", "")
        if "OMP_NUM_THREADS" in missed and threads.isdecimal() and int(threads):
            sys.modules["torch"].set_num_threads(int(threads))
        if missed:
            print(
                f"torchpass: warning: the script set {', '.join(missed)} before importing torch, but torch "
                "was loaded ahead and may not see it. Export it first, or set TORCHPASS_COLD_START=1.",
                file=sys.stderr,
            )


class _RevealingLoader(SourceFileLoader):
    def __init__(self, hidden: HiddenPackages, name: str, path: str) -> None:
        super().__init__(name, path)
        self._hidden = hidden

    def exec_module(self, module: ModuleType) -> None:
        """An import returns whatever this leaves in sys.modules."""
        self._hidden.reveal(self.name)


def _set_filters(filters: list[Any]) -> None:
    warnings.resetwarnings()  # also forgets which warnings were shown under the old filters
    current: Any = warnings.filters
    current.extend(filters)
