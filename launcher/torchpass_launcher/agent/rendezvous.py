"""How launchers that the user started one by one come to share a run directory, and check that they do."""

import asyncio
import itertools
import os
import secrets
import socket
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import filelock
from msgspec.structs import replace

from torchpass_hpc.wire import messages as m
from torchpass_hpc.wire.framing import WireError
from torchpass_launcher.agent.resources import filesystem_of
from torchpass_launcher.assignment import Assignment
from torchpass_launcher.console import complain
from torchpass_launcher.errors import UsageError
from torchpass_launcher.forkserver.messages import Torchrun
from torchpass_launcher.network import addresses
from torchpass_launcher.network.connection import dial
from torchpass_launcher.protocol import messages as p
from torchpass_launcher.reaping import STOP_SIGNALS
from torchpass_launcher.scheduler import gpus, srun
from torchpass_launcher.statedir.run_dir import RunDir

Found = TypeVar("Found")

_LOCAL_FILESYSTEMS = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "ramfs", "overlay"}
_VISIBLE_WITHIN = 5.0
_STARTED_WITHIN = 15.0
_WAY_OUT = "Give --state-dir a directory on a filesystem that all nodes share."


async def meet(assignment: Assignment, port: int) -> Assignment:
    """Fills in the run's key and secret, and this node's name. `port` is this agent's."""
    run = assignment.run_dir
    await run.check_answers(assignment.settings.launch.join_timeout)
    if assignment.launcher or assignment.spare_job:
        if await _within(_VISIBLE_WITHIN, lambda: asyncio.to_thread(run.secret)):
            return assignment
        raise UsageError(f"{assignment.node} does not see the state directory {run.state_dir}. {_WAY_OUT}")
    if assignment.scheduler == "slurm":
        await _meet_in_step(assignment, run)
        return replace(assignment, secret=run.secret())
    run, node = await _meet_at_endpoint(assignment, port)
    return replace(assignment, run_key=run.key, secret=run.secret(), node=node)


async def _meet_in_step(assignment: Assignment, run: RunDir) -> None:
    """On a network filesystem a missing node may just be slow to start; on a local one, hardly."""
    run.create()
    run.sign_in(assignment.node)
    expected = set(assignment.nodes or ())
    if filesystem_of(run.path) in _LOCAL_FILESYSTEMS and not await _within(
        _STARTED_WITHIN, lambda: asyncio.to_thread(lambda: run.signed_in() >= expected)
    ):
        absent = min(expected - run.signed_in(), default="another node")
        raise UsageError(
            f"{assignment.node} and {absent} do not share the state directory {run.state_dir}. {_WAY_OUT}"
        )


async def _meet_at_endpoint(assignment: Assignment, port: int) -> tuple[RunDir, str]:
    """The run is the one whose founder answers at the endpoint's host. A launcher on that host founds it."""
    state_dir, endpoint = Path(assignment.state_dir), assignment.endpoint or ""
    assignment.run_dir.create_parent()
    own_address = addresses.own_address_named(endpoint)
    own = list(dict.fromkeys(filter(None, [own_address, *addresses.own_hosts()])))
    # A job of one node waits for nobody. Joining another as its spare would leave this script unrun.
    is_unnamed = assignment.node_rank is None and assignment.run_id == "none"
    if assignment.slots == 1 and (assignment.node_rank == 0 or (own_address and is_unnamed)):
        return _found(assignment, own, port)
    if own_address:
        async with filelock.AsyncFileLock(state_dir / "runs" / f"{assignment.run_key}.lock"):
            run = await _live_run(assignment, own)
            return (run, _sign_in(run, assignment)) if run else _found(assignment, own, port)
    hosts = addresses.resolve(endpoint)
    if not hosts:
        raise UsageError(f"the rendezvous host {endpoint!r} does not resolve. Give its address instead.")
    timeout = assignment.settings.launch.join_timeout
    waiting = f"no launcher on {endpoint} has shown up in the state directory {state_dir}"
    run = await _within(min(timeout, _STARTED_WITHIN), lambda: _live_run(assignment, hosts))
    if not run and timeout > _STARTED_WITHIN:
        complain(f"{waiting} yet. Do the hosts share it?", "warning")
        run = await _within(timeout - _STARTED_WITHIN, lambda: _live_run(assignment, hosts))
    if not run:
        raise UsageError(f"{waiting} within {timeout:g} s. Is one running there? {_WAY_OUT}")
    return run, _sign_in(run, assignment)


def _found(assignment: Assignment, hosts: list[str], port: int) -> tuple[RunDir, str]:
    run = RunDir(Path(assignment.state_dir), f"{assignment.run_key}.{secrets.token_hex(4)}")
    run.create()
    node = _sign_in(run, assignment)
    run.claim(p.Claim(0, node, tuple(m.Address(host, port) for host in hosts)))
    return run, node


async def _live_run(assignment: Assignment, hosts: list[str]) -> RunDir | None:
    """The run that was founded at `hosts`. Its founder may have left since."""
    for run in RunDir.newest_first(Path(assignment.state_dir)):
        if not run.key.startswith(assignment.run_key + ".") or run.outcome():
            continue
        first, latest, secret = run.claim_of(0), run.latest_claim(), run.secret()
        if not (first and latest and secret):
            continue
        ways = [m.Address(host, first.addresses[0].port) for host in hosts]
        if latest.since and any(
            way in first.addresses and not addresses.is_loopback(way.host) for way in ways
        ):
            ways = list(latest.addresses)
        with suppress(WireError):
            (await dial(ways, secret)).close()
            return run
    return None


def _sign_in(run: RunDir, assignment: Assignment) -> str:
    host = assignment.node or socket.gethostname().partition(".")[0]
    names = itertools.chain([host], (f"{host}-{number}" for number in itertools.count(2)))
    return next(name for name in names if run.sign_in(name))


async def _within(timeout: float, look: Callable[[], Awaitable[Found]]) -> Found:
    deadline = time.monotonic() + timeout
    while not (found := await look()) and time.monotonic() < deadline:
        await asyncio.sleep(0.1)
    return found


async def hello(assignment: Assignment, port: int, torchrun: Torchrun | None) -> p.Hello:
    """What an agent tells the coordinator about its node.

    Its contact's other addresses are those of each connection on which it is sent.
    """
    interface = assignment.settings.transfer.interface
    is_local = assignment.scheduler == "local"
    fast = None if is_local else addresses.fast_host(interface, os.environ, addresses.interfaces())
    # It ends in the node's name, which may have dots too.
    place = os.environ.get("SLURM_TOPOLOGY_ADDR", "").removesuffix(os.environ.get("SLURMD_NODENAME", ""))
    switches = () if is_local else tuple(place.split(".")[:-1])
    has_blocks = os.environ.get("SLURM_TOPOLOGY_ADDR_PATTERN") == "block.node"
    greeting = p.Hello(
        assignment.node,
        p.Contact("", port, "", fast),
        assignment.node_rank,
        switches=switches,
        block=".".join(switches) if has_blocks else "",
        spare_job=assignment.spare_job,
        problem=assignment.problem,
    )
    if torchrun is None:
        return greeting
    if assignment.watched and not assignment.launcher:
        is_only_task = assignment.scheduler == "hosts"
        of_exit, of_loss = ("", "") if is_only_task else await asyncio.to_thread(srun.hazards, os.environ)
        greeting = replace(greeting, is_users_task=True, exit_hazard=of_exit, loss_hazard=of_loss)
    return replace(
        greeting,
        nproc=torchrun.nproc,
        max_restarts=torchrun.max_restarts,
        grace=torchrun.shutdown_timeout,
        stop_signals=tuple({*map(int, STOP_SIGNALS), *torchrun.stop_signals}),
    )


def notices(assignment: Assignment) -> Iterator[m.Notice]:
    """What this node lacks."""
    interface = assignment.settings.transfer.interface
    if interface and assignment.scheduler != "local" and not addresses.interfaces().get(interface):
        yield m.Notice(f"transfer.interface is {interface}, which a node has no address on")
    if missing := gpus.shortfall(assignment.held_gpus, assignment.node, os.environ):
        yield m.Notice(missing)
