"""Watches the objects that train the model: optimizers and gradient scalers."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from torchpass_hpc.patching import InstanceTracker
from torchpass_hpc.values.torch_internals import forget_unscaling


class OptimizerTracker(InstanceTracker[Optimizer]):
    """Knows every optimizer and gradient scaler, and counts the steps. Called on the script's thread."""

    def __init__(self, on_new_optimizer: Callable[[], None]) -> None:
        super().__init__(Optimizer)
        self.scalers = InstanceTracker(torch.amp.GradScaler)
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.is_ignoring = False
        self._just_stepped = self._are_gradients_used = False
        self._finished = 0
        self._on_new_optimizer = on_new_optimizer
        register_optimizer_step_post_hook(self._after_step)

    @contextmanager
    def ignored(self) -> Iterator[None]:
        """For steps that are no training, such as the one that gives an optimizer a state to load into."""
        was_ignoring, self.is_ignoring = self.is_ignoring, True
        try:
            yield
        finally:
            self.is_ignoring = was_ignoring

    def end_iteration(self) -> None:
        self._finished, self._just_stepped = self.finished + (not self.alive()), False
        self._are_gradients_used = False

    def note_gradients_used(self) -> None:
        """No iteration has passed since the last boundary, and that one followed an optimizer's step."""
        self._are_gradients_used = True

    @property
    def finished(self) -> int:
        """How many iterations have stepped an optimizer. Without any optimizer, each one counts."""
        return self._finished + self._just_stepped

    def go_to(self, finished: int) -> None:
        """To a boundary, from anywhere in a step."""
        self._finished, self._just_stepped = finished, False
        for scaler in self.scalers.alive():
            forget_unscaling(scaler)

    def gradients_waiting(self) -> bool:
        """Whether the last iteration of the loop left gradients that no optimizer has used yet."""
        return not (self._just_stepped or self._are_gradients_used) and any(
            parameter.grad is not None for optimizer in self.alive() for parameter in parameters_of(optimizer)
        )

    def stateless(self) -> set[int]:
        return {number for number, each in self.from_setup().items() if not each.state}

    def empty(self, stateless: set[int]) -> None:
        for number, optimizer in self.from_setup().items():
            if number in stateless:
                optimizer.state.clear()

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if self.is_ignoring:
            return
        self._just_stepped = True
        if not torch.compiler.is_compiling() and optimizer not in self._stepped:
            self._stepped.add(optimizer)
            self._on_new_optimizer()


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
