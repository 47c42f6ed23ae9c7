"""The `demo` subcommand."""

import argparse
from typing import Any


def add_parser(subparsers: Any) -> None:
    summary = "train a small GPT on this machine, move a node, kill a rank, and compare with torchrun"
    subparsers.add_parser("demo", help=summary, description=summary).set_defaults(handler=_demo)


def _demo(_: argparse.Namespace) -> int:
    # Imported late: the other subcommands start faster without rich.
    from torchpass_launcher.demo.driver import run_demo

    return run_demo()
