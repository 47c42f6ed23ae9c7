"""torchrun's report on failed workers. Runs in a child, since `record` changes its process."""

import logging
import signal
import traceback
from collections.abc import Mapping
from contextlib import suppress

from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, ProcessFailure, record

from torchpass_launcher.forkserver.messages import WorkerExit
from torchpass_launcher.forkserver.workers import Worker

TIMEOUT = 30  # the report looks up the host's name, and error files may be on a stuck filesystem


def write_report(name: str, exits: list[WorkerExit], workers: Mapping[int, Worker], descriptor: int) -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    signal.alarm(TIMEOUT)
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
