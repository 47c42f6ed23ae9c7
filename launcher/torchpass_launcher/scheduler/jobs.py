"""What Slurm knows of a job right now."""

import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from torchpass_launcher.protocol.scheduler import JobFacts, SchedulerError
from torchpass_launcher.scheduler import commands
from torchpass_launcher.scheduler.hostlist import expand

_COLUMNS = ["ArrayJobID", "ArrayTaskID", "NodeList", "BatchHost", "EndTime", "Reservation", "WorkDir"]
_ENDED = (
    "CANCELLED",
    "COMPLETED",
    "FAILED",
    "TIMEOUT",
    "DEADLINE",
    "BOOT_FAIL",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
)
_FACT_COLUMNS = ["BatchFlag", "Requeue", "StartTime", "EndTime", "PreemptTime", "BatchHost"]
_HOLDING_NODES = ("RUNNING", "SUSPENDED", "STOPPED", "SIGNALING", "RESIZING", "CONFIGURING")
_STAGE_COLUMNS = ["State", "RestartCnt", "Reason"]


@dataclass(frozen=True)
class Job:
    selector: str  # names this job and no other to scontrol
    nodes: list[str]
    batch_host: str
    end_time: float
    reservations: list[str]
    work_dir: Path


def read_job(job_id: str) -> Job:
    """Raises SchedulerError if Slurm cannot be asked, or has forgotten the job."""
    array_id, array_task, hostlist, batch_host, end_time, reservations, directory = read_row(job_id, _COLUMNS)
    return Job(
        selector=f"{array_id}_{array_task}" if array_task.isdecimal() else job_id,
        nodes=read_hostlist(hostlist),
        batch_host=batch_host,
        end_time=int(end_time) if end_time.isdecimal() else math.inf,
        reservations=[] if reservations == "(null)" else reservations.split(","),
        work_dir=Path(directory),
    )


def read_batch_script(selector: str) -> str:
    """Empty if Slurm has none to give, in which case scontrol still exits with 0."""
    script = commands.run(["scontrol", "write", "batch_script", selector, "-"])
    return script if script.startswith("#!") else ""


def read_submit_line(selector: str) -> str:
    """The job's sbatch command. Before 25.11 only the accounting database has it, if there is one."""
    if shown := re.search(r"^ +SubmitLine=(.*)", commands.run(["scontrol", "show", "job", selector]), re.M):
        return shown[1]
    with suppress(SchedulerError):
        sacct = ["sacct", "--allocations", "--noheader", "--parsable2", "--format=SubmitLine"]
        return commands.run([*sacct, f"--jobs={selector}"])
    return ""


def read_row(job_id: str, columns: list[str]) -> list[str]:
    """Raises SchedulerError if Slurm cannot be asked, or has forgotten the job."""
    if not (rows := own_rows(job_id, columns)):
        raise SchedulerError(f"squeue does not list job {job_id}")
    return rows[0]


def own_rows(job_id: str, columns: list[str]) -> list[list[str]]:
    """One task of an array has the array's own id, which to squeue and scontrol means all of its tasks."""
    rows = commands.table(["squeue", f"--jobs={job_id}", "--states=all"], ["JobID", *columns])
    return [row for row_id, *row in rows if row_id == job_id]


def has_left_queue(job_id: str) -> bool:
    """Whether it has ended for good, or Slurm has forgotten it. False if Slurm cannot be asked."""
    try:
        rows = own_rows(job_id, ["State"])
    except SchedulerError as error:
        return "Invalid job id" in str(error)
    return all(state in _ENDED for (state,) in rows)


def read_hostlist(text: str) -> list[str]:
    """A host list from a command's output."""
    try:
        return [] if text == "(null)" else expand(text)
    except ValueError as error:
        raise SchedulerError(f"cannot read Slurm's node list: {error}") from None


def read_facts(job_id: str, env: Mapping[str, str]) -> JobFacts:
    row = read_row(job_id, _FACT_COLUMNS + _STAGE_COLUMNS)
    batch_flag, may_requeue, start, end, preempted, batch_host, state, restarts, reason = row
    is_batch = batch_flag != "0"
    is_preempted = preempted.isdecimal() and start.isdecimal() and int(preempted) >= int(start)
    # An ending job is COMPLETING and has no time left, whoever has ended it. scancel gives no reason.
    own_restarts = env.get("SLURM_RESTART_COUNT") or "0"
    is_requeued = restarts != own_restarts
    # A spare job can outlive this run, and see the job's next one.
    is_running = state in _HOLDING_NODES and int(restarts) <= int(own_restarts)
    is_evicted = is_preempted or is_requeued or reason != "None"
    return JobFacts(
        seconds_left=max(0.0, int(end) - time.time()) if end.isdecimal() else None,
        is_preempted=is_preempted,
        can_requeue=is_batch and may_requeue == "1",
        batch_host=batch_host if is_batch else None,
        stage="running" if is_running else "evicted" if is_evicted else "cancelled",
        has_timed_out=not (is_running or is_requeued or is_preempted) and reason == "TimeLimit",
    )
