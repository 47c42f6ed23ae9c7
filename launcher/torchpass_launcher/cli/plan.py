"""`torchpass plan`: how many spares a job needs, what they gain, and what its snapshots will cost."""

import argparse
import math
from collections.abc import Callable
from typing import get_args

from torchpass_launcher.cli.common import Subparsers, duration, print_json
from torchpass_launcher.errors import FINISHED, UsageError
from torchpass_launcher.planning.plan import (
    HOUR,
    PUBLISHED_RATE,
    Assumptions,
    make_plan,
    measure,
    rate_to_use,
)
from torchpass_launcher.planning.snapshots import Layout, Model, SnapshotEstimate, estimate
from torchpass_launcher.report import registry

_LEAST_OVERHEAD = 1e-6
_MULTIPLES = {"K": 1e3, "M": 1e6, "B": 1e9, "T": 1e12}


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
    add = parser.add_argument_group("snapshots", "give the first three for an estimate of them").add_argument
    add("--parameters", type=_parameters, metavar="COUNT", help="of the model, such as 350M or 8B")
    add("--layout", choices=get_args(Layout), help="hsdp: sharded within each node")
    add("--step-time", type=duration, metavar="TIME", help="of one optimizer step")
    for flag, kind, default, unit, meaning in [
        ("--link", _bandwidth, "10", "GB/S", "from one node's agent to another's"),
        ("--copy-rate", _bandwidth, "25", "GB/S", "from each GPU to its host"),
        ("--gpus-per-node", _whole(1, 1024), "8", "N", "that train"),
        ("--bytes-per-parameter", _bytes, "12", "N", "of weights and the optimizer's state"),
    ]:
        add(flag, type=kind, default=default, metavar=unit, help=f"{meaning} (default: {default})")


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
        snapshots=_snapshots(args),
    )
    plan = make_plan(job, measured, args.spares)
    if args.json:
        print_json(plan, indent=2)
    else:
        from torchpass_launcher.planning.display import show  # Other commands should not wait for rich.

        show(plan)
    return FINISHED


def _snapshots(args: argparse.Namespace) -> SnapshotEstimate | None:
    needed = {"--parameters": args.parameters, "--layout": args.layout, "--step-time": args.step_time}
    if not any(needed.values()):
        return None
    if missing := [flag for flag, value in needed.items() if not value]:
        raise UsageError(f"an estimate of the snapshots also needs {' and '.join(missing)}.")
    if args.overhead < _LEAST_OVERHEAD:
        raise UsageError("that --overhead leaves no time for a snapshot. Give a percentage, such as 1.")
    model = Model(
        parameters=args.parameters,
        bytes_per_parameter=args.bytes_per_parameter,
        layout=args.layout,
        gpus_per_node=args.gpus_per_node,
        step_seconds=args.step_time,
        copy_bytes_per_second=args.copy_rate,
        link_bytes_per_second=args.link,
    )
    return estimate(model, args.nodes, args.overhead)


def _parameters(text: str) -> float:
    multiple = _MULTIPLES.get(text[-1:].upper(), 1.0)
    wanted = "a count of parameters, such as 350M or 8B"
    return multiple * _number(text[:-1] if multiple > 1 else text, 1 / multiple, 1e15 / multiple, wanted)


def _bandwidth(text: str) -> float:
    return 1e9 * _number(text, 0.001, 10_000, "gigabytes a second, such as 10 for a link of 100 Gbit/s")


def _bytes(text: str) -> float:
    return _number(text, 0.01, 1000, "a number of bytes, such as 12 for fp32 weights and two moments")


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
