"""The `torchpass` command."""

import argparse
import os
import sys
from typing import NoReturn

from torchpass_launcher import errors, version
from torchpass_launcher.cli import (
    config,
    demo,
    doctor,
    jobs,
    migrate,
    plan,
    report,
    site,
    snapshot,
    stacks,
    status,
    verify,
    weights,
)
from torchpass_launcher.console import complain

_COMMANDS = (
    demo,
    verify,
    migrate,
    snapshot,
    weights,
    status,
    stacks,
    jobs,
    report,
    doctor,
    plan,
    config,
    site,
)
"""In the order of the help. Each module has an `add_parser`, which sets the command's `handler`."""

_INTERRUPTED = 130
_PIPE_CLOSED = 141


class _Version(argparse.Action):
    """argparse's own action needs the text beforehand, and looking it up would slow every command down."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> NoReturn:
        print(version())
        parser.exit()


def main() -> NoReturn:
    parser = argparse.ArgumentParser(
        prog="torchpass", description="Tools for jobs that run under torchpass-run."
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show program's version number and exit")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for module in _COMMANDS:
        module.add_parser(subparsers)
    args = parser.parse_args()
    try:
        sys.exit(args.handler(args))
    except errors.UsageError as error:
        complain(str(error))
        sys.exit(errors.BAD_USAGE)
    except BrokenPipeError:  # As after `| head`. Python would complain again at its exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(_PIPE_CLOSED)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
