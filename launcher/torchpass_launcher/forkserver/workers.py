"""The node's workers, from their fork to their exit."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from torch.distributed.elastic.utils.api import macros

from torchpass_launcher.forkserver import children
from torchpass_launcher.forkserver.job import Job
from torchpass_launcher.forkserver.logs import Logs, WorkerLogs
from torchpass_launcher.forkserver.messages import Placement, WorkerExit
from torchpass_launcher.forkserver.worker import NewWorker
from torchpass_launcher.scheduler.tasks import as_task


@dataclass(eq=False)
class Worker:
    local_rank: int
    rank: int
    pid: int
    logs: WorkerLogs
    ended_at: float | None = None

    @property
    def running(self) -> bool:
        return self.ended_at is None

    def send_signal(self, signum: int, group: bool) -> None:
        if not self.running:
            return  # its pid may be someone else's by now
        # Just after the fork it has no group of its own yet.
        send = os.killpg if group and os.getpgid(self.pid) == self.pid else os.kill
        with suppress(ProcessLookupError, PermissionError):
            send(self.pid, signum)


class Workers:
    def __init__(self, job: Job, on_exit: Callable[[WorkerExit], None]) -> None:
        self.unstopped: list[Worker] = []  # those that have exited too, since they may have left processes
        self.by_pid: dict[int, Worker] = {}
        self._job = job
        self._logs = Logs(job)
        self._on_exit = on_exit

    def select(self, local_ranks: list[int] | None) -> list[Worker]:
        return [
            worker for worker in self.unstopped if local_ranks is None or worker.local_rank in local_ranks
        ]

    def tee_pids(self) -> set[int]:
        return {worker.logs.tee_pid for worker in self.by_pid.values() if worker.logs.tee_pid}

    def start(
        self,
        placement: Placement,
        local_rank: int,
        extra_env: dict[str, str],
        reason_for_cold: Callable[[dict[str, str]], str | None],
    ) -> tuple[int, str | None]:
        """The pid, and the reason if it starts cold. In the child this raises NewWorker."""
        job = self._job
        for earlier in self.select([local_rank]):
            earlier.logs.finish_tee()
        variables = job.variables(placement, local_rank)
        logs = self._logs.open(placement, local_rank)
        try:
            variables |= logs.variables | extra_env
            env = job.env | variables
            if job.has_slurm_tasks:
                env = as_task(env, local_rank)
            reason = reason_for_cold(env)
            command = [job.command[0], *macros.substitute(job.command[1:], str(local_rank))]
            pid = children.fork()
        except Exception:
            logs.close_files()
            logs.finish_tee()
            raise
        if pid == 0:
            cold = reason is not None
            raise NewWorker(
                local_rank,
                command,
                env,
                variables,
                logs.redirects,
                job.config.numa_options,
                cold,
                job.is_python,
            )
        logs.close_files()
        self.by_pid[pid] = Worker(local_rank, placement.first_rank + local_rank, pid, logs)
        self.unstopped.append(self.by_pid[pid])
        return pid, reason

    def note_exit(self, pid: int, status: int) -> None:
        """Takes the end of any child, whether it is a worker, a tee or neither."""
        for worker in self.by_pid.values():
            if worker.logs.tee_pid == pid:
                worker.logs.tee_pid = None
            elif worker.pid == pid and worker.running:
                worker.ended_at = time.time()
                self._on_exit(WorkerExit(worker.local_rank, pid, status))
