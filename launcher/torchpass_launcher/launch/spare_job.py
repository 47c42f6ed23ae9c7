"""The batch script of a spare job: runs one more agent of the main job, for as long as that job lasts."""

import asyncio
import os
import signal
import subprocess
import sys
from pathlib import Path

from msgspec.structs import replace

from torchpass_launcher import assignment as assignments
from torchpass_launcher import errors
from torchpass_launcher.console import announcement
from torchpass_launcher.protocol.scheduler import SchedulerError, SpareJob
from torchpass_launcher.scheduler.allocation import Allocation
from torchpass_launcher.scheduler.jobs import has_left_queue, read_facts
from torchpass_launcher.scheduler.spare_jobs import SpareJobs, SpareJobSpec
from torchpass_launcher.scheduler.srun import srun_command
from torchpass_launcher.statedir.run_dir import RunDir

_LINGERING = 15.0


def main(state_dir: str, key: str) -> int:
    run, allocation = RunDir(Path(state_dir), key), Allocation.from_environment(os.environ)
    spec = SpareJobSpec.read(run)
    if run.outcome() or (spec and _is_over(run, spec)):
        print(announcement("the job that asked for this spare has ended"))
        status = errors.FINISHED
    elif spec and allocation:
        status = asyncio.run(_run_agent(run, spec, allocation))
    else:
        reason = f"{run.path} cannot be read here. The spares' partition must share the job's filesystem."
        print(announcement(reason, "error"))
        return errors.BAD_USAGE
    if spec and _is_over(run, spec):  # It may have been killed outright.
        SpareJobs(spec.assignment.job_id, run, spec.assignment.settings).close()
    return status


def _is_over(run: RunDir, spec: SpareJobSpec) -> bool:
    if run.outcome():
        return True
    try:
        return read_facts(spec.assignment.job_id, spec.environment).stage != "running"
    except SchedulerError:
        return has_left_queue(spec.assignment.job_id)


async def _run_agent(run: RunDir, spec: SpareJobSpec, allocation: Allocation) -> int:
    assignment, host = spec.assignment, allocation.job_nodes[0]
    # A name that the job has given up stays fenced out.
    is_new = host not in (assignment.nodes or ()) and run.sign_in(host)
    node = host if is_new else f"{host}.{allocation.job_id}"
    run.sign_in(node)
    assignment = replace(assignment, node=node, spare_job=SpareJob(allocation.job_id, host))
    arguments, env = srun_command(allocation, spec.environment_in(os.environ), [], spec.step)
    env[assignments.VARIABLE] = assignment.pack()
    # The agent gets it too, and this process must outlive it.
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, lambda: None)
    srun = await asyncio.create_subprocess_exec(*arguments, env=env, stdin=subprocess.DEVNULL)
    exited = asyncio.create_task(srun.wait())
    ended = asyncio.create_task(run.wait_for_end(assignment.settings.heartbeat.timeout))
    await asyncio.wait([exited, ended], return_when=asyncio.FIRST_COMPLETED)
    await asyncio.wait([exited], timeout=_LINGERING)
    if srun.returncode is None:
        srun.terminate()
    return errors.SCRIPT_FAILED if srun.returncode else errors.FINISHED


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
