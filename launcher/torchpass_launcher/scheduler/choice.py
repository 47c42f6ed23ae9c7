"""Which scheduler a job has."""

from pathlib import Path

from torchpass_launcher.assignment import Assignment
from torchpass_launcher.protocol.scheduler import Scheduler
from torchpass_launcher.scheduler.local import Local
from torchpass_launcher.scheduler.slurm import Slurm
from torchpass_launcher.scheduler.spare_jobs import SpareJobs
from torchpass_launcher.scheduler.state_file import StateFile
from torchpass_launcher.statedir.run_dir import RunDir


def choose_scheduler(assignment: Assignment) -> Scheduler:
    if not assignment.watched:
        return Local()
    site = assignment.settings.slurm
    file = StateFile(site.node_state_file, site.node_state_max_age) if site.node_state_file else None
    return Slurm(assignment.job_id, site.maintenance_lead, file)


def spare_jobs_of(assignment: Assignment) -> SpareJobs:
    run = RunDir(Path(assignment.state_dir), assignment.run_key)
    return SpareJobs(assignment.job_id, run, assignment.settings)
