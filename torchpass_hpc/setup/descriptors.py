"""Gives the script's raw file descriptors a type of their own, so that none is restored as a mere number.

In a new process that number would lead to another file, or to none.
"""

import functools
import os
import posix
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torchpass_hpc.imports import when_imported
from torchpass_hpc.setup.libraries import is_users_frame


class Descriptor(int):
    """A number that remembers which file it was opened for. `path` is the one that the script gave."""

    path: str
    status: os.stat_result | None

    def __new__(cls, number: int, path: str = "") -> "Descriptor":
        made = super().__new__(cls, number)
        made.path, made.status = path, os.fstat(number) if number >= 0 else None
        _latest[int(number)] = made
        return made

    def __reduce__(self) -> tuple[Any, ...]:
        """The script may send it to a forked child."""
        return int, (int(self),)

    def __copy__(self) -> "Descriptor":
        return self

    def __deepcopy__(self, _: object) -> "Descriptor":
        return self

    def is_open(self) -> bool:
        """Its number may have gone to another file since. A rollback may have replaced its own."""
        with suppress(OSError):
            now = os.fstat(self)
            if self.status and os.path.samestat(now, self.status):
                return True
            return os.path.samestat(now, os.stat(self.path))
        return False


_latest: dict[int, Descriptor] = {}


def is_scripts(number: int) -> bool:
    """Whether the script has opened it, and not a library."""
    return number in _latest and _latest[number].is_open()


def install() -> None:
    _mark([os, posix], "open", lambda number, path, *_, **__: Descriptor(number, os.fsdecode(path)))
    os.supports_dir_fd.add(os.open)
    _mark([os, posix], "dup", lambda number, _: Descriptor(number))
    _mark([os, posix], "pipe", lambda ends: tuple(map(Descriptor, ends)))
    when_imported(
        "tempfile",
        lambda module: _mark([module], "mkstemp", lambda made, *_, **__: (Descriptor(*made), made[1])),
    )


def _mark(modules: list[object], name: str, mark: Callable[..., Any]) -> None:
    stock, is_finalizing = getattr(modules[0], name), sys.is_finalizing

    @functools.wraps(stock, updated=())
    def marking(*args: Any, **kwargs: Any) -> Any:
        made, caller = stock(*args, **kwargs), None if is_finalizing() else sys._getframe().f_back
        return mark(made, *args, **kwargs) if caller and is_users_frame(caller) else made

    del marking.__wrapped__
    for module in modules:
        setattr(module, name, marking)
