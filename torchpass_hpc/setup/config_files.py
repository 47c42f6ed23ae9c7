"""Gives a replacement's set-up the configuration files as the original's read them.

Other files are read as they now are: the job itself rewrites some, such as a pointer to its latest
checkpoint. What the set-up makes of those is left to the search for state, which carries it or refuses.
"""

import builtins
import functools
import io
import os
import re
import sys
from collections import Counter
from contextlib import suppress
from typing import Any

from torchpass_hpc.patching import Patches
from torchpass_hpc.setup.journal import Journal, read_file
from torchpass_hpc.setup.libraries import is_users_file

_BY_HAND = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".gin", ".env", ".jsonnet", ".json5", ".py")
_CONFIGURATION = re.compile("conf|cfg|param|setting|args|option", re.IGNORECASE)
_LARGEST = 1 << 20
_MOST = 1000


class ConfigFiles:
    """Stands in for `open` during the set-up."""

    def __init__(self, journal: Journal) -> None:
        self.edited: set[str] = set()
        self._journal = journal
        self._reads: Counter[str] = Counter()
        self._written: set[str] = set()
        self._patches = Patches()

    def install(self) -> None:
        global _installed
        _installed = self
        # A partial, like `open` and unlike a function, does not bind when a class holds it. It refers to no
        # object of this process, since a script may keep it in a variable that is carried.
        stand_in = functools.partial(_open)
        vars(stand_in).update(__name__="open", __qualname__="open")
        for module in (builtins, io):
            self._patches.set(module, "open", stand_in)
        accessor = getattr(sys.modules.get("pathlib"), "_normal_accessor", None)  # Python 3.10's.
        if accessor:
            self._patches.set(accessor, "open", stand_in)

    def end_setup(self) -> None:
        global _installed
        _installed = None
        self._patches.undo()

    def earlier_text(self, file: Any, mode: Any) -> bytes | None:
        """None if the file itself will do."""
        if not (isinstance(file, str | bytes | os.PathLike) and _is_configuration(os.fsdecode(file))):
            return None
        path = os.path.abspath(os.fsdecode(file))
        if set(str(mode)) - set("rbt"):
            self._written.add(path)
        if path in self._written or self._reads.total() >= _MOST or not is_users_file(path):
            return None
        key = f"configuration {self._reads[path]} {path}"
        self._reads[path] += 1
        now, earlier = None, self._journal.text(key)
        with suppress(OSError):
            if os.path.isfile(path) and os.path.getsize(path) <= _LARGEST:
                self._journal.add_text(key, now := read_file(path))
        if earlier is None or earlier == now:
            return None
        self.edited.add(path)
        return earlier


_installed: ConfigFiles | None = None
_stock_open: Any = open


def _open(file: Any, mode: Any = "r", *args: Any, **kwargs: Any) -> Any:
    try:
        if _installed and len(args) < 6 and (text := _installed.earlier_text(file, mode)) is not None:
            kwargs["opener"] = lambda *_: _in_memory(text)
        return _stock_open(file, mode, *args, **kwargs)
    except BaseException as error:
        error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # Hides this frame.
        raise


def _is_configuration(path: str) -> bool:
    if not path.endswith(".json"):
        return path.endswith(_BY_HAND)
    is_argument = any(path.endswith(each.rpartition("=")[2] or "\0") for each in sys.argv[1:])
    return is_argument or bool(_CONFIGURATION.search(os.sep.join(path.split(os.sep)[-2:])))


def _in_memory(text: bytes) -> int:
    descriptor = os.memfd_create("torchpass-configuration")
    os.pwrite(descriptor, text, 0)
    return descriptor
