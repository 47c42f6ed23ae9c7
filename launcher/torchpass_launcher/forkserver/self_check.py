"""Tries a live swap on an untested release of torch, in children of the server that may crash or hang."""

import functools
import importlib
import multiprocessing
import os
import resource
import signal
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

import torch

from torchpass_hpc.wire.messages import Address
from torchpass_launcher.forkserver import children, store
from torchpass_launcher.network.addresses import LOOPBACK

RELEASES = "torchpass_hpc.comms.releases"
ROLES = "torchpass_hpc.worker.self_check"
DEADLINE = 60.0  # the children may have to import torch's compiler from a slow file system

_PROCESSES = 3
_POLL_INTERVAL = 0.02
_LONGEST_ERROR = 300


def decide(notify: Callable[[str], None]) -> dict[str, str]:
    """The variables that tell workers the outcome. A tested release needs no check, and gets none."""
    releases = importlib.import_module(RELEASES)
    if releases.is_tested():
        return {}
    untested = f"torch {torch.__version__} is not a tested release"
    if failure := run():
        notify(
            f"{untested}, and failed the self-check, so moves and failures will be warm restarts: {failure}"
        )
    else:
        notify(f"{untested}, but passed the self-check, so live swaps are on")
    return dict(releases.verdict(has_passed=not failure))


def run() -> str:
    """Why the live swap has failed; empty if it has worked."""
    running: set[int] = set()
    pipes: list[Connection] = []
    try:
        pipes += (*multiprocessing.Pipe(duplex=False), *multiprocessing.Pipe(duplex=False))
        store_pid, port = store.start_store(loopback=True, preferred_port=0)
        running.add(store_pid)
        for number in range(_PROCESSES):
            part = functools.partial(_take_part, number, Address(LOOPBACK, port), *pipes[1:])
            running.add(children.start_helper(part))
        return _wait(running, store_pid, errors=pipes[0])
    except OSError as error:
        return f"it could not start ({error})"
    finally:
        for pid in running:
            os.kill(pid, signal.SIGKILL)  # The server's loop reaps it, since it may take long to die.
        for pipe in pipes:
            pipe.close()


def _take_part(number: int, address: Address, errors: Connection, *pipe: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for standard in (1, 2):
        os.dup2(nowhere, standard)
    try:
        importlib.import_module(ROLES).ROLES[number](address, *pipe)
    except Exception as error:
        errors.send(f"{type(error).__name__}: {error}"[:_LONGEST_ERROR])
        raise


def _wait(running: set[int], store_pid: int, errors: Connection) -> str:
    """Takes the processes that have ended out of `running`."""
    deadline = time.monotonic() + DEADLINE
    while running != {store_pid}:
        if time.monotonic() > deadline:
            return f"it did not end within {DEADLINE:g} s"
        time.sleep(_POLL_INTERVAL)
        statuses = []
        for pid in running - {store_pid}:
            if (ended := os.waitpid(pid, os.WNOHANG))[0]:
                running.remove(pid)
                statuses.append(os.waitstatus_to_exitcode(ended[1]))
        if any(statuses):
            if min(statuses) < 0:  # Its peers' errors only follow from that.
                return f"it crashed ({signal.strsignal(-min(statuses))})"
            return str(errors.recv()) if errors.poll() else f"it exited with status {max(statuses)}"
    return ""
