"""`torchpass stacks`: what each rank of a running job is doing, with equal stacks grouped."""

import argparse
import asyncio
import os
from collections.abc import Iterable, Iterator
from contextlib import closing

from torchpass_hpc.wire.framing import WireError
from torchpass_launcher.cli.common import Subparsers
from torchpass_launcher.cli.owner import act_as_owner
from torchpass_launcher.cli.status import likeliest
from torchpass_launcher.console import complain
from torchpass_launcher.errors import FINISHED, UsageError
from torchpass_launcher.network.connection import dial
from torchpass_launcher.protocol.stacks import (
    NODE_TIMEOUT,
    AskStacks,
    NodeStacks,
    RankStacks,
    Stack,
    StacksDone,
)
from torchpass_launcher.report import registry
from torchpass_launcher.report.views.phrases import ranges
from torchpass_launcher.statedir.run_dir import RunDir
from torchpass_launcher.wording import names, printable

_INCOMPLETE = 1


def add_parser(subparsers: Subparsers) -> None:
    summary = "show each rank's host, pid and Python stack"
    parser = subparsers.add_parser("stacks", help=summary, description=summary)
    parser.add_argument(
        "job", nargs="?", metavar="JOB", help="its id or state directory (default: your running job)"
    )
    parser.set_defaults(handler=_stacks)


def _stacks(args: argparse.Namespace) -> int:
    job = args.job or os.environ.get("SLURM_JOB_ID")
    state_dir = registry.find(job) if job else likeliest()
    act_as_owner(state_dir)
    if not (runs := RunDir.newest_first(state_dir)):
        raise UsageError(
            f"job {job or state_dir} has not started, or belongs to another user. "
            "Only its owner and root can read its stacks."
        )
    if outcome := runs[0].outcome():
        raise UsageError(f"job {job or state_dir} has ended ({outcome.reason}), so it has no stacks.")
    nodes: list[NodeStacks] = []
    try:
        silent = asyncio.run(_ask(runs[0], nodes))
        trouble = f"no answer from {names(silent)}, so some stacks are missing" if silent else ""
    except (WireError, asyncio.TimeoutError) as error:
        trouble = (
            f"the job's coordinator does not answer ({str(error) or 'timed out'}). Is the job running, "
            "and in reach of this host? `torchpass status` has the ranks' pids."
        )
    for line in render(nodes):
        print(printable(line).encode("ascii", "backslashreplace").decode())
    if trouble:
        complain(trouble)
    elif not any(node.ranks for node in nodes):
        print("No rank has a process at the moment.")
    return _INCOMPLETE if trouble else FINISHED


async def _ask(run: RunDir, nodes: list[NodeStacks]) -> tuple[str, ...]:
    """Adds to `nodes` as they answer, and returns those that do not."""
    claim, secret = run.latest_claim(), run.secret()
    if not (claim and secret):
        raise WireError("it has none yet")
    with closing(await asyncio.wait_for(dial(claim.addresses, secret), 2 * NODE_TIMEOUT)) as connection:
        connection.send(AskStacks(of_job=True))
        while True:
            match await connection.receive(NodeStacks | StacksDone, 2 * NODE_TIMEOUT):
                case StacksDone(silent):
                    return silent
                case node:
                    nodes.append(node)


def render(nodes: Iterable[NodeStacks]) -> Iterator[str]:
    """The smallest group comes last, where the terminal still shows it. It is the likeliest culprit."""
    groups: dict[tuple[str, Stack], list[tuple[NodeStacks, RankStacks]]] = {}
    for pair in sorted(
        ((node, each) for node in nodes for each in node.ranks), key=lambda pair: pair[1].rank
    ):
        groups.setdefault((pair[1].note, pair[1].threads[0] if pair[1].threads else ()), []).append(pair)
    for (note, main), members in sorted(groups.items(), key=lambda group: -len(group[1])):
        yield _ranks([each.rank for _, each in members]).capitalize() + (f": {note}" if note else "")
        for node, each in members:
            host = f" (host {node.host})" if node.host not in ("", node.node) else ""
            yield f"  rank {each.rank} on {node.node}{host}, pid {each.pid or 'unknown'}"
        if main:
            yield from _thread("Main thread, most recent call last", main)
        others: dict[Stack, dict[int, None]] = {}
        for _, each in members:
            for stack in each.threads[1:]:
                others.setdefault(stack, {})[each.rank] = None
        for stack, ranks in others.items():
            yield from _thread(f"Another thread of {_ranks(list(ranks))}", stack)
        yield ""


def _ranks(ranks: list[int]) -> str:
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {ranges(ranks)}"


def _thread(title: str, stack: Stack) -> list[str]:
    return [f"  {title}:", *(f"    {call}" for call in stack)]
