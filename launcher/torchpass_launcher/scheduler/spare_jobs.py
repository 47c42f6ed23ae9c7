"""The one-node jobs that bring a run its spares. Coordinators come and go, so none keeps the list.

Slurm has it, under a name that is the run's own. Marks in the run's directory add what Slurm cannot know.
"""

import math
import os
import re
import shlex
import time
from contextlib import suppress
from dataclasses import dataclass

from torchpass_launcher.config.settings import Settings
from torchpass_launcher.protocol.scheduler import SchedulerError, SparesReport, SparesWish
from torchpass_launcher.scheduler import commands, job_control, spare_shape
from torchpass_launcher.scheduler.jobs import read_job
from torchpass_launcher.scheduler.spare_recipe import Recipe
from torchpass_launcher.statedir.run_dir import RunDir

# Slurm records a job's environment, and sbatch and its plugins take options from it.
_NEEDED_TO_START = (
    *("HOME", "LANG", "LC_ALL", "LD_LIBRARY_PATH", "LOGNAME", "PATH", "USER"),
    *("PYTHONHOME", "PYTHONPATH", "PYTHONUSERBASE", "SLURM_CONF", "SLURM_CONF_SERVER"),
)
_NO_ANSWER = re.compile("gave no answer|Unable to contact slurm controller|timed out")
_SUBMISSION_TIME = commands.DEADLINE + 15


@dataclass(frozen=True)
class _Listed:
    id: str
    is_running: bool
    host: str
    start: float
    end: float


class SpareJobs:
    def __init__(self, job_id: str, run: RunDir, settings: Settings) -> None:
        self._job_id = job_id
        self._run = run
        self._settings = settings
        self._name = f"torchpass-spare.{job_id}.{run.key}"
        self._unanswered_since: dict[int, float] = {}

    def arrange(self, wish: SparesWish) -> SparesReport | None:
        """Cancels what is of no use, and submits at most one job. Any number of callers may do so at once.

        None if the wish is of an earlier term.
        """
        # In this order: a successor's marks come after its claim, and an answered submission is listed.
        joined, ticket = self._run.marks("joined"), self._free_ticket()
        claim, listed = self._run.latest_claim(), self._list()
        present = [job for job in listed if job.id in wish.present]
        if claim and claim.term > wish.term:
            return None
        for job_id in set(wish.present) - joined:
            self._run.mark("joined", job_id)
        for host in wish.shunned:
            self._run.mark("shunned", host)
        overdue = time.time() - self._settings.launch.join_timeout
        coming = [job for job in listed if job not in present and job.id not in joined]
        coming = [job for job in coming if not (job.is_running and job.start < overdue)][: wish.wanted]
        if useless := [job.id for job in listed if job not in present + coming]:
            commands.run(["scancel", "--quiet", *useless])
        facts = job_control.read_facts(self._job_id, os.environ)
        submitted = refusal = ""
        if len(coming) < wish.wanted and wish.may_submit and ticket is not None and not facts.is_ending:
            try:
                submitted = self._submit(ticket, facts.seconds_left, [job.host for job in present + coming])
            except SchedulerError as error:
                if _NO_ANSWER.search(str(error)):
                    raise
                refusal = str(error)
        return SparesReport(
            coming=(*(job.id for job in coming), *filter(None, [submitted])),
            submitted=submitted,
            refusal=refusal,
            expiring=tuple(job.id for job in present if self._is_expiring(job, facts.seconds_left)),
            is_job_over=facts.stage != "running",
        )

    def close(self) -> None:
        """For the run's end. Those that run have an agent or a batch script that sees it."""
        with suppress(OSError, SchedulerError):
            if self._run.marks("asked"):
                commands.run(["scancel", "--me", f"--name={self._name}", "--state=PENDING"])

    def _list(self) -> list[_Listed]:
        """Those that run first, and then the oldest."""
        squeue = ["squeue", "--me", f"--name={self._name}"]
        rows = commands.table(squeue, ["JobID", "State", "NodeList", "StartTime", "EndTime"])
        jobs = [
            _Listed(job_id, state == "RUNNING", host, _moment(start), _moment(end))
            for job_id, state, host, start, end in rows
            if state != "COMPLETING"
        ]
        return sorted(jobs, key=lambda job: (not job.is_running, int(job.id)))

    def _free_ticket(self) -> int | None:
        """Each submission takes the next number. None while the last may still be on its way to Slurm."""
        last = max(map(int, self._run.marks("asked")), default=0)
        if last and str(last) not in self._run.marks("answered"):
            since = self._unanswered_since.setdefault(last, time.monotonic())
            if time.monotonic() < since + _SUBMISSION_TIME:
                return None
        return last + 1

    def _submit(self, ticket: int, seconds_left: float | None, taken: list[str]) -> str:
        """The new job's id. Empty if another caller was first."""
        recipe, job = Recipe.read(self._run), read_job(self._job_id)
        if not recipe:
            raise SchedulerError(f"the job's command could not be stored in {self._run.path}")
        description = commands.run(["scontrol", "--details", "show", "job", job.selector])
        # With its own nodes excluded, a spare partition of a higher tier cannot preempt the job itself.
        excluded = {*job.nodes, *taken, *self._run.marks("shunned"), *spare_shape.excluded_nodes(description)}
        state_dir = str(self._run.state_dir)
        keeper = [recipe.python, "-m", "torchpass_launcher.launch.spare_job", state_dir, self._run.key]
        sbatch = [
            *("sbatch", "--parsable", "--no-requeue", f"--job-name={self._name}"),
            f"--partition={self._settings.spares.partition}",
            *spare_shape.shape_options(description),
            *spare_shape.time_options(seconds_left),
            f"--exclude={','.join(sorted(filter(None, excluded)))}",
            f"--chdir={recipe.directory}",
            f"--output={state_dir.replace('%', '%%')}/spare-%j.out",
            f"--wrap=exec {shlex.join(keeper)}",
        ]
        env = {name: value for name, value in recipe.environment.items() if name in _NEEDED_TO_START}
        if not self._run.mark("asked", str(ticket)):
            return ""
        try:
            # A site's filter may print too, and a federation adds the cluster's name.
            return commands.run(sbatch, env=env).strip().rpartition("\n")[2].partition(";")[0]
        finally:
            self._run.mark("answered", str(ticket))

    def _is_expiring(self, job: _Listed, seconds_left: float | None) -> bool:
        lead = min(self._settings.slurm.maintenance_lead, (job.end - job.start) / 2)
        left = job.end - time.time()
        return left < lead and (seconds_left is None or left < seconds_left - 1)


def _moment(text: str) -> float:
    return int(text) if text.isdecimal() else math.inf
