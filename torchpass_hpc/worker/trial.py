"""A worker's part in a cold restart that may go on only if the script loads a checkpoint of this job's."""

import gc
import os
import sys
import threading
import time
from collections.abc import Callable

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torchpass_hpc import guard
from torchpass_hpc.patching import InstanceTracker, patch_before
from torchpass_hpc.refusal import describe
from torchpass_hpc.state.optimizers import parameters_of
from torchpass_hpc.wire import messages as m
from torchpass_hpc.worker import loaded_weights
from torchpass_hpc.worker.connection import AgentConnection, shorten
from torchpass_hpc.worker.held_output import HeldOutput

_MOST_BACKWARD_PASSES = 3
"""A set-up may try one or two before it loads."""
_MOST_STEPS_WITHOUT_GRADIENTS = 8
"""torch.distributed.checkpoint steps each optimizer once, to have a state to load into."""
_TIME_FOR_PEERS = 0.3
"""To hear the verdict too. Otherwise they would print the errors that this rank's exit gives them."""


class Trial:
    """Looks at the weights as training begins, or as the script ends, and waits there for the verdict.

    Until this rank is admitted, the guard keeps its changes to files private and its output is held back.
    A rank that is turned down exits, and leaves no file behind.
    """

    def __init__(
        self, connection: AgentConnection, window: tuple[int, int], output: HeldOutput | None
    ) -> None:
        self._connection = connection
        self._window = window
        self._pid = os.getpid()
        self._output = output if output and output.pid == self._pid else None
        self._admitted = threading.Event()
        self._is_over = self._is_turned_down = False
        self._backward_passes = self._steps = 0
        self._optimizers: list[Optimizer] = []
        """Kept alive, for a script that finds nothing left to train and returns."""
        InstanceTracker(Optimizer, lambda new: None if self._is_over else self._optimizers.append(new))
        patch_before(torch.autograd, "backward", self._while_on_trial(self._before_backward))
        register_optimizer_step_pre_hook(self._while_on_trial(self._before_step))
        threading._register_atexit(self._while_on_trial(self._at_exit))  # type: ignore[attr-defined]

    def refuse_if_unguarded(self) -> None:
        if not (self._output and guard.is_up()):
            self._connection.refuse(self._connection.welcome.attempt, _why_unguarded())
            threading.Event().wait()

    def admit(self) -> None:
        """Called on the listening thread. Only the script's own can lower the guard, at its next hook."""
        self._admitted.set()
        if self._output:
            self._output.release()

    def turn_down(self) -> None:
        """Called on the listening thread."""
        if not self._admitted.is_set():
            self._is_turned_down = True
            time.sleep(_TIME_FOR_PEERS)
            guard.drop_changes()
            os._exit(0)

    def _while_on_trial(self, hook: Callable[[], None]) -> Callable[..., None]:
        def call(*_: object) -> None:
            if not (self._is_over or torch.compiler.is_compiling()) and os.getpid() == self._pid:
                hook()

        return call

    def _before_backward(self) -> None:
        self._backward_passes += 1
        self._look(is_last_chance=self._backward_passes >= _MOST_BACKWARD_PASSES)

    def _before_step(self) -> None:
        self._steps += 1
        self._look(is_last_chance=bool(self._backward_passes) or self._steps > _MOST_STEPS_WITHOUT_GRADIENTS)

    def _at_exit(self) -> None:
        if self._output and not self._is_turned_down:
            self._output.release(only_errors=True)  # They may say why the script has ended.
        if self._admitted.is_set() or not hasattr(sys, "last_value"):
            self._look(is_last_chance=True)
        else:
            guard.drop_changes()

    def _look(self, is_last_chance: bool) -> None:
        if not self._admitted.is_set():
            files = loaded_weights.written_between(guard.files_read(), *self._window)
            path = loaded_weights.source_of(self._weights(), files) if files else ""
            if not (path or is_last_chance):
                return
            welcome = self._connection.welcome
            self._connection.send(m.Tried(welcome.attempt, welcome.rank, shorten(path), files.get(path, 0)))
            self._admitted.wait()
        self._end()

    def _weights(self) -> list[torch.Tensor]:
        """An optimizer's own copies of the weights may need no gradients. Frozen ones do not count."""
        held = [each for optimizer in self._optimizers for each in parameters_of(optimizer)]
        found = held or [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
        return [each for each in found if each.is_leaf and each.requires_grad] or held

    def _end(self) -> None:
        self._is_over = True
        self._optimizers.clear()
        if self._output:
            self._output.release()
        try:
            guard.keep_changes()
        except OSError as error:  # The script must not catch it, and train on with half of them.
            print(f"torchpass: error: the set-up's files cannot be kept: {describe(error)}", file=sys.stderr)
            os._exit(1)


def _why_unguarded() -> str:
    if guard.is_available():
        return "its files cannot be guarded while it is tried"
    return "trying it needs the write guard, which was not built: install torchpass-hpc with a C compiler"
