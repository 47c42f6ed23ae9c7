"""The `verify` subcommand."""

import argparse

from torchpass_launcher.cli.common import Subparsers


def add_parser(subparsers: Subparsers) -> None:
    # argparse must see no flag here: most are torchpass-run's, and after the script's name all are its own.
    parser = subparsers.add_parser(
        "verify", help="rehearse faults on your own script", add_help=False, prefix_chars="\0"
    )
    parser.add_argument("words", nargs=argparse.REMAINDER)
    parser.set_defaults(handler=_verify)


def _verify(args: argparse.Namespace) -> int:
    # Imported late: the other subcommands start faster without it.
    from torchpass_launcher.verify.command import run

    return run(args.words)
