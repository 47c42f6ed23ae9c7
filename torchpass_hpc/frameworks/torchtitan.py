"""TorchTitan's Trainer.

The step after which it shortens its timeouts, with a barrier, follows from a variable of the loop. That is
carried, so a replacement does not enter the barrier alone.
"""

import importlib
from types import ModuleType

from torchpass_hpc.frameworks import adapter_api


def attach(module: ModuleType) -> None:
    with adapter_api.adapting("torchtitan", tested="0.3"):
        adapter_api.instrument_loops(module.Trainer.train, steps="while self.should_continue_training")
        adapter_api.instrument_generator(module.Trainer.batch_generator)
        checkpoints = importlib.import_module("torchtitan.components.checkpointer.base")
        adapter_api.skip_when_live(checkpoints.BaseCheckpointManager, "load")
    adapter_api.mark_process_local(
        "torchtitan.components.checkpoint", "torchtitan.components.tokenizer", "torchtitan.tools"
    )
    adapter_api.mark_process_local("torchtitan.distributed.parallel_dims")
