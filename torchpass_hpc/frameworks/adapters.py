"""One function for each framework, called with the module that `ADAPTERS` names once that is imported."""

import importlib
from types import ModuleType

from torchpass_hpc.catalog.kinds import mark_process_local
from torchpass_hpc.frameworks.adapter_api import (
    adapting,
    carry_globals,
    instrument_generator,
    instrument_loops,
    skip_when_live,
)

_TESTED_MEGATRON = "0.19"


def accelerate(loaders: ModuleType) -> None:
    """Its loaders read one batch ahead, and agree on a seed with the other ranks as an epoch begins.

    Their generators are resumed where they were, so a replacement repeats neither.
    """
    with adapting("accelerate", tested="1.16"):
        for name in ("DataLoaderShard", "DataLoaderDispatcher", "SkipDataLoader"):
            instrument_generator(getattr(loaders, name).__iter__)
    mark_process_local("accelerate.tracking", "accelerate.logging")


def deepspeed(_: ModuleType) -> None:
    """The shards of ZeRO, its counters and stage 3's trace of the first steps are attributes of the engine.

    They are saved as they are, so a replacement makes the collectives of a late step, not those of a first.
    """
    with adapting("deepspeed", tested="0.20"):
        carry_globals("deepspeed.runtime.activation_checkpointing.checkpointing", "_CUDA_RNG_STATE_TRACKER$")
    parts = ("monitor", "comm", "accelerator", "utils.timer", "runtime.checkpoint_engine", "profiling")
    mark_process_local(*(f"deepspeed.{part}" for part in parts))


def huggingface(module: ModuleType) -> None:
    """A step of the Trainer is one update, with its micro-batches, logging, evaluation and saving."""
    epochs, steps = "for epoch in", r"for \w+ in range\(.*update"
    with adapting("transformers", tested="5.27"):
        trainer = module.Trainer
        if hasattr(trainer, "_run_epoch"):
            instrument_loops(trainer._run_epoch, steps=steps)
            instrument_loops(trainer._inner_training_loop, epochs=epochs)
        else:
            instrument_loops(trainer._inner_training_loop, epochs=epochs, steps=steps)
    mark_process_local("transformers.integrations.integration_utils", "transformers.processing_utils")
    mark_process_local("transformers.trainer_utils.TrainerMemoryTracker")
    mark_process_local("transformers.trainer_callback.ProgressCallback")


def lightning(fit_loop: ModuleType) -> None:
    """A step of its Trainer is one batch, with the validation that may follow it."""
    package = fit_loop.__name__.removesuffix(".loops.fit_loop")
    with adapting("lightning" if "." in package else "pytorch-lightning", tested="2.6"):
        epoch_loop = importlib.import_module(f"{package}.loops.training_epoch_loop")
        instrument_loops(epoch_loop._TrainingEpochLoop.run, steps="while not self.done")
        instrument_loops(fit_loop._FitLoop.run, epochs="while not self.done")
    parts = ("callbacks.progress", "profilers", "trainer.connectors.signal_connector", "strategies.launchers")
    mark_process_local(*(f"{package}.{part}" for part in parts), "fsspec")
    mark_process_local("lightning.fabric.plugins.environments", "lightning_fabric.plugins.environments")


def fabric(wrappers: ModuleType) -> None:
    """The loop is the script's own."""
    with adapting("lightning", "pytorch-lightning", "lightning-fabric", tested="2.6"):
        instrument_generator(wrappers._FabricDataLoader.__iter__)


def megatron_core(_: ModuleType) -> None:
    with adapting("megatron-core", tested=_TESTED_MEGATRON):
        carry_globals("megatron.core.tensor_parallel.random", "_CUDA_RNG_STATE_TRACKER")
        carry_globals("megatron.core.num_microbatches_calculator", "_GLOBAL_")
        # It agrees with the other ranks, once, on whether an earlier run has asked for a rerun.
        carry_globals("megatron.core.rerun_state_machine", "_GLOBAL_")
    parts = ("timers", "tokenizers", "datasets.indexed_dataset")
    mark_process_local(*(f"megatron.core.{part}" for part in parts))


def megatron_training(training: ModuleType) -> None:
    with adapting("megatron-core", tested=_TESTED_MEGATRON):
        instrument_loops(training.train, steps="while iteration < args.train_iters")
        instrument_generator(training.cyclic_iter)
        carry_globals("megatron.training.global_vars", "_GLOBAL_ARGS$")
    mark_process_local("megatron.training.tokenizer", "megatron.training.dist_signal_handler")


def torchtitan(module: ModuleType) -> None:
    """The step after which it shortens its timeouts, with a barrier, follows from a variable of the loop.

    That is saved, so a replacement does not enter the barrier alone.
    """
    with adapting("torchtitan", tested="0.3"):
        instrument_loops(module.Trainer.train, steps="while self.should_continue_training")
        instrument_generator(module.Trainer.batch_generator)
        checkpoints = importlib.import_module("torchtitan.components.checkpointer.base")
        skip_when_live(checkpoints.BaseCheckpointManager, "load")
    parts = ("components.checkpoint", "components.tokenizer", "tools", "distributed.parallel_dims")
    mark_process_local(*(f"torchtitan.{part}" for part in parts))
