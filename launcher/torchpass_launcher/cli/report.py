"""`torchpass report`: every interruption of some jobs, and what it cost."""

import argparse
from pathlib import Path

from torchpass_launcher.cli.common import Subparsers, duration, print_json, warn_of_reuse
from torchpass_launcher.config.units import format_duration
from torchpass_launcher.errors import FINISHED
from torchpass_launcher.report import registry
from torchpass_launcher.report.record import read_record
from torchpass_launcher.report.summary import TARGET, Assumptions, summarise
from torchpass_launcher.report.views import page
from torchpass_launcher.wording import printable, quoted


def add_parser(subparsers: Subparsers) -> None:
    summary, assumed = "list every interruption of some jobs, and what it cost", Assumptions()
    parser = subparsers.add_parser("report", help=summary, description=summary)
    parser.add_argument("jobs", nargs="+", metavar="JOB", help="an id or a state directory")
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
    state_dirs = {registry.find(job): job for job in args.jobs}
    records = [read_record(each, args.checkpoint_interval) for each in state_dirs]
    for job, record in zip(state_dirs.values(), records, strict=True):
        warn_of_reuse(job, record)
    summary = summarise(records, Assumptions(args.checkpoint_interval, args.restart_time), args.target)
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
