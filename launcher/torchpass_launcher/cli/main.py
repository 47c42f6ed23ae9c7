"""The `torchpass` command."""

import argparse
import sys
from typing import NoReturn

from torchpass_launcher import errors
from torchpass_launcher.cli import config, migrate, site
from torchpass_launcher.demo import command as demo
from torchpass_launcher.report.output import announcement

_INTERRUPTED = 130


def main() -> NoReturn:
    parser = argparse.ArgumentParser(
        prog="torchpass", description="Tools for jobs that run under torchpass-run."
    )
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for module in (demo, migrate, config, site):
        module.add_parser(subparsers)
    args = parser.parse_args()
    try:
        sys.exit(args.handler(args))
    except errors.UsageError as error:
        print(announcement(str(error), "error"), file=sys.stderr)
        sys.exit(errors.BAD_USAGE)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
