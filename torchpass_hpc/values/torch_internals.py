"""The private names of torch's tensors, modules and scalers that the rest of this package needs."""

import torch


def forget_unscaling(scaler: torch.amp.GradScaler) -> None:
    """Between `unscale_` and `update`, it would refuse to unscale the repeated step's gradients."""
    getattr(scaler, "_per_optimizer_states", {}).clear()
