"""Tells the script's own code from its libraries'."""

import functools
import os
import sys
import sysconfig
from types import CodeType, FrameType, ModuleType

from torchpass_hpc.source import packages

_INSTALLED = {"site-packages", "dist-packages"}
_STANDARD = sysconfig.get_path("stdlib") + os.sep
LIBRARIES = {
    "torch": "_tensor.py",
    "numpy": "linalg",
    "torchpass_hpc": "wire",
    "torchpass_launcher": "agent",
    "accelerate": "accelerator.py",
    "deepspeed": "runtime/engine.py",
    "lightning": "fabric",
    "lightning_fabric": "fabric.py",
    "pytorch_lightning": "trainer/connectors",
    "megatron": "core",
    "torchtitan": "components",
    "transformers": "modeling_utils.py",
}
"""Never the script's own, even in a checkout. Each has what tells it from a folder that only has its name."""

_claimed: list[str] = []
callers: set[str] = set()
"""The files, among libraries' too, that call the public functions."""
loaded: dict[str, ModuleType] = {}
"""The script's modules that were loaded by their path, and are not in `sys.modules`."""
adopted: set[CodeType] = set()
"""A framework's functions whose loops have been rewritten."""


def claim(place: str) -> None:
    """A package that is run with -m is the script, wherever it is installed."""
    _claimed.append(os.path.join(place, "") if os.path.isdir(place) else place)
    is_own_file.cache_clear()


def claim_caller(frame: FrameType) -> None:
    """Code that runs the library's loops is the script's own, with its package, wherever it is installed."""
    path, package = frame.f_code.co_filename, str(frame.f_globals.get("__name__")).partition(".")[0]
    if path in callers or is_own_code(frame.f_code):
        return
    if package == "torchpass_hpc" or package in sys.stdlib_module_names:
        return
    callers.add(path)
    place = _place_of_installed(path)
    claim(os.path.join(*place) if place else path)


@functools.cache
def is_own_file(path: str) -> bool:
    if not path.endswith(".py"):
        return False
    if path in callers:
        return True
    parts = path.split(os.sep)
    for depth, folder in enumerate(parts[:-1], 1):
        if folder in LIBRARIES and os.path.exists(os.sep.join([*parts[:depth], LIBRARIES[folder]])):
            return False
    if path.startswith(tuple(_claimed)):
        return True
    if place := _place_of_installed(path):
        return packages.is_users(*place)
    return not path.startswith(_STANDARD)


def distribution_of(package: str) -> str:
    """Of an imported package. Empty if it has none."""
    members = getattr(sys.modules.get(package), "__dict__", {})
    path = members.get("__file__") or next(iter(members.get("__path__") or ()), "")
    place = _place_of_installed(path) if isinstance(path, str) else None
    return packages.distribution(*place) if place else ""


def is_own_module(name: object) -> bool:
    # torch's compiler writes modules of its own into a cache folder, which may be anywhere.
    if not isinstance(name, str) or name.startswith("torch."):
        return False
    module = loaded.get(name) or sys.modules.get(name)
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


def _place_of_installed(path: str) -> tuple[str, str] | None:
    """The folder of installed packages that it is under, and its package's entry there."""
    parts = path.split(os.sep)
    depth = max((depth for depth, folder in enumerate(parts[:-1], 1) if folder in _INSTALLED), default=0)
    return (os.sep.join(parts[:depth]), parts[depth]) if depth else None
