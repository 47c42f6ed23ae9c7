"""DeepSpeed's engine, under the script's own loop or another framework's.

The shards of ZeRO, its counters and stage 3's trace of the first steps are all attributes of the engine, and
are carried as they are. So a replacement makes the collectives of a late step, not those of a first.
"""

from types import ModuleType

from torchpass_hpc.frameworks import adapter_api


def attach(_: ModuleType) -> None:
    with adapter_api.adapting("deepspeed", tested="0.20"):
        adapter_api.carry_globals(
            "deepspeed.runtime.activation_checkpointing.checkpointing", "_CUDA_RNG_STATE_TRACKER$"
        )
    adapter_api.mark_process_local(
        "deepspeed.monitor", "deepspeed.comm", "deepspeed.accelerator", "deepspeed.utils.timer"
    )
    adapter_api.mark_process_local("deepspeed.runtime.checkpoint_engine", "deepspeed.profiling")
