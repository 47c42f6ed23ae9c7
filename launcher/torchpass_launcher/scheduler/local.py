"""The scheduler of a job that runs outside Slurm."""

from collections.abc import Sequence

from torchpass_launcher.protocol.scheduler import JobFacts, NodeFlag, Remark, SchedulerError


class Local:
    """Nobody flags a node, and nobody objects to getting one back."""

    def poll(self, nodes: Sequence[str]) -> dict[str, NodeFlag]:
        return {}

    def take_remarks(self) -> list[Remark]:
        return []

    def show_idle_nodes(self, spares: Sequence[str], vacated: Sequence[str]) -> None:
        """There are no admins to tell."""

    def unreleasable(self, nodes: Sequence[str]) -> dict[str, str]:
        return {}

    def release(self, nodes: Sequence[str]) -> dict[str, str]:
        return {}

    def facts(self) -> JobFacts:
        return JobFacts(seconds_left=None, is_preempted=False, can_requeue=False, batch_host=None)

    def requeue(self) -> None:
        raise SchedulerError("there is no queue outside Slurm")

    def cancel(self) -> None:
        """No allocation outlives the job's processes."""

    def lacks_no_kill(self) -> bool:
        return False
