"""Notices a DataLoader worker that a signal has ended, before torch raises an error for it.

torch raises that error from a SIGCHLD handler, so it may land on any line, and in any `except` block.
"""

import functools
import os
from collections.abc import Callable
from multiprocessing import connection
from types import ModuleType
from typing import Any

from torch.utils.data import dataloader
from torch.utils.data._utils import signal_handling

from torchpass_hpc.imports import when_imported

_TIME_TO_DIE = 1.0
"""A worker's sockets close a moment before its end can be seen."""


def watch_workers(on_killed: Callable[[str], None]) -> None:
    """If `on_killed` returns, the script gets torch's error."""
    process = os.getpid()
    check = signal_handling._error_if_any_worker_fails

    def tell(cause: str) -> None:
        if os.getpid() == process:
            on_killed(cause)

    def check_and_tell() -> None:
        try:
            check()
        except RuntimeError as error:
            if "killed by signal" in str(error):  # Otherwise the dataset's own code has exited.
                tell(str(error).strip(". "))
            raise

    def watch_queue(iterator: Any) -> None:
        """The handler is missing if the loader runs on a thread, or the script has one of its own."""
        fetch = iterator._try_get_data

        @functools.wraps(fetch)
        def fetch_or_tell(self: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                return fetch(self, *args, **kwargs)
            except (RuntimeError, OSError, EOFError):
                ended = connection.wait([worker.sentinel for worker in self._workers], _TIME_TO_DIE)
                for worker in self._workers:
                    worker.join(_TIME_TO_DIE if worker.sentinel in ended else 0)
                    if (worker.exitcode or 0) < 0:
                        tell(f"DataLoader worker (pid {worker.pid}) is killed by signal {-worker.exitcode}")
                raise

        iterator._try_get_data = fetch_or_tell

    def watch_torchdata(module: ModuleType) -> None:
        watch_queue(module._StatefulMultiProcessingDataLoaderIter)

    signal_handling._error_if_any_worker_fails = check_and_tell
    watch_queue(dataloader._MultiProcessingDataLoaderIter)
    when_imported("torchdata.stateful_dataloader.stateful_dataloader", watch_torchdata)
