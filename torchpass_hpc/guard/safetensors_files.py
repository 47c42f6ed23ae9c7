"""Shows the guard what safetensors saves. From 0.8 on, it renames its draft without the C library.

native/python.c runs this file in other interpreters too, so it needs only the standard library.
"""

import functools
import importlib
import os
import sys
from contextlib import suppress
from types import ModuleType
from typing import Any


def follow(safetensors: ModuleType) -> None:
    if not hasattr(safetensors, "TensorSpec"):  # New in 0.8.
        return
    if hasattr(stock := safetensors.serialize_file, "__wrapped__"):
        return

    @functools.wraps(stock)
    def serialize_file(tensor_dict: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
        draft = os.path.join(os.path.dirname(os.fsdecode(filename)), f".tmp{os.urandom(8).hex()}")
        try:
            with open(draft, "xb") as file:  # In a replacement's set-up, it really lies elsewhere.
                real = os.readlink(f"/proc/self/fd/{file.fileno()}")
        except FileNotFoundError:
            return stock(tensor_dict, filename, *args, **kwargs)  # For its own error.
        try:
            stock(tensor_dict, real, *args, **kwargs)
            os.replace(draft, filename)
        except BaseException:
            with suppress(OSError):
                os.unlink(draft)
            raise

    for name in (safetensors.__name__, "safetensors.torch", "safetensors.numpy"):
        if getattr(sys.modules.get(name), "serialize_file", None) is stock:
            vars(sys.modules[name])["serialize_file"] = serialize_file


if "__file__" not in globals():  # In another program.
    follow(importlib.import_module("safetensors._safetensors_rust"))
