"""The `demo` subcommand."""

import argparse
from pathlib import Path

from torchpass_launcher.cli.common import Subparsers
from torchpass_launcher.demo import PAGE


def add_parser(subparsers: Subparsers) -> None:
    summary = "train a small GPT on this machine with faults, and compare with torchrun"
    parser = subparsers.add_parser("demo", help=summary, description=summary)
    parser.add_argument(
        "--html", type=Path, default=PAGE, metavar="FILE", help="where its report goes (default: %(default)s)"
    )
    parser.set_defaults(handler=_demo)


def _demo(args: argparse.Namespace) -> int:
    # Imported late: the other subcommands start faster without it.
    from torchpass_launcher.demo.driver import run_demo

    return run_demo(page=args.html)
