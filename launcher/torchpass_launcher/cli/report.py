"""`torchpass report`: every interruption of some jobs, and what it cost."""

import argparse
import math
import os
import pwd
import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from torchpass_launcher.cli.common import Subparsers, duration, print_json, warn_of_reuse
from torchpass_launcher.config.units import format_duration, parse_duration
from torchpass_launcher.console import complain
from torchpass_launcher.errors import FINISHED, UsageError
from torchpass_launcher.report import fleet, registry, untrusted
from torchpass_launcher.report.period import ALL_TIME, Period
from torchpass_launcher.report.record import Record, read_record
from torchpass_launcher.report.summary import TARGET, Assumptions, summarise
from torchpass_launcher.report.views import page
from torchpass_launcher.wording import printable, quoted

_DEFAULT_PERIOD = "30d"


def add_parser(subparsers: Subparsers) -> None:
    summary, assumed = "list every interruption of some jobs, and what it cost", Assumptions()
    parser = subparsers.add_parser("report", help=summary, description=summary)
    parser.add_argument(
        "jobs", nargs="*", metavar="JOB", help="an id or a state directory (default: all jobs of a period)"
    )
    add = parser.add_argument_group(
        "all jobs of a period", "WHEN is a date, a date and time, or an age such as 7d"
    ).add_argument
    add(
        "--since", type=_moment, metavar="WHEN", help=f"its start (default: {_DEFAULT_PERIOD} before its end)"
    )
    add("--until", type=_moment, metavar="WHEN", help="its end (default: now)")
    add("--user", type=_uid, help="whose jobs (default: yours; for root, everyone's)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--html", type=Path, metavar="FILE", help="also write a self-contained page with charts"
    )
    parser.add_argument(
        "--target",
        type=_share,
        default=TARGET,
        metavar="PERCENT",
        help=f"of interruptions that should lose no progress (default: {TARGET * 100:g})",
    )
    for flag, default, meaning in (
        (
            "--checkpoint-interval",
            assumed.checkpoint_interval_seconds,
            "between the script's own checkpoints",
        ),
        ("--restart-time", assumed.restart_seconds, "that a restart from a checkpoint takes"),
    ):
        described = f"the time {meaning} (default: {format_duration(default)})"
        parser.add_argument(flag, type=duration, default=default, metavar="TIME", help=described)
    parser.set_defaults(handler=_report)


def _report(args: argparse.Namespace) -> int:
    problems: list[str] = []
    if args.jobs:
        period, records = ALL_TIME, _named(args)
    else:
        period, uid = _period(args), args.user
        if uid is None and not untrusted.is_root():
            uid = os.getuid()
        records = fleet.records_of(period, uid, args.checkpoint_interval, problems)
    for problem in problems:
        complain(problem, "warning")
    assumptions = Assumptions(args.checkpoint_interval, args.restart_time)
    summary = summarise(records, assumptions, args.target, period, problems)
    if args.html:
        page.write(args.html, summary, records)
    if args.json:
        print_json(summary)
        return FINISHED
    # Imported late: the other subcommands start faster without rich.
    from torchpass_launcher.report.views.terminal import open_console, render, show

    console = open_console()
    show(console, render(summary, console.width))
    return FINISHED


def _named(args: argparse.Namespace) -> list[Record]:
    if (args.since, args.until, args.user) != (None, None, None):
        raise UsageError("--since, --until and --user choose the jobs themselves. Give those, or name jobs.")
    state_dirs = {registry.find(job): job for job in args.jobs}
    records = [read_record(each, args.checkpoint_interval) for each in state_dirs]
    for job, record in zip(state_dirs.values(), records, strict=True):
        warn_of_reuse(job, record)
    return records


def _period(args: argparse.Namespace) -> Period:
    until = math.inf if args.until is None else args.until
    end = min(until, time.time())
    since = end - parse_duration(_DEFAULT_PERIOD) if args.since is None else args.since
    if since >= end:
        raise UsageError("the period is empty. Give --since a time that has passed, and is before --until.")
    return Period(since, until)


def _moment(text: str) -> float:
    """In local time, unless it names a zone. A bare number could be a date, a year or seconds."""
    if not text.strip().isdecimal():
        with suppress(ValueError, OverflowError):
            return datetime.fromisoformat(text.strip().replace("Z", "+00:00")).timestamp()
        with suppress(ValueError):
            return time.time() - parse_duration(text)
    advice = "Write 2026-03-01, 2026-03-01T08:00, or an age of up to 365d."
    raise argparse.ArgumentTypeError(printable(f"{quoted(text)} is not a time. {advice}"))


def _uid(text: str) -> int:
    try:
        return int(text) if text.isdecimal() else pwd.getpwnam(text).pw_uid
    except (KeyError, ValueError):
        raise argparse.ArgumentTypeError(printable(f"there is no user {quoted(text)}.")) from None


def _share(text: str) -> float:
    try:
        percent = float(text.removesuffix("%"))
    except ValueError:
        percent = -1.0
    if not 0 <= percent <= 100 or (0 < percent <= 1 and not text.endswith("%")):
        raise argparse.ArgumentTypeError(
            printable(f"{quoted(text)} is not a percentage. Write one such as 95%.")
        )
    return percent / 100
