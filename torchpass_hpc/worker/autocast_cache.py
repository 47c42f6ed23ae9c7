"""Notices a step that leaves autocast with casts of the old weights, which no snapshot can hold."""

import torch

from torchpass_hpc.state.optimizers import OptimizerTracker, parameters_of

STALE = (
    "torch.autocast stays on from step to step, and its cache keeps the weights of an earlier step; "
    "put the block around the forward pass only, or give it cache_enabled=False"
)


class AutocastCache:
    """The cache cannot be read. So a tensor is put into it at one boundary, and changed at the next."""

    def __init__(self, optimizers: OptimizerTracker) -> None:
        self._optimizers = optimizers
        self._probe: torch.Tensor | None = None
        self._finished = 0

    def is_stale(self) -> bool:
        """Call at each boundary."""
        is_on = torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
        if not (is_on and torch.is_autocast_cache_enabled() and self._has_cached_weights()):
            return False
        if self._probe is None:
            self._probe = torch.ones(1, 1, dtype=torch.float32, device="cpu", requires_grad=True)
        if self._finished != self._optimizers.finished:
            self._finished = self._optimizers.finished
            self._probe.detach().copy_(1 - self._probe.detach())
        was_on = torch.is_autocast_enabled("cpu")
        torch.set_autocast_enabled("cpu", True)  # Leaving a block of its own might clear the cache.
        try:
            with torch.enable_grad():
                return torch.mm(self._probe, self._probe).item() != self._probe.item()
        finally:
            torch.set_autocast_enabled("cpu", was_on)

    def _has_cached_weights(self) -> bool:
        parameters = (each for one in self._optimizers.alive() for each in parameters_of(one))
        return any(each.dtype is torch.float32 and each.requires_grad for each in parameters)
