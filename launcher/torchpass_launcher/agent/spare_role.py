"""An agent's part in spares from the queue: as one of the main job, or as the one in a spare job."""

import asyncio
import os
import sys
from collections.abc import Awaitable
from contextlib import suppress
from typing import TypeVar

from torchpass_launcher.assignment import Assignment
from torchpass_launcher.errors import UsageError
from torchpass_launcher.protocol.scheduler import SchedulerError
from torchpass_launcher.scheduler import spare_jobs
from torchpass_launcher.scheduler.slurm import choose_scheduler
from torchpass_launcher.scheduler.srun import AGENT_CODE

Result = TypeVar("Result")

_PATIENCE = 1.0
"""Less than an election stays open."""


def prepare(assignment: Assignment) -> None:
    """Before the fork server starts, since workers inherit its environment."""
    run = assignment.run_dir
    if assignment.spare_job:
        if not spare_jobs.assume_identity(run):
            raise UsageError(f"{assignment.node} cannot read the job's variables in {run.path}.")
    elif assignment.has_queue:
        spare_jobs.store_identity(run)
        if not assignment.launcher:
            # The user's srun may have taken fewer CPUs than the job has, and torch counts them.
            cpus = os.environ.get("SLURM_CPUS_ON_NODE")
            options = [f"--cpus-per-task={cpus}"] if cpus else []
            step = [*options, sys.executable, "-c", AGENT_CODE, *sys.argv[1:]]
            spare_jobs.SpareJobSpec.store(run, assignment, step)


async def is_left_behind(assignment: Assignment) -> bool:
    """Slurm ends a job without a word to its spare jobs, which must not carry it on among themselves."""
    if assignment.spare_job:
        with suppress(SchedulerError, asyncio.TimeoutError):
            facts = await asyncio.wait_for(asyncio.to_thread(choose_scheduler(assignment).facts), _PATIENCE)
            return facts.stage != "running"
    return False


async def unless_left_behind(assignment: Assignment, work: Awaitable[Result]) -> Result | None:
    """Asks again while `work` lasts: Slurm may learn of the job's end later than this agent loses contact."""
    task = asyncio.ensure_future(work)
    try:
        while True:
            await asyncio.wait([task], timeout=assignment.settings.slurm.poll_interval)
            if task.done():
                return task.result()
            if await is_left_behind(assignment):
                return None
    finally:
        task.cancel()
