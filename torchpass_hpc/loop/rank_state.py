"""Everything that one rank takes with it, apart from its place in the loops."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from torchpass_hpc.comms import intercept
from torchpass_hpc.loop import data
from torchpass_hpc.parallel.ddp import DdpWrappers
from torchpass_hpc.refusal import Refusal
from torchpass_hpc.state import digest, generators, unlisted
from torchpass_hpc.state.archive import Reader, Writer
from torchpass_hpc.state.audit import audit
from torchpass_hpc.state.parts import Parts
from torchpass_hpc.state.trainers import Trainers, parameters_of


@contextmanager
def unobtrusively() -> Iterator[None]:
    """For calling the script's own code when its peers do not, and when a plain run would not."""
    with generators.preserved(), intercept.handling(intercept.forbid):
        yield


class RankState:
    def __init__(self, on_new_optimizer: Callable[[], None]) -> None:
        self.parts = Parts()
        self.trainers = Trainers(on_new_optimizer)
        self.ddp = DdpWrappers()
        data.track_loaders()

    def end_setup(self) -> None:
        self.trainers.optimizers.end_setup()

    def is_safe(self) -> bool:
        """Called once at each boundary."""
        safe = not self.trainers.gradients_waiting()
        self.trainers.end_turn()
        return self.ddp.settle() and safe

    def capture_parts(self, is_vetted: bool = False) -> dict[str, Any]:
        """Parts that have passed an audit are known to call no collective, which is dear to rule out."""
        guard = nullcontext() if is_vetted else intercept.handling(intercept.forbid)
        with generators.preserved(), data.unstarted_loaders_kept(), guard:
            return self.parts.capture()

    def check_complete(self, trees: dict[str, Any]) -> str:
        """Refuses if something trained is not in `trees`. Returns advice on what is only doubtful."""
        missing, doubtful = audit(trees, self.trainers, self.ddp.instances.alive())
        if missing:
            raise Refusal(_not_registered(missing))
        if not self.parts:
            raise Refusal("the script registers nothing; pass its model and optimizer to tp.register")
        return _not_registered(doubtful) if doubtful else ""

    def write(self, writer: Writer, is_vetted: bool) -> None:
        writer.add("generators", generators.capture())
        trees = self.capture_parts(is_vetted)
        if not is_vetted:
            self.check_complete(trees)
        self.parts.write(trees, writer)
        writer.add("unlisted", unlisted.capture(self._modules(), self._parameters(), writer.addresses))
        writer.add("ddp", self.ddp.capture())

    def size_of(self, trees: dict[str, Any]) -> int:
        """About that of a snapshot, which also holds the gradients."""
        gradients = unlisted.capture(self._modules(), self._parameters(), set()).parameters
        return sum(getattr(leaf, "nbytes", 0) for _, leaf in digest.leaves([trees, gradients]))

    def restore_unregistered(self, reader: Reader) -> None:
        self.ddp.restore(reader.load("ddp"))
        unlisted.restore(reader.load("unlisted"), self._modules(), self._parameters())

    def _modules(self) -> dict[str, torch.nn.Module]:
        wrappers = {f"ddp/{number}": each for number, each in enumerate(self.ddp.instances.alive())}
        return {**self.parts.members(torch.nn.Module), **wrappers}

    def _parameters(self) -> dict[str, torch.Tensor]:
        made = {f"optimizer/{number}": each for number, each in self.trainers.optimizers.from_setup().items()}
        optimizers = {**self.parts.members(torch.optim.Optimizer), **made}
        return self.parts.members(torch.Tensor) | {
            f"{name}/{number}": parameter
            for name, optimizer in optimizers.items()
            for number, parameter in enumerate(parameters_of(optimizer))
        }


def _not_registered(things: list[str]) -> str:
    verb, them = ("is", "it") if len(things) == 1 else ("are", "them")
    return f"{' and '.join(things)} {verb} trained but not registered; pass {them} to tp.register"
