"""`torchpass jobs`: the running protected jobs, and what draining a node would do to them."""

import argparse
import re

from torchpass_launcher.cli.common import Subparsers, print_json
from torchpass_launcher.console import complain
from torchpass_launcher.errors import FINISHED
from torchpass_launcher.report.running import running_jobs
from torchpass_launcher.wording import printable, quoted


def add_parser(subparsers: Subparsers) -> None:
    summary = "list the running protected jobs that you may see"
    parser = subparsers.add_parser("jobs", help=summary, description=summary)
    parser.add_argument("--node", type=_node, help="say what draining this node would do to each job on it")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(handler=_jobs)


def _jobs(args: argparse.Namespace) -> int:
    found = running_jobs(args.node)
    for problem in found.problems:
        complain(problem, "warning")
    if args.json:
        print_json(found)
        return FINISHED
    # Imported late: the other subcommands start faster without rich.
    from torchpass_launcher.report.views.terminal import open_console, render_jobs, show

    show(open_console(), render_jobs(found))
    return FINISHED


def _node(text: str) -> str:
    """A list would match no job, and so look safe to drain."""
    if not re.fullmatch(r"[^\s,\[\]]+", text):
        raise argparse.ArgumentTypeError(printable(f"{quoted(text)} is not one node's name. Ask about each."))
    return text
