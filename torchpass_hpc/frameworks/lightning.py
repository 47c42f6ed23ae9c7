"""Lightning's Trainer. A step is one batch, with the validation that may follow it."""

import importlib
from types import ModuleType

from torchpass_hpc.frameworks import adapter_api


def attach(fit_loop: ModuleType) -> None:
    package = fit_loop.__name__.removesuffix(".loops.fit_loop")
    with adapter_api.adapting("lightning" if "." in package else "pytorch-lightning", tested="2.6"):
        epoch_loop = importlib.import_module(f"{package}.loops.training_epoch_loop")
        adapter_api.instrument_loops(epoch_loop._TrainingEpochLoop.run, steps="while not self.done")
        adapter_api.instrument_loops(fit_loop._FitLoop.run, epochs="while not self.done")
    parts = ("callbacks.progress", "profilers", "trainer.connectors.signal_connector", "strategies.launchers")
    adapter_api.mark_process_local(*(f"{package}.{part}" for part in parts))
    adapter_api.mark_process_local(
        "lightning.fabric.plugins.environments", "lightning_fabric.plugins.environments", "fsspec"
    )


def attach_fabric(wrappers: ModuleType) -> None:
    """The loop is the script's own."""
    with adapter_api.adapting("lightning", "pytorch-lightning", "lightning-fabric", tested="2.6"):
        adapter_api.instrument_generator(wrappers._FabricDataLoader.__iter__)
