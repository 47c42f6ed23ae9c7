"""The lines of `torchpass jobs`: the running jobs, and what a drain would do. These fields are its JSON."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from torchpass_launcher.errors import UsageError
from torchpass_launcher.protocol.status import NodeStatus, Role, Survivability
from torchpass_launcher.report import fleet, registry, untrusted
from torchpass_launcher.report.node_timeline import HELD_ROLES
from torchpass_launcher.report.record import Record, State
from torchpass_launcher.report.summary import overview_of
from torchpass_launcher.scheduler import listing
from torchpass_launcher.scheduler.comment import has_our_part
from torchpass_launcher.scheduler.listing import ListedJob
from torchpass_launcher.wording import count

_SPARE_JOB = re.compile(r"torchpass-spare\.(\d+)\.")
_ENDED = ("finished", "failed", "stopped")


class Drain(Struct, frozen=True):
    """What draining one node would do to one job."""

    role: Role | None
    rung: str | None
    """None if no rank would move."""
    frees_node: bool | None
    """Whether the job would stop using the node, and could hand it back. None if that is not known."""
    text: str


class RunningJob(Struct, frozen=True, kw_only=True):
    job: str
    user: str
    account: str | None = None
    partition: str | None = None
    batch_host: str | None = None
    state_dir: str | None = None
    state: State | None = None
    """None if its record cannot be read."""
    step: int | None = None
    nodes: tuple[NodeStatus, ...] = ()
    survives: Survivability | None = None
    drain: Drain | None = None


class RunningJobs(Struct, frozen=True, kw_only=True):
    version: int = 1
    node: str | None
    jobs: list[RunningJob]
    problems: list[str]


def running_jobs(node: str | None) -> RunningJobs:
    """Slurm says whose a job is and which nodes it holds. Its record says only what it does with them."""
    problems: list[str] = []
    listed: list[ListedJob] | None = None
    with fleet.noting(problems):
        listed = listing.list_jobs("--states=RUNNING,SUSPENDED")
    spare_jobs = defaultdict(list)
    for each in listed or ():
        if named := _SPARE_JOB.match(each.name):
            spare_jobs[named[1], each.uid].append(each)
    jobs = []
    for each in sorted(listed or (), key=lambda each: int(each.id)):
        holders = [job for job in (each, *spare_jobs[each.id, each.uid]) if node in job.nodes]
        if (holders or not node) and (job := _of_slurm(each, problems)):
            # A node that has been in the job before is known by its spare job's id too.
            names = [*(f"{node}.{holder.id}" for holder in holders), node or ""]
            jobs.append(replace(job, drain=_drain(job, names)) if node else job)
    for job in _outside_slurm(listed is not None, problems):
        if not node:
            jobs.append(job)
        elif any(each.name == node and each.role in HELD_ROLES for each in job.nodes):
            jobs.append(replace(job, drain=_drain(job, [node])))
    return RunningJobs(node=node, jobs=jobs, problems=problems)


def _of_slurm(listed: ListedJob, problems: list[str]) -> RunningJob | None:
    """None if it is no job of torchpass-run's, or one whose record the caller may not read."""
    try:
        record = fleet.in_time(partial(_record_of, listed), "its record")
        if not record and has_our_part(listed.comment):
            raise UsageError("its record is neither in its working directory nor known to its owner's home.")
        job = _line(record) if record and record.state not in _ENDED else None
    except UsageError as error:
        if not (untrusted.is_root() or listed.uid == os.getuid()):
            return None
        problems.append(f"job {listed.id}: {error}")
        job = RunningJob(job="", user="")
    return job and replace(
        job,
        job=listed.id,
        user=registry.user_name(listed.uid),
        account=listed.account or None,
        partition=listed.partition,
        batch_host=listed.batch_host if listed.batch_host in listed.nodes else None,
    )


def _record_of(listed: ListedJob) -> Record | None:
    if not (state_dir := registry.first_record(registry.places_of(listed))):
        return None
    record = Record(state_dir)
    if record.job != listed.id and record.history.launch and record.is_running:
        raise UsageError(f"job {record.job} is using its state directory too.")
    # Until a job has formed, the record may be that of an earlier one with the same state directory.
    return record if record.job == listed.id else None


def _outside_slurm(has_asked_slurm: bool, problems: list[str]) -> Iterator[RunningJob]:
    """The caller's own. Only Slurm's jobs have a number for an id."""
    for run in registry.running():
        with fleet.noting(problems):
            record = Record(run.state_dir)
            if record.is_running and not (has_asked_slurm and record.job.isdecimal()):
                yield _line(record)


def _line(record: Record) -> RunningJob:
    overview = overview_of(record)
    return RunningJob(
        job=record.job,
        user=registry.user_name(record.owner),
        state_dir=overview.state_dir,
        state=overview.state,
        step=overview.step,
        nodes=overview.nodes,
        survives=overview.survives,
    )


def _drain(job: RunningJob, names: Sequence[str]) -> Drain:
    """`names` are what the job may call the node. Slurm's name comes last."""
    known = {each.name: each for each in job.nodes}
    node = next((known[name] for name in names if name in known), None)
    if not job.survives:
        why = f"the job is {job.state}" if job.state else "its record cannot be read"
        return Drain(node.role if node else None, None, None, f"not known: {why}")
    drain = _effect(node, job.survives)
    if names[-1] != job.batch_host:
        return drain
    way_out = f"`torchpass snapshot {job.job} --requeue` frees it"
    return replace(
        drain, frees_node=False, text=f"{drain.text}. As the batch host it stays in the job: {way_out}"
    )


def _effect(node: NodeStatus | None, survives: Survivability) -> Drain:
    if not node or node.role not in ("training", "spare"):
        return Drain(
            node.role if node else None, None, None, "training goes on: the job does not use the node"
        )
    if node.role == "training" and not survives.drain.rung:
        return Drain(node.role, None, False, survives.drain.text)
    is_counted = node.role == "training" or node.health != "flagged"
    left = f"{count(max(0, survives.spares - is_counted), 'spare')} left"
    if node.role == "training":
        return Drain(node.role, survives.drain.rung, True, f"{survives.drain.text}; {left}")
    return Drain(node.role, None, True, f"training goes on; {left}")
