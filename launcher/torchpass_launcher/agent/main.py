"""Runs this process as one node's agent."""

import asyncio
import os
import sys
import traceback
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NoReturn

from msgspec.structs import replace

from torchpass_hpc.wire.framing import WireError
from torchpass_launcher import errors, reaping
from torchpass_launcher.agent import launch_choice
from torchpass_launcher.agent.agent import Agent
from torchpass_launcher.agent.output_relay import relay_output
from torchpass_launcher.agent.rendezvous import meet
from torchpass_launcher.assignment import Assignment
from torchpass_launcher.config.command_line import CommandLine
from torchpass_launcher.console import Console, complain
from torchpass_launcher.coordinator.events import Rejected
from torchpass_launcher.errors import UsageError
from torchpass_launcher.network import addresses
from torchpass_launcher.network.connection import dial
from torchpass_launcher.report import registry
from torchpass_launcher.report.registry import users_directory
from torchpass_launcher.scheduler import slurm, spare_jobs
from torchpass_launcher.scheduler.output_files import OutputCopy

_THREADS = 128
_NAMING_THE_STEP = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_SRUN_COMM_PORT")


def run_agent(assignment: Assignment, command: CommandLine) -> NoReturn:
    reaping.become_subreaper()
    status, at_exit = errors.OUT_OF_HARDWARE, ExitStack()
    try:
        # Not asyncio.run, which would wait for threads that a stalled filesystem or peer still holds.
        status = asyncio.new_event_loop().run_until_complete(_run(assignment.unpacked(), command, at_exit))
    except errors.UsageError as error:
        refuse(error)
        status = errors.BAD_USAGE
    except KeyboardInterrupt:
        status = errors.SCRIPT_FAILED
    except Exception:
        traceback.print_exc()
    reaping.kill_descendants()
    at_exit.close()
    sys.stderr.flush()
    os._exit(status)


async def _run(assignment: Assignment, command: CommandLine, at_exit: ExitStack) -> int:
    command = replace(command, port_range=assignment.settings.network.port_range)
    if assignment.spare_job:
        command = replace(command, local_addr=None)  # It names the node whose command line this was.
    try:
        listener = addresses.listen(assignment.scheduler == "local", command.port_range)
        assignment = await meet(assignment, listener.getsockname()[1])
        assignment = await asyncio.to_thread(launch_choice.join, assignment, command)
        spare_jobs.prepare_agent(assignment)
    except errors.UsageError as error:
        if assignment.spare_job:
            raise  # The job goes on without it.
        with suppress(WireError):
            (await dial(assignment.launcher, assignment.secret)).send(Rejected(str(error)))
            return errors.FINISHED
        raise
    if not assignment.launcher:
        registry.remember(assignment.job_id, Path(assignment.state_dir))
    # Each stream of state holds a thread for as long as it runs.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
    log = Path(assignment.state_dir) / f"{assignment.node}.log"
    relay = relay_output(log) if assignment.watched else None
    console = Console(log, relay.original_stderr, relay.log_only) if relay else Console(log)
    output_copy = OutputCopy(Path(assignment.state_dir), os.environ)
    is_first = (assignment.node,) == (assignment.nodes or assignment.watched)[:1]
    if is_first and not (assignment.launcher or assignment.spare_job):
        output_copy.start()
    agent = Agent(assignment, command, listener, console)
    try:
        status = await agent.run()
        if agent.may_be_unable_to_exit and assignment.watched:
            at_exit.callback(slurm.cancel_unless_exited, assignment.job_id)
    finally:
        if relay:
            relay.close()
        console.flush()
        output_copy.close()
    # A launcher has the job's status from the coordinator. srun would only repeat it for every node.
    return errors.FINISHED if assignment.launcher else status


def refuse(error: UsageError) -> None:
    """Says what is wrong with the input: once, though srun may have started a launcher on every node."""
    if _is_first_to_speak(os.environ):
        complain(str(error))


def _is_first_to_speak(env: Mapping[str, str]) -> bool:
    """Not simply task 0, since the fault may be one node's. Without a shared home, every node speaks."""
    step, task = [env.get(name, "") for name in _NAMING_THE_STEP], env.get("SLURM_PROCID", "")
    if not all(part.isdecimal() for part in (*step, task)) or env.get("SLURM_STEP_NUM_TASKS") == "1":
        return True
    try:
        speaker = users_directory() / "refusals" / ".".join(step)
        speaker.parent.mkdir(parents=True, exist_ok=True)
        try:
            speaker.symlink_to(task)
        except FileExistsError:
            return os.readlink(speaker) == task  # A task's shell may call the launcher again.
    except (OSError, RuntimeError):
        pass
    return True
