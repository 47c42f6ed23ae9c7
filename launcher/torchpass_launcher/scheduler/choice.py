"""Which scheduler a job has."""

from torchpass_launcher.agent.assignment import Assignment
from torchpass_launcher.scheduler.interface import Scheduler
from torchpass_launcher.scheduler.local import Local
from torchpass_launcher.scheduler.slurm import Slurm


def choose_scheduler(assignment: Assignment) -> Scheduler:
    if assignment.watched:
        return Slurm(assignment.job_id, assignment.settings.slurm.maintenance_lead)
    return Local()
