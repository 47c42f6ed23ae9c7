"""The `torchpass-run` command."""

import asyncio
import dataclasses
import os
import signal
import sys
from typing import NoReturn

import msgspec

from torchpass_launcher import assignment as assignments
from torchpass_launcher import errors, version
from torchpass_launcher.agent.main import refuse, run_agent
from torchpass_launcher.assignment import Assignment
from torchpass_launcher.config import command_line
from torchpass_launcher.config.command_line import CommandLine
from torchpass_launcher.config.endpoint import with_join_timeout
from torchpass_launcher.forkserver.launch import RUNNER
from torchpass_launcher.launch.launcher import Launcher
from torchpass_launcher.launch.layout import lay_out
from torchpass_launcher.scheduler import tasks
from torchpass_launcher.scheduler.allocation import Allocation
from torchpass_launcher.scheduler.srun import current_nodes


def main() -> NoReturn:
    for warning in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(warning, lambda *_: None)  # Until there are ranks to pass them to.
    try:
        sys.exit(_run(sys.argv[1:]))
    except errors.UsageError as error:
        refuse(error)
        sys.exit(errors.BAD_USAGE)


def _run(argv: list[str]) -> int:
    command = command_line.parse(argv, os.environ)
    if command.help:
        print(command_line.help_text(), end="")
        return errors.FINISHED
    if command.version:
        print(version())
        return errors.FINISHED
    if given := os.environ.pop(assignments.VARIABLE, None):
        run_agent(_read_assignment(given), command)
    # Imported late: agents, which are told their settings, start faster without YAML.
    from torchpass_launcher.config.loader import load

    _check_transparent(command)
    loaded = load(command.site_config, os.environ)
    settings = with_join_timeout(command, loaded.settings, loaded.locks)
    if command.slurm_tasks:
        os.environ.update(tasks.remember_request(os.environ))
    allocation = _current_allocation(command)
    assignment = lay_out(command, settings, allocation, os.environ)
    if assignment.node or assignment.scheduler == "hosts":
        run_agent(assignment, command)
    return asyncio.run(Launcher(assignment, command, argv).run(allocation))


def _read_assignment(given: str) -> Assignment:
    try:
        assignment = msgspec.json.decode(given, type=Assignment)
    except msgspec.DecodeError as error:
        raise errors.UsageError(
            f"cannot read what the launcher sent ({error}). Install the same torchpass-hpc on both sides."
        ) from None
    if node := assignment.node or os.environ.get("SLURMD_NODENAME"):
        return msgspec.structs.replace(assignment, node=node)
    raise errors.UsageError("SLURMD_NODENAME is not set. Let the container see Slurm's variables.")


def _current_allocation(command: CommandLine) -> Allocation | None:
    allocation = Allocation.from_environment(os.environ)
    if allocation and not allocation.step and not command.standalone:
        # An earlier run in this job may have handed nodes back.
        return dataclasses.replace(
            allocation, job_nodes=current_nodes(allocation.job_id) or allocation.job_nodes
        )
    return allocation


def _check_transparent(command: CommandLine) -> None:
    if command.transparent and command.no_python:
        raise errors.UsageError(
            "--transparent cannot see a Python that --no-python's program starts. Leave --transparent out, "
            f"and have that program run `python {' '.join(RUNNER)} SCRIPT`."
        )
