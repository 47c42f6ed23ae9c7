"""Tells whether a package in `site-packages` is the user's own project, or a library.

A mistake costs no bit. The globals of a library are watched too, and a loop that is not found is refused.
"""

import ast
import functools
import importlib.metadata
import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_METADATA = (".dist-info", ".egg-info")
_OF_THE_ENVIRONMENT = ("_", "sitecustomize", "usercustomize", "apport")
"""What Python runs as it starts, such as `_virtualenv`, has no metadata either."""
_STEP = re.compile(rb"\.step\(")
_BACKWARD = re.compile(rb"\.backward\(|\.zero_grad\(")


@functools.cache
def is_users(site: str, entry: str) -> bool:
    """`entry` is the package's folder or file in `site`."""
    path, name = Path(site, entry), entry.removesuffix(".py")
    if not path.exists() or name.startswith(_OF_THE_ENVIRONMENT):
        return False
    metadata = _metadata(site, entry)
    origin = _origin(metadata) if metadata else {}
    if metadata and not origin:  # It has come from an index.
        return _imported_by_script() == {name} and _trains(path)
    is_from_folder = not metadata or ("dir_info" in origin and not _is_built_by_site())
    return (is_from_folder and not any(_files(path, ".so"))) or _trains(path)


def distribution(site: str, entry: str) -> str:
    """The name under which it was installed, if that is known."""
    metadata = _metadata(site, entry)
    return metadata.stem.partition("-")[0] if metadata else ""


def _metadata(site: str, entry: str) -> Path | None:
    name = entry.removesuffix(".py")
    named = (each for each in _distributions(site) if re.split("[-.]", each.name)[0].lower() == name.lower())
    return next(named, None) or _providers(site).get(name)


@functools.cache
def _distributions(site: str) -> list[Path]:
    with suppress(OSError):
        return [Path(site, each) for each in sorted(os.listdir(site)) if each.endswith(_METADATA)]
    return []


@functools.cache
def _providers(site: str) -> dict[str, Path]:
    """For packages that are not called as their distribution is."""
    return {
        name: each
        for each in _distributions(site)
        for listing in ("top_level.txt", "RECORD")
        for name in set(re.findall(r"^\w+", _read(each / listing).decode(errors="replace"), re.M))
    }


def _origin(metadata: Path) -> dict[str, object]:
    """Empty unless it was installed from a folder, a file or a repository. Conda leaves its builder's."""
    with suppress(ValueError):
        if _read(metadata / "INSTALLER").strip() != b"conda":
            return dict(json.loads(_read(metadata / "direct_url.json")))
    return {}


@functools.cache
def _is_built_by_site() -> bool:
    """Spack and EasyBuild install every library from a folder, as a user does a project."""
    with suppress(importlib.metadata.PackageNotFoundError):
        return bool(importlib.metadata.distribution("torch").read_text("direct_url.json"))
    return False


@functools.cache
def _imported_by_script() -> set[str]:
    """By one that does not train itself, but for the standard library. An entry point imports one package."""
    names: set[str] = set()
    with suppress(SyntaxError, ValueError, IndexError):
        text = _read(Path(sys.argv[0]))
        for node in () if _STEP.search(text) else ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import):
                names.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                names.add(node.module or "")
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names - {"torch", "torchpass_hpc"}


def _trains(package: Path) -> bool:
    return any(_STEP.search(text) and _BACKWARD.search(text) for text in map(_read, _files(package, ".py")))


def _files(package: Path, suffix: str) -> Iterator[Path]:
    return package.rglob(f"*{suffix}") if package.is_dir() else iter([package] * (package.suffix == suffix))


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""
