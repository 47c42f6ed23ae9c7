"""The job as a whole: how long it has, its Comment, and ending it or sending it back to the queue."""

import os
import re
import signal
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from torchpass_launcher.console import announcement
from torchpass_launcher.protocol.scheduler import JobFacts, SchedulerError
from torchpass_launcher.scheduler import commands, output_files
from torchpass_launcher.scheduler.jobs import own_rows, read_job, read_row

# Once a requeued job has left its nodes, Slurm holds it for two minutes unless its start time is still in
# the future. So `now` would not do: this many seconds must outlast the job's exit and the epilog.
_RESTART_DELAY = 15
_TIME_TO_EXIT = 15
_FACT_COLUMNS = ["BatchFlag", "Requeue", "StartTime", "EndTime", "PreemptTime", "BatchHost"]
_HOLDING_NODES = ("RUNNING", "SUSPENDED", "STOPPED", "SIGNALING", "RESIZING", "CONFIGURING")
_STAGE_COLUMNS = ["State", "RestartCnt", "Reason"]
_OURS = re.compile(r"(?:^|; )torchpass: (?:spares=\S+ vacated=\S+|ended: .*)\Z")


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
    )


def cancel_unless_exited(job_id: str) -> None:
    """For a process about to exit. Some filesystems hold it for ever, and Slurm would wait for it."""
    with suppress(SchedulerError, OSError):
        script = f'sleep {_TIME_TO_EXIT} && kill -0 "$0" && exec scancel "$1"'
        commands.start_detached(["/bin/sh", "-c", script, str(os.getpid()), read_job(job_id).selector])


def leave_reason(job_id: str, env: Mapping[str, str], reason: str, in_comment: bool) -> None:
    """Why the job ends, for when neither srun nor the state directory can pass that on."""
    if in_comment:
        with suppress(SchedulerError):
            _show(job_id, read_job(job_id).selector, f"ended: {reason}")
    with suppress(SchedulerError, OSError):
        for file in output_files.read_files(job_id, env)[1:]:
            output_files.append_line(file, announcement(reason, "error"))


@contextmanager
def _sigterm_deferred() -> Iterator[None]:
    """Commands inherit this thread's mask, so they live through the signal that they bring about."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _show(job_id: str, selector: str, ours: str) -> None:
    before = next((text for (text,) in own_rows(job_id, ["Comment"]) if text != "(null)"), "")
    parts = [_OURS.sub("", before), f"torchpass: {ours}"]
    if (after := "; ".join(filter(None, parts))) != before:
        commands.run(["scontrol", "update", f"jobid={selector}", f"comment={after}"])
