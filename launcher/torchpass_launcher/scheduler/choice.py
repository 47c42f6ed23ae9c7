"""Which scheduler a job has: Slurm, or outside it a stand-in."""

from collections.abc import Sequence
from pathlib import Path

from torchpass_launcher.assignment import Assignment
from torchpass_launcher.protocol.scheduler import JobFacts, NodeFlag, Remark, Scheduler, SchedulerError
from torchpass_launcher.scheduler.slurm import Slurm
from torchpass_launcher.scheduler.spare_jobs import SpareJobs
from torchpass_launcher.scheduler.state_file import StateFile
from torchpass_launcher.statedir.run_dir import RunDir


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


def choose_scheduler(assignment: Assignment) -> Scheduler:
    if not assignment.watched:
        return Local()
    site = assignment.settings.slurm
    file = StateFile(site.node_state_file, site.node_state_max_age) if site.node_state_file else None
    return Slurm(assignment.job_id, site.maintenance_lead, file)


def spare_jobs_of(assignment: Assignment) -> SpareJobs:
    run = RunDir(Path(assignment.state_dir), assignment.run_key)
    return SpareJobs(assignment.job_id, run, assignment.settings)
