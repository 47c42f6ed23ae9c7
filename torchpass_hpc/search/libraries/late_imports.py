"""Gives a module that is imported during training its baseline, before anything can use it."""

import functools
import threading
import types
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Protocol

from torchpass_hpc.imports import around_each_import


class Watcher(Protocol):
    def begin_import(self) -> None:
        """Before an import that no other has begun."""

    def watch(self, names: Iterable[str]) -> None:
        """After it, with all the modules that it has run."""


_watchers: "weakref.WeakSet[Watcher]" = weakref.WeakSet()
_thread = threading.local()


def report_to(watcher: Watcher) -> None:
    _follow_imports()
    _watchers.add(watcher)


@functools.cache
def _follow_imports() -> None:
    around_each_import(_with_baseline)


@contextmanager
def _with_baseline(module: types.ModuleType) -> Iterator[None]:
    imported = vars(_thread).setdefault("imported", [])
    is_outermost = not imported
    imported.append(module.__name__)
    for watcher in list(_watchers) if is_outermost else ():
        watcher.begin_import()
    try:
        yield
    finally:
        if is_outermost:
            del _thread.imported
            for watcher in list(_watchers):
                watcher.watch(imported)
