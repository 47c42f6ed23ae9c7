"""Settings of the whole process that decide what goes into logs, plots and other files.

They are not compared after a restore, since a module that was imported in the meantime keeps its loggers.
"""

import importlib
import locale
import logging
import sys
from typing import Any

import torch

from torchpass_hpc.values.torch_internals import print_options

Settings = dict[tuple[str, str], Any]
"""By the module that has each, and its name."""


class OutputSettings:
    """Remembers them as of the end of the set-up, and saves what has changed since."""

    def __init__(self) -> None:
        self._from_setup = _read()

    def changes(self) -> Settings:
        found = _differences(_read(), _plot_settings("rcParamsOrig") | self._from_setup)
        return {
            key: each for key, each in found.items() if each or key[0] != "logging" or key in self._from_setup
        }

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
    loggers = {"": logging.root, **logging.root.manager.loggerDict}
    found: Settings = {
        ("logging", name): each.level for name, each in loggers.items() if isinstance(each, logging.Logger)
    }
    found["logging.disable", ""] = logging.root.manager.disable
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
