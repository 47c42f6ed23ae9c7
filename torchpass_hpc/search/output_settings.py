"""Settings of the whole process that decide what goes into logs, plots and other files.

They are not compared after a restore, since a module that was imported in the meantime keeps its loggers.
"""

import importlib
import locale
import logging
import sys
from operator import attrgetter
from typing import Any

import torch

from torchpass_hpc.values.torch_internals import print_options

Settings = dict[tuple[str, str], Any]
"""By the module that has each, and its name."""

_LEVEL = attrgetter("level")


class OutputSettings:
    """Remembers them as of the end of the set-up, and saves what has changed since."""

    def __init__(self) -> None:
        self._from_setup = _read()
        self._names: list[str] = []
        self._entries: list[Any] = []
        self._loggers: list[logging.Logger] = [logging.root]
        self._levels: list[int] = []
        self._changed_levels: Settings = {}

    def changes(self) -> Settings:
        plots = _plot_settings("rcParamsOrig")
        first = plots | self._from_setup if plots else self._from_setup
        return self._changes_of_levels() | _differences(_read_others(), first)

    def _changes_of_levels(self) -> Settings:
        """There are hundreds of loggers, and they seldom change."""
        table = logging.root.manager.loggerDict
        names, entries = list(table), list(table.values())
        if (names, entries, list(map(_LEVEL, self._loggers))) != (self._names, self._entries, self._levels):
            self._names, self._entries = names, entries
            self._loggers = [logging.root, *(each for each in entries if isinstance(each, logging.Logger))]
            self._levels = list(map(_LEVEL, self._loggers))
            found = _differences(_read_levels(), self._from_setup)
            self._changed_levels = {
                key: each for key, each in found.items() if each or key in self._from_setup
            }
        return self._changed_levels

    def apply(self, changes: Settings) -> None:
        wanted = _plot_settings("rcParamsOrig") | self._from_setup | changes
        for (module, name), value in _differences(wanted, _read()).items():
            if module == "logging":
                logging.getLogger(name).setLevel(value)
            elif module == "logging.disable":
                logging.disable(value)
            elif module == "locale":
                locale.setlocale(locale.LC_ALL, value)
            elif module == "matplotlib":
                importlib.import_module(module).rcParams[name] = value
            elif module == "torch":
                torch.set_printoptions(**dict(value))
            else:
                importlib.import_module(module).set_printoptions(**{name: value})


def _differences(new: Settings, old: Settings) -> Settings:
    """By their text, since comparing two cycles of colours may compare arrays."""
    return {
        key: each
        for key, each in new.items()
        if key not in old or (old[key] is not each and repr(old[key]) != repr(each))
    }


def _read() -> Settings:
    return _read_levels() | _read_others()


def _read_levels() -> Settings:
    loggers = {"": logging.root, **logging.root.manager.loggerDict}
    return {
        ("logging", name): each.level for name, each in loggers.items() if isinstance(each, logging.Logger)
    }


def _read_others() -> Settings:
    found: Settings = {("logging.disable", ""): logging.root.manager.disable}
    found["locale", ""] = locale.setlocale(locale.LC_ALL)
    found["torch", ""] = tuple(print_options().items())
    if read := getattr(sys.modules.get("numpy"), "get_printoptions", None):
        found |= {
            ("numpy", name): each for name, each in read().items() if isinstance(each, int | float | str)
        }
    return found | _plot_settings("rcParams")


def _plot_settings(table: str) -> Settings:
    """The backend is left out: merely reading it may choose one."""
    parameters = getattr(sys.modules.get("matplotlib"), table, {})
    return {("matplotlib", name): each for name, each in dict.items(parameters) if name != "backend"}
