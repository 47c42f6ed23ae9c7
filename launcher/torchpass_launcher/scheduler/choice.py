"""Which scheduler a job has: Slurm, or outside it a stand-in."""

from torchpass_launcher.assignment import Assignment
from torchpass_launcher.protocol.scheduler import Scheduler
from torchpass_launcher.scheduler.slurm import Slurm
from torchpass_launcher.scheduler.state_file import StateFile


def choose_scheduler(assignment: Assignment) -> Scheduler:
    if not assignment.watched:
        return Scheduler()
    site = assignment.settings.slurm
    file = StateFile(site.node_state_file, site.node_state_max_age) if site.node_state_file else None
    return Slurm(assignment.job_id, site.maintenance_lead, file)
