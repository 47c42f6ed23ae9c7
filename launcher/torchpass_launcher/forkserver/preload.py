"""Imports what workers will share, and records what the imports looked at."""

import gc
import importlib
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from torchpass_launcher.errors import UsageError

# DDP's constructor and every optimizer import these, which takes as long as torch itself.
EXTRA_MODULES = ("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor")
# A hundred files that a replacement would read while its peers wait. Importing them patches nothing.
LIBRARY = "torchpass_hpc.loop.runtime"
STARTUP = "torchpass_hpc.startup"
GUARD = "torchpass_hpc.guard"


class Preload:
    """The server's imports, and the variables and modules that they have looked at."""

    def __init__(self, startup_modules: frozenset[str]) -> None:
        self.env = dict(os.environ)
        self.variables_read: set[str] = set()
        self.has_extras = False
        self.startup_filters = list(warnings.filters)
        self._startup_modules = startup_modules
        self._modules_sought: set[str] = set()

    def import_torch(self, nproc_per_node: str) -> None:
        # OpenMP reads its thread count as it loads, and torchrun's rule for it can run only afterwards.
        guess = "OMP_NUM_THREADS" not in os.environ and _probably_several(nproc_per_node)
        if guess:
            os.environ["OMP_NUM_THREADS"] = "1"
        try:
            self._import("torch", "torch.distributed.run", STARTUP)
        except Exception as error:
            raise UsageError(
                f"{sys.executable} cannot import torch ({error}). Install torch 2.10 or later there."
            ) from error
        self.env = dict(os.environ)
        if guess:
            del os.environ["OMP_NUM_THREADS"]

    def import_extras(self) -> None:
        self.has_extras = True
        self._import(*EXTRA_MODULES, LIBRARY)

    def module_names(self) -> set[str]:
        """Top-level modules that were imported or tried without the script's directory on the path."""
        names = self._modules_sought | (sys.modules.keys() - self._startup_modules)
        return {name for name in names if "." not in name and not name.startswith(("torchpass_", "__"))}

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        self._modules_sought.add(name)

    def _import(self, *names: str) -> None:
        # The collector finds little here, and in a worker its passes would copy every shared page.
        gc.disable()
        sys.meta_path.insert(0, self)
        try:
            with _recording_reads(self.variables_read):
                for name in names:
                    importlib.import_module(name)
        finally:
            sys.meta_path.remove(self)
            gc.freeze()
            gc.enable()


@contextmanager
def _recording_reads(names: set[str]) -> Iterator[None]:
    environ_class: Any = type(os.environ)
    original = environ_class.__getitem__

    def recording(environ: object, name: str | bytes) -> object:
        if not _tqdm_passes_over(os.fsdecode(name), sys._getframe(1)):
            names.add(os.fsdecode(name))
        return original(environ, name)

    environ_class.__getitem__ = recording
    try:
        yield
    finally:
        environ_class.__getitem__ = original


def _tqdm_passes_over(name: str, reader: FrameType) -> bool:
    """torch imports tqdm wherever that is installed, and tqdm goes through all variables for its own."""
    is_scan = reader.f_code.co_name == "__iter__"
    by_tqdm = reader.f_back is not None and reader.f_back.f_globals.get("__name__") == "tqdm.utils"
    return is_scan and by_tqdm and not name.upper().startswith("TQDM_")


def _probably_several(nproc_per_node: str) -> bool:
    try:
        return int(nproc_per_node) > 1
    except ValueError:
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
        return nproc_per_node == "cpu" or not gpus or "," in gpus
