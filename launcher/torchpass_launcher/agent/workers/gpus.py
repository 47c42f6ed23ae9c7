"""Holds some of the node's GPUs back, and puts one in the place of a GPU that has failed."""

from collections.abc import Mapping

from torchpass_launcher import wording
from torchpass_launcher.errors import UsageError

_VISIBLE = "CUDA_VISIBLE_DEVICES"


class Gpus:
    """A spare takes the failed GPU's index, so `cuda:LOCAL_RANK` and the devices in a snapshot stay right."""

    def __init__(self, held_back: int, env: Mapping[str, str]) -> None:
        self._held_back = held_back
        given = [name.strip() for name in env.get(_VISIBLE, "").split(",") if name.strip()]
        if held_back and held_back >= len(given):
            raise UsageError(
                f"--spare-gpus {held_back} leaves no GPU to train on: {_VISIBLE} names "
                f"{wording.count(len(given), 'GPU')}. Ask Slurm for more with --gpus-per-node, or set it."
            )
        self.in_use = given[: len(given) - held_back]
        self.spares = given[len(self.in_use) :]

    def variables(self) -> dict[str, str]:
        return {_VISIBLE: ",".join(self.in_use)} if self._held_back else {}

    def check_fits(self, nproc: int) -> None:
        if self._held_back and nproc > len(self.in_use):
            raise UsageError(
                f"--nproc-per-node {nproc} and --spare-gpus {self._held_back} need "
                f"{nproc + self._held_back} GPUs, and a node has {len(self.in_use) + self._held_back}. "
                f"Ask Slurm for more, or use --nproc-per-node {len(self.in_use)}."
            )

    def replace(self, index: int) -> str:
        """What was done, in words; empty if no spare is left."""
        if not self.spares or index >= len(self.in_use):
            return ""
        failed, self.in_use[index] = self.in_use[index], self.spares.pop(0)
        left = wording.count(len(self.spares), "spare GPU")
        return f"GPU {self.in_use[index]} takes the place of GPU {failed}; {left} left"
