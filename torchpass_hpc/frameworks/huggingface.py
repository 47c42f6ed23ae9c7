"""The Hugging Face Trainer. A step is one update, with its micro-batches, logging, evaluation and saving."""

from types import ModuleType

from torchpass_hpc.frameworks import adapter_api

_EPOCHS, _STEPS = "for epoch in", r"for \w+ in range\(.*update"


def attach(module: ModuleType) -> None:
    with adapter_api.adapting("transformers", tested="5.27"):
        trainer = module.Trainer
        if hasattr(trainer, "_run_epoch"):
            adapter_api.instrument_loops(trainer._run_epoch, steps=_STEPS)
            adapter_api.instrument_loops(trainer._inner_training_loop, epochs=_EPOCHS)
        else:
            adapter_api.instrument_loops(trainer._inner_training_loop, epochs=_EPOCHS, steps=_STEPS)
    adapter_api.mark_process_local(
        "transformers.integrations.integration_utils", "transformers.trainer_utils.TrainerMemoryTracker"
    )
    adapter_api.mark_process_local(
        "transformers.trainer_callback.ProgressCallback", "transformers.processing_utils"
    )
