"""`torchpass site health-check`: root probes this node, and drains it if it is bad.

Root runs the checks that the settings name, so it reads the site's file alone, and nothing that a job wrote.
"""

import argparse
import os
import socket
from concurrent import futures
from contextlib import suppress
from pathlib import Path

from torchpass_launcher import background
from torchpass_launcher.cli.common import Subparsers
from torchpass_launcher.config import loader
from torchpass_launcher.console import announcement, complain
from torchpass_launcher.errors import FINISHED, UsageError
from torchpass_launcher.protocol.scheduler import SchedulerError
from torchpass_launcher.scheduler import commands, local_node
from torchpass_launcher.scheduler.node_states import ask_sinfo

_UNHEALTHY = 1
_LONGEST_REASON = 250
_OUT_OF_SERVICE = frozenset({"drain", "fail", "down"})
_SIGHTINGS = Path("/run/torchpass/ports.json")
_PATIENCE = 3.0


def add_parser(actions: Subparsers) -> None:
    check = actions.add_parser("health-check", help="probe this node; drain it and exit with 1 if it is bad")
    check.add_argument("--partition", metavar="NAME", help="apply this partition's settings")
    check.add_argument("--dry-run", action="store_true", help="print the reason, and do not drain")
    check.set_defaults(handler=_run)


def _run(args: argparse.Namespace) -> int:
    from torchpass_launcher.health.once import reasons_to_drain  # The filter should not wait for this import.

    node = os.environ.get("SLURMD_NODENAME") or socket.gethostname().partition(".")[0]
    try:
        settings = loader.load(None, {}, args.partition).settings
    except UsageError as error:
        if not os.environ.get("SLURM_SCRIPT_CONTEXT", "").startswith(("prolog", "epilog")):
            raise
        complain(str(error))
        return FINISHED  # Slurm drains a node whose Prolog or Epilog fails, so a typo would drain them all.
    if "SLURM_CONF" not in os.environ and (conf := local_node.conf_of_slurmd()):
        os.environ["SLURM_CONF"] = conf
    reasons = reasons_to_drain(settings, _configured_gpus(node), _SIGHTINGS)
    if not reasons:
        return FINISHED
    reason = announcement("; ".join(reasons))[:_LONGEST_REASON]
    print(reason, flush=True)
    if settings.health.log_only:
        return FINISHED
    if not args.dry_run:
        _drain(node, reason)
    return _UNHEALTHY


def _configured_gpus(node: str) -> int:
    """0 if the count cannot be compared. A busy controller must not fail a healthy node, or hold it up."""
    with suppress(OSError):
        if "/step_" in Path("/proc/self/cgroup").read_text():  # A job's cgroup hides the other jobs' GPUs.
            return 0
    try:
        return background.start(lambda: local_node.configured_gpus(node)).result(_PATIENCE)
    except (SchedulerError, futures.TimeoutError) as error:
        cause = str(error) or f"sinfo gave no answer in {_PATIENCE:g} s"
        complain(f"the GPUs are not compared with Slurm's count: {cause}", "warning")
        return 0


def _drain(node: str, reason: str) -> None:
    try:
        state = ask_sinfo([node]).get(node)
        if not (state and _OUT_OF_SERVICE.intersection(state.words)):  # Somebody else's reason stays.
            commands.run(["scontrol", "update", f"nodename={node}", "state=drain", f"reason={reason}"])
    except SchedulerError as error:
        complain(f"{node} is not drained: {error}. Check that Slurm's commands work here, or set SLURM_CONF.")
