"""`torchpass site`: the commands that Slurm and a site's services run."""

import argparse
import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from torchpass_launcher.cli import health_check
from torchpass_launcher.cli.common import Subparsers
from torchpass_launcher.config import loader
from torchpass_launcher.errors import FINISHED, UsageError
from torchpass_launcher.protocol.scheduler import SchedulerError
from torchpass_launcher.scheduler import commands, node_states


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser("site", help="for admins: what Slurm and the site's services run")
    actions = parser.add_subparsers(dest="action", required=True)

    publish = actions.add_parser("publish", help="write all nodes' states to slurm.node_state_file")
    publish.add_argument("file", nargs="?", metavar="FILE", help="write here instead")
    publish.set_defaults(handler=partial(_asking_slurm, _publish))

    spares = actions.add_parser("spares", help="print how many spares a new job gets")
    spares.add_argument("--wanted", metavar="N", help="default: spares.default")
    spares.add_argument("--partition", metavar="NAMES", help="default: Slurm's default partition")
    spares.set_defaults(handler=partial(_asking_slurm, _spares))

    health_check.add_parser(actions)


def _asking_slurm(action: Callable[[argparse.Namespace], None], args: argparse.Namespace) -> int:
    try:
        action(args)
    except SchedulerError as error:
        raise UsageError(f"{error}. Check that Slurm's commands work on this host.") from None
    return FINISHED


def _publish(args: argparse.Namespace) -> None:
    path = args.file or loader.load(None, os.environ).settings.slurm.node_state_file
    if not path:
        raise UsageError(f"slurm.node_state_file is not set. Set it in {loader.SYSTEM_FILE}, or name a file.")
    try:
        node_states.publish(Path(path))
    except OSError as error:
        raise UsageError(f"cannot write {path} ({error.strerror}). Check its directory.") from None


def _spares(args: argparse.Namespace) -> None:
    """A job that names several partitions may start in any, so it has to suit them all."""
    if args.wanted is not None and not re.fullmatch("[0-9]{1,6}", args.wanted):
        raise UsageError(f"--torchpass-spares is {args.wanted!r}. Give a whole number, 0 or more.")
    partitions = (args.partition or _default_partition()).split(",")
    # Not this process's environment: its partition is that of the job from which this one is submitted.
    env = {loader.FILE_VARIABLE: os.environ.get(loader.FILE_VARIABLE, "")}
    rules = {name: loader.load(None, env, name).settings.spares for name in partitions}
    caps = {name: rule.max for name, rule in rules.items() if rule.max is not None}
    if args.wanted is None:
        print(min([*(rule.default for rule in rules.values()), *caps.values()]))
        return
    for name, cap in sorted(caps.items(), key=lambda pair: pair[1]):
        if int(args.wanted) > cap:
            where = name and f" in partition {name}"
            raise UsageError(
                f"--torchpass-spares={args.wanted} is over the site's cap of {cap}{where} "
                f"(spares.max). Ask for {cap} or fewer."
            )
    print(int(args.wanted))


def _default_partition() -> str:
    """Empty where PrivateData hides it. The partition's own cap is then checked at launch."""
    try:
        names = commands.run(["sinfo", "--all", "--noheader", "--format=%P"]).split()
    except SchedulerError:
        return ""
    return next((name.removesuffix("*") for name in names if name.endswith("*")), "")
