"""Gives the script's raw file descriptors a type of their own, so that none is restored as a mere number.

In a new process that number would lead to another file, or to none.
"""

import functools
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torchpass_hpc.imports import when_imported
from torchpass_hpc.refusal import Refusal
from torchpass_hpc.setup.libraries import is_users_frame, package_of
from torchpass_hpc.stored import stored_as

_ONLY_AT_FIRST = os.O_CREAT | os.O_EXCL | os.O_TRUNC


class Descriptor(int):
    """It is saved as its file and its offset. With no path, as for a pipe, each process keeps its own."""

    _path: str
    _flags: int
    _file: os.stat_result | None

    def __new__(cls, number: int, path: str = "", flags: int = 0) -> "Descriptor":
        made = super().__new__(cls, number)
        made._path, made._flags, made._file = path, flags, os.fstat(number) if number >= 0 else None
        return made

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        if package_of(sys._getframe(1)) != "torchpass_hpc":  # The script may send it to a forked child.
            return int, (int(self),)
        if not self._is_open():
            return _reopen, (None, 0)
        offset = None
        if self._path and not (self._flags & os.O_APPEND or os.path.isdir(self._path)):
            with suppress(OSError):
                offset = os.lseek(self, 0, os.SEEK_CUR)
        return _reopen, (self._path, self._flags), None if offset is None else (offset,)

    def __setstate__(self, state: tuple[int]) -> None:
        os.lseek(self, state[0], os.SEEK_SET)

    def __copy__(self) -> "Descriptor":
        return self

    def __deepcopy__(self, _: object) -> "Descriptor":
        return self

    def _is_open(self) -> bool:
        """Its number may have gone to another file since. A rollback may have replaced its own."""
        with suppress(OSError):
            now = os.fstat(self)
            return bool(self._file and os.path.samestat(now, self._file)) or os.path.samestat(
                now, os.stat(self._path)
            )
        return False


@stored_as("raw_descriptor")
def _reopen(path: str | None, flags: int) -> Descriptor:
    if path is None:
        return Descriptor(-1)
    if not path:
        raise Refusal(
            "a pipe or a temporary file that was opened during training is kept as a descriptor, and a new "
            "process would lack it. Open it before the training loop"
        )
    return Descriptor(os.open(path, flags), path, flags)


def install() -> None:
    _mark(os, "open", _opened)
    os.supports_dir_fd.add(os.open)
    _mark(os, "dup", lambda number, old: Descriptor(number))
    _mark(os, "pipe", lambda ends: tuple(map(Descriptor, ends)))
    when_imported(
        "tempfile",
        lambda module: _mark(module, "mkstemp", lambda made, *_, **__: (Descriptor(made[0]), made[1])),
    )


def _opened(number: int, path: Any, flags: int, mode: int = 0, *, dir_fd: int | None = None) -> Descriptor:
    has_name = dir_fd is None and flags & os.O_TMPFILE != os.O_TMPFILE
    return Descriptor(number, os.path.abspath(os.fsdecode(path)) if has_name else "", flags & ~_ONLY_AT_FIRST)


def _mark(module: object, name: str, mark: Callable[..., Any]) -> None:
    stock = getattr(module, name)

    @functools.wraps(stock, updated=())
    def marking(*args: Any, **kwargs: Any) -> Any:
        made, caller = stock(*args, **kwargs), sys._getframe().f_back
        return mark(made, *args, **kwargs) if caller and is_users_frame(caller) else made

    del marking.__wrapped__
    setattr(module, name, marking)
