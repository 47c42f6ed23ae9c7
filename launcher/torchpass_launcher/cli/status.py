"""`torchpass status`: how a job stands, from its state directory alone."""

import argparse
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from torchpass_launcher.cli.common import Subparsers, print_json, warn_of_reuse
from torchpass_launcher.errors import FINISHED, UsageError
from torchpass_launcher.report import registry, untrusted
from torchpass_launcher.report.record import Record, read_record
from torchpass_launcher.report.summary import Overview, overview_of
from torchpass_launcher.statedir import event_log
from torchpass_launcher.wording import names

_INTERVAL = 1.0
_SLURM_INTERVAL = 30.0
_REST = 10
"""For each second that the record takes to read. A login node is shared."""


def add_parser(subparsers: Subparsers) -> None:
    summary = "show a job's nodes, step and health, and what it would survive"
    parser = subparsers.add_parser("status", help=summary, description=summary)
    parser.add_argument(
        "job",
        nargs="?",
        metavar="JOB",
        help="its id or state directory (default: your running or latest job)",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object; with --watch, one a line")
    parser.add_argument("--watch", action="store_true", help="follow the job until it ends")
    parser.set_defaults(handler=_status)


def _status(args: argparse.Namespace) -> int:
    job = args.job or os.environ.get("SLURM_JOB_ID")
    state_dir = registry.find(job) if job else likeliest()
    record = read_record(state_dir)
    warn_of_reuse(job or record.job, record)
    overviews = _follow(state_dir) if args.watch else [overview_of(record)]
    if args.json:
        for overview in overviews:
            print_json(overview)
    else:
        _show(overviews, args.watch)
    return FINISHED


def likeliest() -> Path:
    running = [record for run in registry.running() if (record := Record(run.state_dir)).is_running]
    if len(running) > 1:
        raise UsageError(
            f"several of your jobs are running: {names(each.job for each in running)}. Name one."
        )
    if running:
        return running[0].state_dir
    dated = []
    for state_dir in registry.known():
        with suppress(OSError):
            if events := untrusted.describe(state_dir, event_log.FILE_NAME):
                dated.append((events.st_mtime, state_dir))
    if not dated:
        raise UsageError("no job of yours is on record. Give a job's id, or the path of its state directory.")
    return max(dated)[1]


def _follow(state_dir: Path) -> Iterator[Overview]:
    """Each change. A job that is requeued or stale may yet go on, for as long as Slurm has it."""
    shown, may_ask_at = None, 0.0
    while True:
        began = time.monotonic()
        record, is_over = Record(state_dir), False
        pause = max(_INTERVAL, _REST * (time.monotonic() - began))
        if record.state in ("requeued", "stale") and began >= may_ask_at:
            is_over, may_ask_at = record.is_over_for_slurm(), began + _SLURM_INTERVAL
        overview = overview_of(Record(state_dir, is_over=True) if is_over else record)
        if overview != shown or os.isatty(1):
            yield (shown := overview)
        if is_over or overview.state in ("finished", "failed", "stopped"):
            return
        time.sleep(pause)


def _show(overviews: Iterable[Overview], is_watching: bool) -> None:
    # Imported late: the other subcommands start faster without rich.
    from rich.live import Live

    from torchpass_launcher.report.views.terminal import open_console, render_status, show

    console = open_console()
    if is_watching and console.is_interactive:
        with Live(console=console, auto_refresh=False) as live:
            for overview in overviews:
                live.update(render_status(overview, time.time()), refresh=True)
        return
    for overview in overviews:
        show(console, render_status(overview, time.time()), end="\n" if is_watching else "")
