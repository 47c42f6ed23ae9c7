"""What rewritten code calls. Where no agent has started this process, each does what plain Python would."""

from __future__ import annotations

import builtins
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from types import CellType, FrameType, FunctionType
from typing import Any, Protocol

from torchpass_hpc.source.templates import CALLS
from torchpass_hpc.stored import stored_as

END = object()


class Follower(Protocol):
    """Takes the script's training loops over, under an agent."""

    def is_on_its_thread(self) -> bool: ...
    def enter(
        self, number: int, source: Iterable[Any], frame: FrameType, cells: tuple[CellType, ...]
    ) -> Any: ...
    def readable(self, source: Any, is_loops_own: bool) -> Any: ...
    def is_fault(self, error: BaseException | None) -> bool: ...


_follower: Follower | None = None
_destination: dict[int, int] = {}


def install_builtin() -> None:
    setattr(builtins, CALLS, sys.modules[__name__])


def send_loops_to(follower: Follower) -> None:
    global _follower
    _follower = follower


def _current() -> Follower | None:
    return _follower if _follower and _follower.is_on_its_thread() else None


def loop(site: int, source: Iterable[Any], closure: FunctionType) -> Any:
    """`closure` names each of the caller's variables that an inner function uses."""
    current, cells = _current(), closure.__closure__ or ()
    return (current and current.enter(site, source, sys._getframe(1), cells)) or _Ordinary(source)


def readable(source: Any, is_loops_own: bool = False) -> Any:
    """The source, or a stand-in whose iterator knows its place."""
    current = _current()
    return current.readable(source, is_loops_own) if current else source


def iterate(source: Iterable[Any]) -> Iterator[Any]:
    items: Iterable[Any] = readable(source)
    return iter(items)


def fetch(iterator: Iterator[Any]) -> Any:
    return next(iterator, END)


def pass_on_fault() -> None:
    """In an `except` block."""
    if (current := _current()) and current.is_fault(sys.exc_info()[1]):
        raise


def arrival() -> int:
    """The yield that a starting generator is to go to, or 0."""
    return _destination.pop(threading.get_ident(), 0) if _destination else 0


def send_to(generator: Iterator[Any], place: int) -> None:
    _destination[threading.get_ident()] = place
    next(generator)


@stored_as("while_loop")
class Forever:
    """The source of what was a `while` loop."""

    def __init__(self) -> None:
        self.is_over = False

    def end(self) -> None:
        self.is_over = True

    def __iter__(self) -> Forever:
        return self

    def __next__(self) -> Forever:
        if self.is_over:
            raise StopIteration
        return self


@stored_as("unopened_source")
class Unopened:
    """Opens its source only at the first item, since a loader draws its seed then."""

    def __init__(self, source: Iterable[Any]) -> None:
        is_open = isinstance(source, Iterator)
        self.source = None if is_open else source
        self.items: Iterator[Any] | None = iter(readable(source, True)) if is_open else None

    def __iter__(self) -> Unopened:
        return self

    def __next__(self) -> Any:
        if self.items is None:
            self.items = iter(readable(self.source, True))
        return next(self.items)


class _Ordinary:
    turn = nullcontext()

    def __init__(self, source: Iterable[Any]) -> None:
        self._sources = [source]

    def __enter__(self) -> _Ordinary:
        return self

    def __iter__(self) -> Iterator[Any]:
        return iter(self._sources.pop())

    def __exit__(self, *_: object) -> None:
        pass
