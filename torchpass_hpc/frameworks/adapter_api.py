"""What an adapter says of its framework, so that its loops and state are treated as the script's own."""

import functools
import importlib
import importlib.metadata
import inspect
import re
from ast import unparse
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torchpass_hpc.comms import replay
from torchpass_hpc.refusal import Refusal, describe
from torchpass_hpc.search import scopes
from torchpass_hpc.source import files, resumable_generators, rewriting, user_code
from torchpass_hpc.source.loop_detection import Role
from torchpass_hpc.worker.worker import Worker

failures: list[str] = []
"""Told if the script then trains in no loop that is known."""
untested: list[str] = []


@contextmanager
def adapting(*distributions: str, tested: str) -> Iterator[None]:
    """Another release is tried: if it has the loops, each move checks that all its state has come across."""
    name, version = distributions[0], "of an unknown release"
    for each in reversed(distributions):
        with suppress(importlib.metadata.PackageNotFoundError):
            name, version = each, importlib.metadata.version(each)
    try:
        yield
    except Exception as error:
        failures.append(
            f"{name} {version} is not laid out as {tested} is ({describe(error)}); install that release"
        )
    else:
        if not f"{version}.".startswith(f"{tested}."):
            untested.append(f"{name} {version} has not been tested, as {tested} has")


def instrument_loops(function: Any, epochs: str = "", steps: str = "") -> None:
    """Each pattern matches the start of one loop's source, as in `for epoch in`."""
    wanted = {role: pattern for role, pattern in ((Role.EPOCHS, epochs), (Role.STEPS, steps)) if pattern}

    def choose(loop: files.Loop) -> Role | None:
        for role, pattern in wanted.items():
            if re.match(pattern, unparse(loop)):
                del wanted[role]
                return role
        return None

    function = inspect.unwrap(function)
    code = _recompiled(function, choose)
    if wanted:
        raise Refusal(f"{function.__qualname__} has no loop like `{next(iter(wanted.values()))}`")
    function.__code__ = code
    user_code.adopted.add(code)


def instrument_generator(function: Any) -> None:
    """One that cannot be made resumable is named when it is met."""
    function = inspect.unwrap(function)
    if resumable_generators.is_resumable(code := _recompiled(function, lambda _: None)):
        function.__code__ = code


def skip_when_live(owner: type, method: str) -> None:
    """For loading a checkpoint. A replacement would find a later one, and load it without its peers."""
    load = getattr(owner, method)

    @functools.wraps(load)
    def load_unless_replacing(*args: Any, **kwargs: Any) -> Any:
        if not (worker := Worker.current):
            return load(*args, **kwargs)
        if worker.replacement and worker.replacement.is_live:
            return None
        with replay.left_out(), worker.optimizers.ignored():
            return load(*args, **kwargs)

    setattr(owner, method, load_unless_replacing)


def carry_globals(module: str, pattern: str) -> None:
    scopes.foreign[module] = (importlib.import_module(module), re.compile(pattern))


def _recompiled(function: Any, choose: rewriting.Choice) -> Any:
    if not (file := files.read(function.__code__.co_filename)):
        raise Refusal(f"the source of {function.__qualname__} is not installed")
    return rewriting.compile_function(file, function.__code__, choose)
