"""The node's workers and their logs, from their fork to their exit."""

import itertools
import logging
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from string import Template
from typing import Any, TextIO

import psutil
from torch.distributed.elastic.multiprocessing.api import LogsDest
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, ProcessFailure, record
from torch.distributed.elastic.multiprocessing.tail_log import TailLog
from torch.distributed.elastic.utils.api import macros

from torchpass_launcher.forkserver import children
from torchpass_launcher.forkserver.children import start_helper
from torchpass_launcher.forkserver.job import Job
from torchpass_launcher.forkserver.messages import Placement, StopWorkers, WorkerExit
from torchpass_launcher.forkserver.worker import NewWorker
from torchpass_launcher.reaping import send_signal
from torchpass_launcher.scheduler.allocation import as_task

FINISH_TEE = signal.SIGRTMIN

KILL_TIMEOUT = 10.0  # a process in uninterruptible sleep may never go
TEE_TIMEOUT = 10.0  # nor may a tee whose console is blocked
POLL_INTERVAL = 0.02  # the end of a grandchild wakes nobody
REPORT_TIMEOUT = 30  # the report looks up the host's name, and error files may be on a stuck filesystem


@dataclass
class WorkerLogs:
    variables: dict[str, str]
    redirects: dict[int, int]  # a standard descriptor, and the open file that replaces it
    error_file: str
    tee_pid: int | None = None

    def close_files(self) -> None:
        while self.redirects:
            os.close(self.redirects.popitem()[1])

    def finish_tee(self) -> None:
        if self.tee_pid:
            os.kill(self.tee_pid, FINISH_TEE)


class Logs:
    """Where workers' output and error files go, as torchrun's LogsSpecs lays them out."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._attempts: dict[int, tuple[LogsDest, dict[int, dict[str, str]]]] = {}
        self._earlier: dict[tuple[int, int], WorkerLogs] = {}

    def open(self, placement: Placement, local_rank: int) -> WorkerLogs:
        """Opens a worker's files and starts its tee. Those of an earlier start get a number: stdout.log.1."""
        places, variables = self._attempt(placement)
        paths = {1: places.stdouts[local_rank], 2: places.stderrs[local_rank]}
        logs = WorkerLogs(variables[local_rank], {}, places.error_files.get(local_rank, ""))
        if earlier := self._earlier.get((placement.restart_count, local_rank)):
            earlier.error_file = _set_aside(logs.error_file)
            for path in paths.values():
                _set_aside(path)
        self._earlier[placement.restart_count, local_rank] = logs
        try:
            for number, path in paths.items():
                if path:
                    logs.redirects[number] = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
            teed = {}
            for number, files in ((1, places.tee_stdouts), (2, places.tee_stderrs)):
                if (path := files.get(local_rank, os.devnull)) != os.devnull:
                    # By descriptor, the tee still finds its file after that has been set aside.
                    teed[number] = (
                        f"/proc/self/fd/{logs.redirects[number]}" if path == paths[number] else path
                    )
            if teed:
                rank = placement.first_rank + local_rank
                logs.tee_pid = start_helper(lambda: self._tee(teed, places, local_rank, rank))
        except OSError:
            logs.close_files()
            raise
        return logs

    def _attempt(self, placement: Placement) -> tuple[LogsDest, dict[int, dict[str, str]]]:
        """The layout and its variables. `reify` wipes the directory, so it runs once an attempt."""
        if placement.restart_count not in self._attempts:
            plain = {rank: self._job.variables(placement, rank) for rank in range(placement.nproc)}
            envs = {rank: dict(env) for rank, env in plain.items()}
            assert self._job.config.logs_specs is not None
            places = self._job.config.logs_specs.reify(envs)
            added = {rank: dict(env.items() - plain[rank].items()) for rank, env in envs.items()}
            self._attempts[placement.restart_count] = places, added
        return self._attempts[placement.restart_count]

    def _tee(self, teed: dict[int, str], places: LogsDest, local_rank: int, rank: int) -> None:
        config = self._job.config
        prefixes = None
        if config.log_line_prefix_template:
            template = Template(config.log_line_prefix_template)
            prefix = template.safe_substitute(role_name=config.role, rank=rank, local_rank=local_rank)
            prefixes = {local_rank: prefix}
        streams = {
            1: (sys.stdout, config.duplicate_stdout_filters, places.filtered_stdout),
            2: (sys.stderr, config.duplicate_stderr_filters, places.filtered_stderr),
        }

        with ExitStack() as stack:

            def tail(path: str, destination: TextIO, **options: Any) -> None:
                tailer = TailLog(config.role, {local_rank: path}, destination, prefixes, **options)
                stack.callback(tailer.start().stop)

            for number, path in teed.items():
                console, needles, filtered_path = streams[number]
                tail(path, console)
                if needles:
                    filtered = stack.enter_context(open(filtered_path, "a", errors="replace", buffering=1))
                    tail(path, filtered, log_line_filter=lambda line, ns=needles: any(n in line for n in ns))
            signal.sigwait([FINISH_TEE])


def _set_aside(path: str) -> str:
    """The file's new path, or "" if there is no such file."""
    if not os.path.isfile(path):
        return ""
    aside = next(name for n in itertools.count(1) if not os.path.exists(name := f"{path}.{n}"))
    os.rename(path, aside)
    return aside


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
    """Forks workers and notes their exits. It owns their logs. Called on the server's one thread."""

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
            env = job.env | variables | (job.transparent_mode if "TORCHPASS_AGENT" in variables else {})
            if job.request.slurm_tasks:
                env = as_task(env, local_rank)
            reason = reason_for_cold(env)
            command = [job.command[0], *macros.substitute(job.command[1:], str(local_rank))]
            pid = children.fork()
        except Exception:
            logs.close_files()
            logs.finish_tee()
            raise
        if pid == 0:
            raise NewWorker(job, local_rank, command, env, variables, logs.redirects, cold=reason is not None)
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


class Stop:
    """Stops some workers and everything that they started, without ever blocking the server."""

    def __init__(self, workers: Workers, helpers: Callable[[], set[int]], request: StopWorkers) -> None:
        self._workers = workers
        self._helpers = helpers
        self._request = request
        self._targets = workers.select(request.local_ranks)
        self._known: set[psutil.Process] = set()

    def steps(self, notify: Callable[[str], None], have_signal: bool) -> Iterator[float]:
        """Yields the longest that it may be left alone. It must also be resumed whenever a child ends."""
        signum, deadline = self._request.signum, time.monotonic() + self._request.grace
        processes = self._processes()
        if signum and not have_signal:
            running = {worker.pid for worker in self._targets if worker.running}
            for worker in self._targets:
                worker.send_signal(signum, group=True)
            send_signal((p for p in self._in_groups(processes) if _group(p) not in running), signum)
        while any(worker.running for worker in self._targets) and time.monotonic() < deadline:
            yield deadline - time.monotonic()
        if late := [
            str(worker.rank) for worker in self._targets if worker.running and signum != signal.SIGKILL
        ]:
            notify(
                f"killing rank {', '.join(late)} after the grace period of {self._request.grace:g} s; "
                "--shutdown-timeout allows more"
            )
        # A wrapper script dies at once, while the program under it may still be saving its work.
        while signum and self._in_groups(self._processes()) and time.monotonic() < deadline:
            yield POLL_INTERVAL

        deadline = time.monotonic() + KILL_TIMEOUT
        while (processes := self._processes()) and time.monotonic() < deadline:
            send_signal(processes, signal.SIGKILL)
            yield POLL_INTERVAL
        if processes:
            pids = ", ".join(str(process.pid) for process in processes)
            notify(
                f"SIGKILL did not end pid {pids}, which may be stuck in a driver; the node may need a reboot"
            )
        for worker in self._targets:
            self._workers.note_exit(worker.pid, -signal.SIGKILL)
            worker.logs.finish_tee()

        deadline = time.monotonic() + TEE_TIMEOUT
        while any(worker.logs.tee_pid for worker in self._targets) and time.monotonic() < deadline:
            yield deadline - time.monotonic()
        self._workers.unstopped = [w for w in self._workers.unstopped if w not in self._targets]

    def _in_groups(self, processes: list[psutil.Process]) -> list[psutil.Process]:
        groups = {worker.pid for worker in self._targets}
        return [process for process in processes if _group(process) in groups]

    def _processes(self) -> list[psutil.Process]:
        """The targets and their descendants. Orphans are children of the server, as their subreaper."""
        others = [worker for worker in self._workers.unstopped if worker not in self._targets]
        foreign = self._helpers() | {worker.pid for worker in others if worker.running}
        found = []
        for child in psutil.Process().children():
            if child.pid not in foreign and (not others or self._is_ours(child)):
                found.append(child)
                with suppress(psutil.Error):
                    found += child.children(recursive=True)
        self._known.update(found)
        return found

    def _is_ours(self, child: psutil.Process) -> bool:
        """An orphan that has left both its session and its environment goes with the node's last worker."""
        pids = {worker.pid for worker in self._targets}
        if child.pid in pids or child in self._known:
            return True
        try:
            ranks = {str(worker.rank) for worker in self._targets}
            return os.getsid(child.pid) in pids or child.environ().get("RANK") in ranks
        except (OSError, psutil.Error):
            return False


def _group(process: psutil.Process) -> int | None:
    try:
        return os.getpgid(process.pid)
    except ProcessLookupError:
        return None


def write_report(name: str, exits: list[WorkerExit], workers: Mapping[int, Worker], descriptor: int) -> None:
    """torchrun's report on failed workers. Runs in a child, since `record` changes its process."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    signal.alarm(REPORT_TIMEOUT)
    logging.disable()  # torch logs a traceback of its own for a damaged error file

    failed = [exit for exit in exits if exit.status] or exits
    # Times count in whole seconds, and of equal ones torch takes the first for the root cause.
    failed.sort(key=lambda exit: workers[exit.pid].ended_at or 0)
    if not failed:
        return
    error = ChildFailedError(name, {workers[e.pid].rank: _failure(e, workers[e.pid]) for e in failed})
    with open(descriptor, "w", errors="replace") as report:
        report.write("".join(traceback.format_exception_only(error)).rstrip())

    def fail() -> None:
        raise error

    with suppress(ChildFailedError):
        record(fail)()


def _failure(exit: WorkerExit, worker: Worker) -> ProcessFailure:
    try:
        failure = ProcessFailure(exit.local_rank, exit.pid, exit.status, worker.logs.error_file)
        ChildFailedError("", {worker.rank: failure})  # some damage shows only when it is formatted
    except Exception:
        failure = ProcessFailure(exit.local_rank, exit.pid, exit.status, "")
        failure.message = f"{worker.logs.error_file} is damaged; see the worker's own output"
    if failure.error_file != worker.logs.error_file and worker.ended_at:
        failure.timestamp = int(worker.ended_at)
    return failure
