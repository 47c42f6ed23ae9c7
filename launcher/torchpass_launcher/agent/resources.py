"""What this node gives the job: its GPUs, its open files and its filesystems."""

import resource
from collections.abc import Mapping
from pathlib import Path

import psutil

from torchpass_launcher import wording
from torchpass_launcher.errors import UsageError

_VISIBLE = "CUDA_VISIBLE_DEVICES"

_AMPLE = 1 << 16
_BESIDE_NODES = 64


class Gpus:
    """Holds some GPUs back, and puts one in the place of a GPU that has failed.

    A spare takes the failed GPU's index, so `cuda:LOCAL_RANK` and the devices in a snapshot stay right.
    """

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


def filesystem_of(path: Path) -> str:
    """A later mount covers an earlier one at the same place."""
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    real = path.resolve()
    return next((kinds[each] for each in (real, *real.parents) if each in kinds), "an unknown filesystem")


def check_open_files(nodes: int) -> None:
    """Any agent may come to coordinate, with a connection to each node. The usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < nodes + _BESIDE_NODES:
        raise UsageError(
            f"a job of this size needs {nodes + _BESIDE_NODES:,} open files, and the hard limit is {hard:,}. "
            "Ask the site's admins to raise it (ulimit -Hn)."
        )


def raise_open_files() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _AMPLE)), hard))
