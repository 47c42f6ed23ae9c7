"""`torchpass plan`: how many spares a job needs, and what they gain."""

import argparse
import math
from collections.abc import Callable

from torchpass_launcher.cli.common import Subparsers, duration, print_json
from torchpass_launcher.errors import FINISHED
from torchpass_launcher.planning.plan import (
    HOUR,
    PUBLISHED_RATE,
    Assumptions,
    make_plan,
    measure,
    rate_to_use,
)
from torchpass_launcher.report import registry


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser("plan", help="say how many spares a job of this size and length needs")
    parser.set_defaults(handler=_plan)
    add = parser.add_argument
    add("--nodes", type=_whole(1, 100_000), required=True, metavar="N", help="nodes that train")
    add("--hours", type=_hours, required=True, help="hours of training; or with a unit, as in 7d")
    rate = parser.add_mutually_exclusive_group()
    rate.add_argument(
        "--failure-rate",
        type=_rate,
        default=PUBLISHED_RATE,
        metavar="RATE",
        help="failures in 1,000 node-days (default: %(default)s, which Meta has published)",
    )
    rate.add_argument(
        "--from", dest="jobs", nargs="+", metavar="JOB", help="measure the rate: job ids or state directories"
    )
    add(
        "--confidence",
        type=_confidence,
        default="95",
        metavar="PERCENT",
        help="that the spares last (default: %(default)s)",
    )
    add("--spares", type=_whole(0, 5000), nargs="+", default=[], metavar="N", help="show these counts too")
    for flag, default, meaning in [
        ("--swap-time", "1m", "lost when a spare takes over"),
        ("--restart-time", "15m", "lost to a restart, with the wait in the queue"),
        ("--checkpoint-interval", "1h", "between the script's own checkpoints"),
    ]:
        add(flag, type=duration, default=default, metavar="TIME", help=f"{meaning} (default: {default})")
    add(
        "--overhead",
        type=_overhead,
        default="1",
        metavar="PERCENT",
        help="what snapshots add to a step (default: %(default)s)",
    )
    add("--json", action="store_true", help="print JSON")


def _plan(args: argparse.Namespace) -> int:
    measured = measure(map(registry.find, args.jobs)) if args.jobs else None
    job = Assumptions(
        nodes=args.nodes,
        hours=args.hours,
        failure_rate=rate_to_use(measured) if measured else args.failure_rate,
        confidence=args.confidence,
        snapshot_overhead=args.overhead,
        swap_seconds=args.swap_time,
        restart_seconds=args.restart_time,
        checkpoint_seconds=args.checkpoint_interval,
    )
    plan = make_plan(job, measured, args.spares)
    if args.json:
        print_json(plan, indent=2)
    else:
        from torchpass_launcher.planning.display import show  # Other commands should not wait for rich.

        show(plan)
    return FINISHED


def _number(text: str, least: float, most: float, wanted: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not least <= number <= most:
        raise argparse.ArgumentTypeError(f"{text!r} will not do. Give {wanted}.")
    return number


def _whole(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"{text!r} will not do. Give a whole number, {least} to {most}.")
        return int(text)

    return parse


def _hours(text: str) -> float:
    if text[-1:].isalpha():
        return duration(text) / HOUR
    return _number(text, 0.001, 365 * 24, "hours, up to a year's, or a number and a unit: 72, 90m, 7d")


def _rate(text: str) -> float:
    return _number(text, 0, 1e6, "the failures in 1,000 node-days, such as 6.5")


def _confidence(text: str) -> float:
    wanted = "a percentage from 50 to 99.9999, such as 99 or 0.99"
    if text.startswith(("0.", ".")):
        return _number(text, 0.5, 0.999999, wanted)
    return _number(text.removesuffix("%"), 50, 99.9999, wanted) / 100


def _overhead(text: str) -> float:
    return _number(text.removesuffix("%"), 0, 1000, "a percentage, such as 2") / 100
