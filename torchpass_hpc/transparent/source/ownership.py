"""Tells the script's own code from its libraries'."""

import functools
import os
import sys
import sysconfig
from types import CodeType, FrameType, ModuleType

_INSTALLED = {"site-packages", "dist-packages"}
_STANDARD = sysconfig.get_path("stdlib") + os.sep
# Never the script's own, even when they are run from a checkout.
_LIBRARIES = {
    *("torch", "numpy", "torchpass_hpc", "torchpass_launcher"),
    *("accelerate", "deepspeed", "lightning", "pytorch_lightning", "megatron", "torchtitan", "transformers"),
}

_claimed: list[str] = []
loaded: dict[str, ModuleType] = {}
"""The script's modules that were loaded by their path, and are not in `sys.modules`."""
adopted: set[CodeType] = set()
"""A framework's functions whose loops have been rewritten."""


def claim(place: str) -> None:
    """A package that is run with -m is the script, wherever it is installed."""
    _claimed.append(os.path.join(place, "") if os.path.isdir(place) else place)
    is_own_file.cache_clear()


@functools.cache
def is_own_file(path: str) -> bool:
    if not path.endswith(".py"):
        return False
    folders = path.split(os.sep)[:-1]
    for depth, folder in enumerate(folders, 1):
        if folder in _LIBRARIES and _is_package(os.sep.join(folders[:depth])):
            return False
    is_installed = _INSTALLED.intersection(folders) or path.startswith(_STANDARD)
    return not is_installed or path.startswith(tuple(_claimed))


def is_own_module(name: object) -> bool:
    module = loaded.get(name) or sys.modules.get(name) if isinstance(name, str) else None
    path = getattr(module, "__dict__", {}).get("__file__")
    return isinstance(path, str) and (is_own_file(path) or (name == "__main__" and _is_script(path)))


def is_own_code(code: CodeType) -> bool:
    return is_own_file(code.co_filename) or _is_script(code.co_filename)


def own_caller() -> FrameType | None:
    """The innermost frame of the script's own."""
    frame: FrameType | None = sys._getframe()
    while frame and not is_own_code(frame.f_code):
        frame = frame.f_back
    return frame


def _is_script(path: str) -> bool:
    """One without .py, or one that stands among installed files."""
    main = sys.modules["__main__"]
    return main.__spec__ is None and path == getattr(main, "__file__", None)


def _is_package(directory: str) -> bool:
    """Megatron's is a namespace package. A folder that only has a library's name holds scripts."""
    return any(os.path.exists(os.path.join(directory, *inner, "__init__.py")) for inner in ((), ("core",)))
