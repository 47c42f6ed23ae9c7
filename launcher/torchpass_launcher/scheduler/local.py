"""The scheduler of a job that runs outside Slurm."""

from collections.abc import Sequence

from torchpass_launcher.scheduler.interface import NodeFlag


class Local:
    """Nobody flags a node, and nobody objects to getting one back."""

    def poll(self, nodes: Sequence[str]) -> dict[str, NodeFlag]:
        return {}

    def unreleasable(self, nodes: Sequence[str]) -> dict[str, str]:
        return {}

    def release(self, nodes: Sequence[str]) -> dict[str, str]:
        return {}
