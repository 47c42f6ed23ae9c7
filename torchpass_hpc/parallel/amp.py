"""What a gradient scaler needs after a step that was cut short."""

import torch


def forget_unscaling(scaler: torch.amp.GradScaler) -> None:
    """Between `unscale_` and `update`, it would refuse to unscale the repeated step's gradients."""
    getattr(scaler, "_per_optimizer_states", {}).clear()
