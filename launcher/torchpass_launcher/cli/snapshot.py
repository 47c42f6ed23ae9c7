"""`torchpass snapshot`: has a running job store a snapshot, or lists those that a job has stored."""

import argparse
import asyncio
import sys
import time
from contextlib import suppress
from pathlib import Path

from torchpass_launcher import errors, wording
from torchpass_launcher.cli import migrate
from torchpass_launcher.cli.common import Subparsers, print_json
from torchpass_launcher.cli.owner import act_as_owner
from torchpass_launcher.console import announcement
from torchpass_launcher.protocol import messages as p
from torchpass_launcher.protocol.scheduler import SchedulerError
from torchpass_launcher.report import registry
from torchpass_launcher.scheduler.jobs import read_row
from torchpass_launcher.statedir import status_file, stored_snapshot
from torchpass_launcher.statedir.run_dir import RunDir


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser("snapshot", help="store a snapshot of a running job now")
    parser.add_argument("job", metavar="JOB", help="a job's id or state directory")
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--requeue", action="store_true", help="then requeue the job, with no step lost")
    action.add_argument("--list", action="store_true", help="only list the snapshots that it has stored")
    parser.add_argument("--json", action="store_true", help="list them as JSON")
    parser.set_defaults(handler=_snapshot)


def _snapshot(args: argparse.Namespace) -> int:
    if args.json and not args.list:
        raise errors.UsageError("--json goes with --list. Add that, or leave it out.")
    state_dir = registry.find(args.job)
    by_admin = act_as_owner(state_dir)
    if args.list:
        _list(state_dir, args.json)
        return errors.FINISHED
    runs = RunDir.newest_first(state_dir)
    if not runs:
        raise errors.UsageError(
            f"job {args.job} has not started, or belongs to another user. Only its owner and root can ask it."
        )
    latest = status_file.read_status(state_dir)
    if latest and args.job.isdecimal() and latest.job != args.job and not Path(args.job).is_dir():
        raise errors.UsageError(
            f"job {latest.job} has taken over the state directory of job {args.job}. Name that one."
        )
    # Launches may run side by side. The requeue ends them all, so it comes last.
    others = [run for run in runs[1:] if not run.outcome() and asyncio.run(migrate.answers(run))]
    runs = [*others, *([] if others and runs[0].outcome() else runs[:1])]
    job_id = latest.job if latest else args.job
    restarts = _restarts(job_id) if args.requeue else None
    for run in runs:
        request = p.StoreSnapshot(args.requeue and run is runs[-1], by_admin)
        outcome = asyncio.run(migrate.ask(run, request, "store"))
        if outcome.status and restarts is not None and (_restarts(job_id) or 0) > restarts:
            outcome = _requeued(job_id, state_dir, outcome)
        if outcome.status:
            print(announcement(outcome.reason, "error"), file=sys.stderr)
            return outcome.status
        print(announcement(outcome.reason))
    return errors.FINISHED


def _restarts(job_id: str) -> int | None:
    with suppress(SchedulerError):
        return int(read_row(job_id, ["RestartCnt"])[0]) if job_id.isdecimal() else None
    return None


def _requeued(job_id: str, state_dir: Path, unanswered: p.Outcome) -> p.Outcome:
    """The requeue may kill the coordinator before it has answered."""
    if not (stored := stored_snapshot.kept(state_dir)):
        return unanswered
    return p.Outcome(
        0, f"job {job_id} has been requeued, and its latest snapshot is of step {stored[-1].step}"
    )


def _list(state_dir: Path, as_json: bool) -> None:
    rows = [
        (
            each.step,
            each.time,
            sum(part.size for part in each.parts),
            stored_snapshot.folder_of(state_dir, each),
        )
        for each in stored_snapshot.kept(state_dir)
    ]
    if as_json:
        print_json(
            [{"step": n, "time": at or None, "bytes": size, "folder": str(to)} for n, at, size, to in rows]
        )
        return
    if not rows:
        print(announcement(f"{state_dir} holds no snapshot"))
    for step, stored_at, size, folder in rows:
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(stored_at)) if stored_at else ""
        print(f"step {step:<8} {when:19}  {wording.size(size):>8}  {wording.printable(str(folder))}")
