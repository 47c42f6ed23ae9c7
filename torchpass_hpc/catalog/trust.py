"""Which installed packages are watched, and which are trusted to keep only caches and resources."""

import functools
import importlib.metadata
import re
import sys
import types
from collections import OrderedDict, defaultdict
from contextlib import suppress
from typing import Any

from torchpass_hpc.catalog import kinds
from torchpass_hpc.source import user_code

_HOLDERS = (object, dict, list, tuple, OrderedDict, defaultdict, types.SimpleNamespace)
_NEUTRAL = ("builtins", "abc", "typing", "types", "collections", "collections.abc")
# Beside the frameworks, the standard library and what `kinds` leaves to each process.
_TOOLS = """
    datasets pandas polars scipy PIL omegaconf hydra google numba setuptools pkg_resources _distutils_hack
    pytest _pytest xdist coverage debugpy IPython sqlalchemy alembic boto3 botocore s3fs gcsfs azure
""".split()  # noqa: SIM905


def is_watched_code(code: Any) -> bool:
    """A module is watched under its own name, and not where it has been imported."""
    if type(code) is types.FunctionType:
        return is_watched(code.__globals__.get("__name__"))
    return issubclass(type(code), type) and is_watched(vars(code).get("__module__"))


def is_watched(module: object) -> bool:
    if not isinstance(module, str) or _is_trusted(package(module)) or module.startswith("__"):
        return False
    return not user_code.is_own_module(module)


def is_trusted_module(module: str) -> bool:
    return _is_trusted(package(module)) and not user_code.is_own_module(module)


@kinds.per_type
def is_plain_holder(kind: type) -> bool:
    """A container, or a class of a watched library's that does not extend a trusted one, such as a pool."""
    is_open = kinds.native_base(kind) in _HOLDERS and kind is not object
    return is_open and all(
        is_watched(base.__module__) or base.__module__ in _NEUTRAL for base in kind.__mro__
    )


def package(module: str) -> str:
    return module.partition(".")[0]


@functools.cache
def _is_trusted(name: str) -> bool:
    """Python, torch, the frameworks and the trackers, with what they require.

    Their globals are caches and resources, but for what the process settings, `rng` and the adapters carry.
    """
    if name in sys.stdlib_module_names or name in user_code.LIBRARIES or name in _TOOLS:
        return True
    if kinds.is_process_local_name(f"{name}."):
        return True
    return _normal(user_code.distribution_of(name) or name) in _required()


@functools.cache
def _required() -> set[str]:
    found: set[str] = set()
    waiting = [*user_code.LIBRARIES, *_TOOLS, *kinds.process_local_packages()]
    for name in waiting:
        if (normal := _normal(name)) not in found and normal not in sys.stdlib_module_names:
            found.add(normal)
            with suppress(importlib.metadata.PackageNotFoundError, ValueError):
                requirements = importlib.metadata.requires(name) or ()
                waiting += (re.split(r"[^\w.-]", each)[0] for each in requirements if "extra" not in each)
    return found


def _normal(distribution: str) -> str:
    return re.sub(r"[-.]", "_", distribution).lower()
