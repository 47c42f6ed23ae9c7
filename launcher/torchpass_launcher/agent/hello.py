"""What an agent tells the coordinator about its node."""

import asyncio
import os
import signal

from msgspec.structs import replace

from torchpass_hpc.wire import messages as m
from torchpass_launcher.assignment import Assignment
from torchpass_launcher.forkserver.client import Torchrun
from torchpass_launcher.network import addresses
from torchpass_launcher.protocol import messages as p
from torchpass_launcher.scheduler import users_srun

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


async def hello(assignment: Assignment, port: int, torchrun: Torchrun | None) -> p.Hello:
    """Its contact's other addresses are those of each connection on which it is sent."""
    interface = assignment.settings.transfer.interface
    is_local = assignment.scheduler == "local"
    fast = None if is_local else addresses.fast_host(interface, os.environ, addresses.interfaces())
    switches = () if is_local else tuple(os.environ.get("SLURM_TOPOLOGY_ADDR", "").split(".")[:-1])
    greeting = p.Hello(
        assignment.node,
        p.Contact("", port, "", fast),
        assignment.node_rank,
        switches=switches,
        spare_job=assignment.spare_job,
    )
    if torchrun is None:
        return greeting
    if assignment.watched and not assignment.launcher:
        is_only_task = assignment.scheduler == "hosts"
        of_exit, of_loss = (
            ("", "") if is_only_task else await asyncio.to_thread(users_srun.hazards, os.environ)
        )
        greeting = replace(greeting, is_users_task=True, exit_hazard=of_exit, loss_hazard=of_loss)
    return replace(
        greeting,
        nproc=torchrun.nproc,
        max_restarts=torchrun.max_restarts,
        grace=torchrun.shutdown_timeout,
        stop_signals=tuple({*map(int, STOP_SIGNALS), *torchrun.stop_signals}),
    )


def interface_notice(assignment: Assignment) -> m.Notice | None:
    interface = assignment.settings.transfer.interface
    if interface and assignment.scheduler != "local" and not addresses.interfaces().get(interface):
        return m.Notice(f"transfer.interface is {interface}, which a node has no address on")
    return None
