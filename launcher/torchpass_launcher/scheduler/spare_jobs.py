"""The one-node jobs that bring a run its spares. Coordinators come and go, so none keeps the list.

Slurm has it, under a name that is the run's own. Marks in the run's directory add what Slurm cannot know.
"""

import asyncio
import math
import os
import re
import shlex
import sys
import time
from collections.abc import Awaitable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from torchpass_launcher.assignment import Assignment
from torchpass_launcher.config.settings import Settings, SparesSettings
from torchpass_launcher.errors import UsageError
from torchpass_launcher.protocol.scheduler import SchedulerError, SpareDemand, SparesReport
from torchpass_launcher.scheduler import commands
from torchpass_launcher.scheduler.comment import owners_comment
from torchpass_launcher.scheduler.jobs import read_facts, read_hostlist, read_job
from torchpass_launcher.scheduler.shares import shares_in
from torchpass_launcher.scheduler.slurm import choose_scheduler
from torchpass_launcher.scheduler.srun import AGENT_CODE
from torchpass_launcher.statedir.run_dir import RunDir

_SLURMS = ("SLURM_", "SLURMD_")
_OF_THE_NODE = (
    *("SLURMD_", "SLURM_CONF", "SLURM_CPU_BIND", "SLURM_MEM_BIND", "SLURM_TASK_PID", "SLURM_TOPOLOGY_"),
    *("SLURM_JOB_GPUS", "SLURM_STEP_GPUS"),
)
# Slurm records a job's environment, and sbatch and its plugins take options from it.
_NEEDED_TO_START = (
    *("HOME", "LANG", "LC_ALL", "LD_LIBRARY_PATH", "LOGNAME", "PATH", "USER"),
    *("PYTHONHOME", "PYTHONPATH", "PYTHONUSERBASE", "SLURM_CONF", "SLURM_CONF_SERVER"),
)
_NO_ANSWER = re.compile("gave no answer|Unable to contact slurm controller|timed out")
_SUBMISSION_TIME = commands.DEADLINE + 15
_COPIED = {"Account": "--account", "QOS": "--qos", "WCKey": "--wckey", "Network": "--network"}
_CLOSED_FABRICS = {
    "switch/hpe_slingshot": "gives each job step its own Slingshot network",
    "switch/nvidia_imex": "gives each job its own IMEX channel",
}
_RESOURCE = re.compile(r"(?:^|,)(\w+(?::[\w.-]+)?:\d+)\(")
# `stable*1` and `[a*2&b*4]` ask for a feature on some of the nodes only.
_COUNTED_FEATURE = re.compile(r"\[[^]]*\*[^]]*]|(?:\([^)]*\)|[^&|,()]+)\*\d+")
_DEADLINE_SLACK = 120
"""Slurm rounds a limit down to whole minutes to meet a deadline. The spare must not end before its job."""

Result = TypeVar("Result")

_SLURM_TIMEOUT = 1.0
"""Less than an election stays open."""


class SpareJobSpec(msgspec.Struct, frozen=True):
    """What a spare job needs to start an agent like the others. It is kept out of Slurm's record.

    Words are bytes, since neither arguments nor variables need be UTF-8.
    """

    assignment: Assignment
    _python: bytes
    _directory: bytes
    _step: tuple[bytes, ...]
    _variables: tuple[bytes, ...]

    @classmethod
    def store(cls, run: RunDir, assignment: Assignment, step: Sequence[str]) -> None:
        """As this process runs. `step` is the end of srun's command line. The first to store one wins."""
        here = os.fsencode(sys.executable), os.getcwdb()
        spec = cls(assignment, *here, tuple(map(os.fsencode, step)), _pack(os.environ))
        with suppress(OSError):  # The first submission will say so.
            run.keep("recipe", spec)

    @classmethod
    def read(cls, run: RunDir) -> "SpareJobSpec | None":
        return run.kept("recipe", cls)

    @property
    def python(self) -> str:
        return os.fsdecode(self._python)

    @property
    def directory(self) -> str:
        return os.fsdecode(self._directory)

    @property
    def step(self) -> list[str]:
        return list(map(os.fsdecode, self._step))

    @property
    def environment(self) -> dict[str, str]:
        return _unpack(self._variables)

    def environment_in(self, spare_job: Mapping[str, str]) -> dict[str, str]:
        """For srun, which has to see the spare job as its own."""
        env = {name: value for name, value in self.environment.items() if not name.startswith(_SLURMS)}
        return env | {name: value for name, value in spare_job.items() if name.startswith(_SLURMS)}


def _is_identity(name: str) -> bool:
    return name == "ENVIRONMENT" or (name.startswith(_SLURMS) and not name.startswith(_OF_THE_NODE))


def _pack(env: Mapping[str, str]) -> tuple[bytes, ...]:
    return tuple(os.fsencode(f"{name}={value}") for name, value in env.items())


def _unpack(variables: Sequence[bytes]) -> dict[str, str]:
    return dict(os.fsdecode(each).partition("=")[::2] for each in variables)


@dataclass(frozen=True)
class _Listed:
    id: str
    is_running: bool
    host: str
    start: float
    end: float


class SpareJobs:
    """Submits and cancels one run's spare jobs. Calls block on Slurm, so they belong on a thread."""

    def __init__(self, job_id: str, run: RunDir, settings: Settings) -> None:
        self._job_id = job_id
        self._run = run
        self._settings = settings
        self._name = f"torchpass-spare.{job_id}.{run.key}"
        self._unanswered_since: dict[int, float] = {}
        self._switch_type: str | None = None

    def arrange(self, demand: SpareDemand) -> SparesReport | None:
        """Cancels what is of no use, and submits at most one job. Any number of callers may do so at once.

        None if the demand is of an earlier term.
        """
        # In this order: a successor's marks come after its claim, and an answered submission is listed.
        joined, ticket = self._run.marks("joined"), self._free_ticket()
        claim, listed = self._run.latest_claim(), self._list()
        present = [job for job in listed if job.id in demand.present]
        if claim and claim.term > demand.term:
            return None
        for job_id in set(demand.present) - joined:
            self._run.mark("joined", job_id)
        for host in demand.quarantined:
            self._run.mark("shunned", host)
        overdue = time.time() - self._settings.launch.join_timeout
        coming = [job for job in listed if job not in present and job.id not in joined]
        coming = [job for job in coming if not (job.is_running and job.start < overdue)][: demand.wanted]
        if useless := [job.id for job in listed if job not in present + coming]:
            commands.run(["scancel", "--quiet", *useless])
        facts = read_facts(self._job_id, os.environ)
        submitted = refusal = ""
        if len(coming) < demand.wanted and demand.may_submit and ticket is not None and not facts.is_ending:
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
        spec, job = SpareJobSpec.read(self._run), read_job(self._job_id)
        if not spec:
            raise SchedulerError(f"the job's command could not be stored in {self._run.path}")
        if spec.assignment.slots > 1 and (obstacle := why_unreachable(self._read_switch_type())):
            raise SchedulerError(obstacle)
        description = commands.run(["scontrol", "--details", "show", "job", job.selector])
        unwanted = read_hostlist(_field(description, "ExcNodeList"))
        # With its own nodes excluded, a spare partition of a higher tier cannot preempt the job itself.
        excluded = {*job.nodes, *taken, *self._run.marks("shunned"), *unwanted}
        state_dir = str(self._run.state_dir)
        program = [spec.python, "-m", "torchpass_launcher.launch.spare_job", state_dir, self._run.key]
        cluster = spec.environment.get("SLURM_CLUSTER_NAME")
        sbatch = [
            "sbatch",
            *shape_options(description),
            *time_options(seconds_left),
            *([f"--comment={comment}"] if (comment := owners_comment(self._job_id)) else []),
            # Or a federation would offer the spare job to all its clusters.
            *([f"--clusters={cluster}"] if cluster and _field(description, "FedOrigin") else []),
            *site_options(self._settings.spares),
            *("--parsable", "--no-requeue", f"--job-name={self._name}"),
            f"--exclude={','.join(sorted(filter(None, excluded)))}",
            f"--chdir={spec.directory}",
            f"--output={state_dir.replace('%', '%%')}/spare-%j.out",
            f"--wrap=exec {shlex.join(program)}",
        ]
        env = {name: value for name, value in spec.environment.items() if name in _NEEDED_TO_START}
        if not self._run.mark("asked", str(ticket)):
            return ""
        try:
            # A site's filter may print too, and a federation adds the cluster's name.
            return commands.run(sbatch, env=env).strip().rpartition("\n")[2].partition(";")[0]
        finally:
            self._run.mark("answered", str(ticket))

    def _read_switch_type(self) -> str:
        if self._switch_type is None:
            self._switch_type = commands.site_config().get("SwitchType", "")
        return self._switch_type

    def _is_expiring(self, job: _Listed, seconds_left: float | None) -> bool:
        lead = min(self._settings.slurm.maintenance_lead, (job.end - job.start) / 2)
        left = job.end - time.time()
        return left < lead and (seconds_left is None or left < seconds_left - 1)


def _moment(text: str) -> float:
    return int(text) if text.isdecimal() else math.inf


def shape_options(description: str) -> list[str]:
    """sbatch's options for one node that is like those which a job has.

    From `scontrol --details show job`. Where the nodes' shares differ, the largest.
    """
    if not (shares := shares_in(description)):
        raise SchedulerError("scontrol does not show what the job has on each node")
    options = ["--nodes=1", "--ntasks=1", f"--cpus-per-task={max(share.cpus for share in shares)}"]
    # Nodes differ a little in their memory, so "all of it" must not become a number.
    memory = 0 if _field(description, "MinMemoryNode") == "0" else max(share.megabytes for share in shares)
    options.append(f"--mem={memory}")
    if resources := max((_RESOURCE.findall(share.gres) for share in shares), key=_count_resources):
        options.append(f"--gres={','.join(resources)}")
    features = _COUNTED_FEATURE.sub("", _field(description, "Features"))
    if constraint := "&".join(filter(None, features.split("&"))).strip("|,"):
        options.append(f"--constraint={constraint}")
    # From 26.05 a job that shares its nodes has OverSubscribe=NO too, and a new field tells them apart.
    sharing = _field(description, "OverSubscribe")
    exclusive = _field(description, "Exclusive") or ("NODE" if sharing == "NO" else sharing)
    if exclusive in ("NODE", "USER", "MCS", "TOPO"):
        options.append("--exclusive" if exclusive == "NODE" else f"--exclusive={exclusive.lower()}")
    copied = {flag: _field(description, name) for name, flag in _COPIED.items()}
    # A star marks the default WCKey.
    return options + [f"{flag}={text}" for flag, text in copied.items() if text and not text.startswith("*")]


def site_options(spares: SparesSettings) -> list[str]:
    """They follow the job's own, since sbatch takes the last of two."""
    named = {"--partition": spares.partition, "--qos": spares.qos, "--reservation": spares.reservation}
    return [*shlex.split(spares.options or ""), *(f"{flag}={name}" for flag, name in named.items() if name)]


def why_unreachable(switch_type: str) -> str:
    """Why a spare job's ranks could not reach the job's over the fabric, if so."""
    effect = _CLOSED_FABRICS.get(switch_type)
    return f"SwitchType={switch_type} {effect}, so a spare job could not reach the ranks" if effect else ""


def time_options(seconds_left: float | None) -> list[str]:
    """However long it waits, Slurm cuts its limit to the job's end. A shorter spare is better than none."""
    if seconds_left is None:
        return []
    minutes = math.ceil(seconds_left / 60) + 1
    deadline = math.ceil(seconds_left) + _DEADLINE_SLACK
    return [f"--time={minutes}", f"--time-min={max(1, minutes // 2)}", f"--deadline=now+{deadline}"]


def _field(description: str, name: str) -> str:
    """The first line, which has the job's name, is free text. So are those from its command on."""
    fields = description.partition("\n")[2].partition("\n   Command=")[0]
    found = re.search(rf"(?<!\S){name}=(\S*)", fields)
    return found[1] if found and found[1] != "(null)" else ""


def _count_resources(resources: list[str]) -> int:
    return sum(int(each.rpartition(":")[2]) for each in resources)


def spare_jobs_of(assignment: Assignment) -> SpareJobs:
    return SpareJobs(assignment.job_id, assignment.run_dir, assignment.settings)


def prepare_agent(assignment: Assignment) -> None:
    """In an agent, before its fork server starts, since workers inherit its environment.

    A spare job's agent takes on the main job's Slurm variables: a script may size its work by these, or name
    its files.
    """
    run, own = assignment.run_dir, {name: text for name, text in os.environ.items() if _is_identity(name)}
    if assignment.spare_job:
        if not (identity := run.kept("identity", tuple[bytes, ...])):
            raise UsageError(f"{assignment.node} cannot read the job's variables in {run.path}.")
        for name in own:
            del os.environ[name]
        os.environ.update(_unpack(identity))
    elif assignment.has_queue:
        with suppress(OSError):
            run.keep("identity", _pack(own))
        if not assignment.launcher:
            # The user's srun may have taken fewer CPUs than the job has, and torch counts them.
            cpus = os.environ.get("SLURM_CPUS_ON_NODE")
            options = [f"--cpus-per-task={cpus}"] if cpus else []
            step = [*options, sys.executable, "-c", AGENT_CODE, *sys.argv[1:]]
            SpareJobSpec.store(run, assignment, step)


async def is_left_behind(assignment: Assignment) -> bool:
    """Slurm ends a job without a word to its spare jobs, which must not carry it on among themselves."""
    if assignment.spare_job:
        with suppress(SchedulerError, asyncio.TimeoutError):
            facts = await asyncio.wait_for(
                asyncio.to_thread(choose_scheduler(assignment).facts), _SLURM_TIMEOUT
            )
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
