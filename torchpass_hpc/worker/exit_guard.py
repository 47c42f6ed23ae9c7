"""Prepares for a hang at the script's exit, so that the agent can end it and no output is lost."""

import _signal  # type: ignore[import-not-found]
import inspect
import os
import signal
import threading
from contextlib import suppress
from typing import NoReturn

import torch.distributed as dist

from torchpass_hpc.guard import open_files
from torchpass_hpc.patching import patch_before, patch_before_with_arguments
from torchpass_hpc.wire import messages as m
from torchpass_hpc.worker import exit_waits
from torchpass_hpc.worker.connection import AgentConnection


class ExitGuard:
    """Flushes open files ahead of time, since a deadlock that holds the GIL leaves no later chance."""

    def __init__(self, connection: AgentConnection) -> None:
        self._connection = connection
        self._pid = os.getpid()
        patch_before_with_arguments(dist, "destroy_process_group", self._before_destroy)
        # Python's first call at its exit, before it waits for any thread or pool.
        patch_before(threading, "_shutdown", self._before_exit)

    def _before_destroy(self, group: object = None) -> None:
        if group in (None, dist.group.WORLD) and os.getpid() == self._pid:
            open_files.flush_all()

    def _before_exit(self) -> None:
        if os.getpid() != self._pid:
            return
        open_files.flush_all()
        with suppress(ValueError):  # Only the main thread may.
            # Unwrapped, or this would pass for a handler of the script's, whose effects are followed.
            inspect.unwrap(_signal.signal)(signal.SIGRTMIN + m.EXIT_SIGNAL_OFFSET, _interrupt)
            self._connection.before_stacks = lambda: self._connection.send(exit_waits.find())
            self._connection.send(m.Exiting())


def _interrupt(*_: object) -> NoReturn:
    """As on Ctrl-C, Python gives up the wait or the exit handler, runs the others, and keeps its status."""
    open_files.flush_all()
    raise KeyboardInterrupt("torchpass: the exit hangs here")
