"""Accelerate, under the script's own loop or the Trainer's.

Its loaders read one batch ahead, and agree on a seed with the other ranks as an epoch begins. Their
generators are resumed where they were, so a replacement repeats neither.
"""

from types import ModuleType

from torchpass_hpc.frameworks import adapter_api


def attach(loaders: ModuleType) -> None:
    with adapter_api.adapting("accelerate", tested="1.16"):
        for name in ("DataLoaderShard", "DataLoaderDispatcher", "SkipDataLoader"):
            adapter_api.instrument_generator(getattr(loaders, name).__iter__)
    adapter_api.mark_process_local("accelerate.tracking", "accelerate.logging")
