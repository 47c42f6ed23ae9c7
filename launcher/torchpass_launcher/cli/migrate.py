"""`torchpass migrate`: asks a running job to move one node's ranks, and waits for the result."""

import argparse
import asyncio
import os
import sys
import time
from contextlib import closing
from typing import Any

from torchpass_hpc.wire.framing import WireError
from torchpass_launcher.cli.common import Subparsers
from torchpass_launcher.cli.owner import act_as_owner
from torchpass_launcher.console import announcement
from torchpass_launcher.errors import UsageError
from torchpass_launcher.network.connection import Connection, dial
from torchpass_launcher.protocol import messages as p
from torchpass_launcher.report import registry
from torchpass_launcher.statedir.event_log import read_events
from torchpass_launcher.statedir.run_dir import RunDir

_HAND_OVER_TIME = 5.0
_LONGEST_SILENCE = 60.0
"""Of the coordinator's node. The move itself may take far longer."""


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser("migrate", help="move a node's ranks to a spare")
    parser.add_argument("node", metavar="NODE")
    parser.add_argument("--to", metavar="NODE", help="the spare to use")
    parser.add_argument("--job", help="a job's id or state directory; needed if several jobs have NODE")
    parser.set_defaults(handler=_migrate)


async def request_move(run: RunDir, request: p.Migrate) -> p.Outcome:
    return await ask(run, request, "move")


async def ask(run: RunDir, request: p.Migrate | p.StoreSnapshot, verb: str) -> p.Outcome:
    """The coordinator's role may be changing hands just then, so a failed connection is tried again."""
    deadline = time.monotonic() + _HAND_OVER_TIME
    while not (outcome := run.outcome()):
        try:
            with closing(await _reach(run)) as connection:
                connection.expire_after(_LONGEST_SILENCE)
                connection.send(request)
                answer: p.Outcome = await connection.receive(p.Outcome)
                return answer
        except WireError as error:
            if time.monotonic() > deadline:
                return p.Outcome(
                    1, f"the job does not answer ({error}). Is it running, and in reach of this host?"
                )
            await asyncio.sleep(0.1)
    return p.Outcome(2, f"the job has ended ({outcome.reason}), so there is nothing to {verb}.")


def _migrate(args: argparse.Namespace) -> int:
    outcome = asyncio.run(request_move(_find_run(args.job, args.node), p.Migrate(args.node, args.to)))
    level: Any = "error" if outcome.status else "info"
    print(announcement(outcome.reason, level), file=sys.stderr if outcome.status else sys.stdout)
    return outcome.status


def _find_run(job: str | None, node: str) -> RunDir:
    if job := job or os.environ.get("SLURM_JOB_ID"):
        act_as_owner(state_dir := registry.find(job))
        runs = RunDir.newest_first(state_dir)
        if not runs:
            raise UsageError(
                f"job {job} has not started, or belongs to another user. Only its owner and root can move it."
            )
        # Jobs that were started with the same endpoint's port share their default state directory.
        return next((run for run in runs if not run.outcome() and node in run.signed_in()), runs[0])
    runs = [run for run in registry.running() if _has_node(run, node) and asyncio.run(answers(run))]
    if not runs:
        raise UsageError(f"none of your running jobs has a node {node}. Name the job with --job.")
    if len(runs) > 1:
        found = ", ".join(run.state_dir.name for run in runs)
        raise UsageError(f"several of your jobs have a node {node}: {found}. Name one with --job.")
    return runs[0]


def _has_node(run: RunDir, node: str) -> bool:
    starts = [event for event in read_events(run.state_dir) if event["event"] == "job_started"]
    return not starts or node in (*starts[-1]["nodes"], *starts[-1]["spares"], *run.signed_in())


async def answers(run: RunDir) -> bool:
    """A job that was killed outright has left no outcome."""
    try:
        (await _reach(run)).close()
    except WireError:
        return False
    return True


async def _reach(run: RunDir) -> Connection:
    claim, secret = run.latest_claim(), run.secret()
    if not (claim and secret):
        raise WireError("it has no coordinator yet")
    return await dial(claim.addresses, secret)
