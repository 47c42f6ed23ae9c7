"""Which values from the set-up stay each process's own, for as long as the script leaves them unchanged.

All others are carried, changed or not: a replacement's set-up may have found a checkpoint, or made up a name.
"""

import functools
import os
import re
import stat
import sys
import tempfile
import types
from contextlib import suppress
from typing import Any, NamedTuple

import psutil

from torchpass_hpc.catalog import kinds
from torchpass_hpc.guard.twins import own_names
from torchpass_hpc.source import name_usage
from torchpass_hpc.source.user_code import is_own_code, is_own_module
from torchpass_hpc.stored import stored_as

Facts = dict[str, object]
"""What a value has of its process, as in `{"pid": 4711}`."""

_DESCRIPTOR = re.compile(r"(^|_)(fd|fileno)$", re.I)
_PLACES = ("MASTER_ADDR", "MASTER_PORT", "SLURMD_NODENAME", "CUDA_VISIBLE_DEVICES")
_LONGEST_PATH = 4096
_PORTS = range(1024, 1 << 16)


@stored_as("process_value")
class ProcessValue(NamedTuple):
    """In a graph, a value from the set-up that seems to describe its process.

    That may be chance. It is not if the other process's set-up has put the same facts about itself there.
    """

    value: Any
    facts: Facts

    def gives_way_to(self, own: "ProcessValue") -> bool:
        """A file or folder that is merely named after the process goes on under the job's name."""
        is_name = self.facts.keys() <= own_names().keys() and isinstance(self.value, str | os.PathLike)
        if is_name and any(is_a(self.value) and is_a(own.value) for is_a in (os.path.isdir, os.path.isfile)):
            return False
        return any(own.facts.get(name, fact) != fact for name, fact in self.facts.items())


class ProcessFacts:
    """What this process knows about itself at the end of its set-up."""

    def __init__(self) -> None:
        self._places = {name: os.environ[name] for name in _PLACES if os.environ.get(name)}
        self._temporary = os.path.join(tempfile.gettempdir(), "")

    def facts_in(self, key: object, value: Any) -> Facts:
        if type(value) is int:
            return self._in_number(key, value)
        if kinds.is_scalar(value) and isinstance(value, str | os.PathLike):
            text = os.fsdecode(value)
            return self._in_text(text) if len(text) <= _LONGEST_PATH else {}
        return {}

    def _in_number(self, key: object, number: int) -> Facts:
        found = {"pid": number == os.getpid(), "parent": number == os.getppid()}
        if number in _PORTS:
            found["port"] = str(number) == self._places.get("MASTER_PORT") or number in self._ports
        # Nearly any small number is an open descriptor, so here the name has to agree.
        if isinstance(key, str) and (_DESCRIPTOR.search(key) or name_usage.is_given_a_fileno(key)):
            found["descriptor"] = os.path.lexists(f"/proc/self/fd/{number}")
        return {name: number for name, is_so in found.items() if is_so}

    def _in_text(self, text: str) -> Facts:
        words = {**own_names(), **{name: self._places.get(name, "") for name in _PLACES[:2]}}
        facts: Facts = {name: word for name, word in words.items() if word and _has_word(text, word)}
        facts |= {name: text for name, place in self._places.items() if text == place}
        if text in self._addresses:
            facts["address"] = text
        if text.startswith(self._temporary) and (path := self._made_by_tempfile(text)):
            facts["temporary"] = path
        return facts

    def _made_by_tempfile(self, path: str) -> str:
        """The innermost such file or folder on the path. Only its owner may use it."""
        while len(path) > len(self._temporary):
            with suppress(OSError, ValueError):
                is_private = stat.S_IMODE(os.stat(path).st_mode) in (0o600, 0o700)
                if is_private and re.search("[a-z0-9_]{8}", os.path.basename(path)):
                    return path
            path = os.path.dirname(path)
        return ""

    @functools.cached_property
    def _ports(self) -> set[int]:
        """Those that its sockets are bound to."""
        process = psutil.Process()
        with suppress(psutil.Error, OSError):
            connections = (getattr(process, "net_connections", None) or process.connections)()
            return {each.laddr.port for each in connections if each.laddr and not each.raddr}
        return set()

    @functools.cached_property
    def _addresses(self) -> set[str]:
        with suppress(OSError):
            return {each.address for found in psutil.net_if_addrs().values() for each in found}
        return set()


def names_this_process(text: str) -> bool:
    return any(_has_word(text, word) for word in own_names().values())


def _has_word(text: str, word: str) -> bool:
    return word in text and bool(re.search(rf"(?<![^\W_]){re.escape(word)}(?![^\W_])", text))


def is_mere_code(value: Any) -> bool:
    """A module, or a function or class that remembers nothing."""
    if type(value) is types.FunctionType:
        if value.__closure__ and value.__code__.co_freevars != ("__class__",):
            return (
                not is_own_code(value.__code__) and is_importable(value) and "__wrapped__" not in vars(value)
            )
        defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        is_bare = not vars(value) and all(map(kinds.is_scalar, defaults))
        return is_bare or not is_own_code(value.__code__)
    if isinstance(value, type):
        return not is_own_module(value.__module__)
    return isinstance(value, types.ModuleType)


def is_importable(value: Any) -> bool:
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    return isinstance(name, str) and look_up(module, name) is value


def look_up(module: object, name: str) -> Any:
    found: Any = sys.modules.get(module) if isinstance(module, str) else None
    for part in filter(None, name.split(".")):
        is_private = isinstance(found, type) and part.startswith("__") and not part.endswith("__")
        found = getattr(found, f"_{found.__name__.lstrip('_')}{part}" if is_private else part, None)
    return found
