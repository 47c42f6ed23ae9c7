"""Checksums by which a script is recognised, without importing it."""

import ast
import hashlib
import os
import sys
import warnings
from contextlib import suppress
from pathlib import Path

import msgspec

_WITH_DOCSTRING = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


class Identity(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The script that a snapshot was taken from."""

    script: str
    checksum: str
    """Of its bytes. Empty if the script's file could not be read."""
    arguments: str = ""
    """A checksum of the script's arguments."""
    code: str = ""
    """A checksum that leaves out comments, docstrings and layout. Empty if the script is not Python."""

    def is_same_script(self, other: "Identity") -> bool:
        """By content where both could be read, and otherwise by name."""
        if not (self.checksum and other.checksum):
            return self.script == other.script
        return self.checksum == other.checksum or bool(self.code and self.code == other.code)


def identify(script: str, is_module: bool) -> Identity:
    name = os.fsencode(script if is_module else Path(script).name).decode(errors="replace")
    if (source := read_script(script, is_module)) is None:
        return Identity(name, "")
    return Identity(name, hashlib.sha256(source).hexdigest(), code=_code_checksum(source))


def read_script(script: str, is_module: bool) -> bytes | None:
    """Not through importlib, which would import the packages above a module."""
    stems = (Path(root, *script.split(".")) for root in (".", *sys.path))
    modules = (file for stem in stems for file in (stem / "__main__.py", Path(f"{stem}.py")))
    for file in modules if is_module else [Path(script)]:
        with suppress(OSError):
            if file.is_file():
                return file.read_bytes()
    return None


def _code_checksum(source: bytes) -> str:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The workers will print them.
            tree = ast.parse(source)
        for node in ast.walk(tree):
            if isinstance(node, _WITH_DOCSTRING) and ast.get_docstring(node) is not None:
                del node.body[0]
        return hashlib.sha256(ascii(ast.dump(tree)).encode()).hexdigest()
    except (SyntaxError, ValueError, RecursionError):
        return ""
