"""megatron-core under the script's own loop, and Megatron's training loop."""

from types import ModuleType

from torchpass_hpc.frameworks import adapter_api

_TESTED = "0.19"


def attach_core(_: ModuleType) -> None:
    with adapter_api.adapting("megatron-core", tested=_TESTED):
        adapter_api.carry_globals("megatron.core.tensor_parallel.random", "_CUDA_RNG_STATE_TRACKER")
        adapter_api.carry_globals("megatron.core.num_microbatches_calculator", "_GLOBAL_")
        # It agrees with the other ranks, once, on whether an earlier run has asked for a rerun.
        adapter_api.carry_globals("megatron.core.rerun_state_machine", "_GLOBAL_")
    adapter_api.mark_process_local(
        "megatron.core.timers", "megatron.core.tokenizers", "megatron.core.datasets.indexed_dataset"
    )


def attach_training(training: ModuleType) -> None:
    with adapter_api.adapting("megatron-core", tested=_TESTED):
        adapter_api.instrument_loops(training.train, steps="while iteration < args.train_iters")
        adapter_api.instrument_generator(training.cyclic_iter)
        adapter_api.carry_globals("megatron.training.global_vars", "_GLOBAL_ARGS$")
    adapter_api.mark_process_local("megatron.training.tokenizer", "megatron.training.dist_signal_handler")
