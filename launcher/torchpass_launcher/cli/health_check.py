"""`torchpass site health-check`: root probes this node, and drains it if it is bad."""

import argparse
import os
import socket

from torchpass_launcher.cli.common import Subparsers
from torchpass_launcher.config import loader
from torchpass_launcher.console import announcement
from torchpass_launcher.errors import FINISHED, UsageError
from torchpass_launcher.protocol.scheduler import SchedulerError
from torchpass_launcher.scheduler import commands
from torchpass_launcher.scheduler.node_states import ask_sinfo

_LONGEST_REASON = 250
_OUT_OF_SERVICE = frozenset({"drain", "fail", "down"})


def add_parser(actions: Subparsers) -> None:
    check = actions.add_parser("health-check", help="probe this node, and drain it if it is bad")
    check.add_argument("--partition", metavar="NAME", help="apply this partition's settings")
    check.add_argument("--dry-run", action="store_true", help="print the reason, and do not drain")
    check.set_defaults(handler=_run)


def _run(args: argparse.Namespace) -> int:
    try:
        _health_check(args)
    except SchedulerError as error:
        raise UsageError(f"{error}. Check that Slurm's commands work on this host.") from None
    return FINISHED


def _health_check(args: argparse.Namespace) -> None:
    """Root runs the checks that the settings name, so it reads no file but the site's, and no job's word."""
    from torchpass_launcher.health.once import reasons_to_drain  # The filter should not wait for this import.

    node = os.environ.get("SLURMD_NODENAME") or socket.gethostname().partition(".")[0]
    settings = loader.load(None, {}, args.partition).settings
    reasons = reasons_to_drain(settings)
    if not reasons:
        return
    reason = announcement("; ".join(reasons))[:_LONGEST_REASON]
    print(reason)
    if args.dry_run or settings.health.log_only:
        return
    state = ask_sinfo([node]).get(node)
    if not (state and _OUT_OF_SERVICE.intersection(state.words)):  # Somebody else's reason stays.
        commands.run(["scontrol", "update", f"nodename={node}", "state=drain", f"reason={reason}"])
