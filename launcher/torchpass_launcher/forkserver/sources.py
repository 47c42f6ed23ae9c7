"""Finds the files behind module names without running any of them."""

import importlib.util
import os
import site
import sys
import sysconfig
from importlib.machinery import ModuleSpec, PathFinder
from typing import NamedTuple


class Source(NamedTuple):
    name: str
    path: str | None  # None for a namespace package
    is_package: bool


def find_chain(name: str, first_directory: str | None) -> list[Source]:
    """What `import a.b.c` would run: a, a.b, a.b.c. It ends early at a part that is not found."""
    top, *parts = name.split(".")
    spec = _find_top_level(top, first_directory)
    chain: list[Source] = []
    current = top
    while spec:
        locations = spec.submodule_search_locations
        chain.append(Source(current, spec.origin, locations is not None))
        if not parts or locations is None:
            break
        part = parts.pop(0)
        current += f".{part}"
        spec = PathFinder.find_spec(part, list(locations))
    return chain


def find_main(name: str, first_directory: str | None) -> list[Source] | None:
    """What `python -m name` would run, if it would find it."""
    chain = find_chain(name, first_directory)
    if chain and chain[-1].is_package:
        name += ".__main__"
        chain = find_chain(name, first_directory)
    return chain if chain and chain[-1].name == name else None


def is_installed(path: str) -> bool:
    roots = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
    return path.startswith(tuple(root + os.sep for root in roots))


def _find_top_level(name: str, first_directory: str | None) -> ModuleSpec | None:
    path = sys.path
    sys.path = [first_directory, *path] if first_directory else path
    try:
        spec = importlib.util.find_spec(name)
        if spec and spec.origin is None and spec.submodule_search_locations is not None:
            # A namespace package's directories would be worked out again from the restored path.
            locations = list(spec.submodule_search_locations)
            spec = ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = locations
        return spec
    except (ImportError, ValueError):
        return None
    finally:
        sys.path = path
