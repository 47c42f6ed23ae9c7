"""One adapter for each framework. None is a dependency: an adapter is loaded after its framework."""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType

from torchpass_hpc.imports import when_imported

ADAPTERS = {
    "accelerate.data_loader": "accelerate",
    "deepspeed.runtime.engine": "deepspeed",
    "lightning.fabric.wrappers": "fabric",
    "lightning.pytorch.loops.fit_loop": "lightning",
    "lightning_fabric.wrappers": "fabric",
    "megatron.core": "megatron_core",
    "megatron.training.training": "megatron_training",
    "pytorch_lightning.loops.fit_loop": "lightning",
    "torchtitan.trainer": "torchtitan",
    "transformers.trainer": "huggingface",
}
"""By the module whose import attaches it."""
WITH_LOOPS = ("lightning", "megatron.training", "pytorch_lightning", "torchtitan", "transformers.trainer")
"""The packages and modules that have a training loop of their own."""


def when_loop_is_imported(callback: Callable[[], None]) -> None:
    for trigger in ADAPTERS:
        if trigger.startswith(WITH_LOOPS):
            when_imported(trigger, lambda _: callback())


def attach_on_import() -> None:
    for trigger, adapter in ADAPTERS.items():
        when_imported(trigger, functools.partial(_attach, adapter))


def _attach(adapter: str, module: ModuleType) -> None:
    getattr(importlib.import_module(f"{__name__}.adapters"), adapter)(module)
