"""Runs a callback before each call of one of torch's functions."""

import functools
from collections.abc import Callable
from typing import Any

import torch


def call_before(holder: object, name: str, callback: Callable[[], None]) -> None:
    call_with_arguments_before(holder, name, lambda *_, **__: callback())


def call_with_arguments_before(holder: object, name: str, callback: Callable[..., None]) -> None:
    """The latest callback goes first. The compiler, which could not trace one, sees none."""
    function = getattr(holder, name)

    @functools.wraps(function)
    def call_back_first(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            callback(*args, **kwargs)
        return function(*args, **kwargs)

    setattr(holder, name, call_back_first)
