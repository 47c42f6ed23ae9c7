"""Makes sure that no process outlives the one that answers for it."""

import ctypes
import os
import platform
import signal
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress

import psutil

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
JOB_SIGNALS = (*STOP_SIGNALS, signal.SIGUSR1, signal.SIGUSR2)
"""Slurm may send these to every process of a job. The agent alone decides what follows."""

PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36
_TGKILL = {"x86_64": 234, "aarch64": 131, "ppc64le": 250}
"""glibc has a function for it only from 2.30."""

_libc = ctypes.CDLL(None, use_errno=True)


def become_subreaper() -> None:
    """Orphaned descendants become children of this process, so they can still be found."""
    _prctl(PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent(signum: int, parent: int | None = None) -> None:
    """Asks for `signum` when the thread that started this process ends.

    Give the parent's pid to cover a parent that has died already.
    """
    _prctl(PR_SET_PDEATHSIG, signum)
    if parent is not None and os.getppid() != parent:
        os.kill(os.getpid(), signum)


@contextmanager
def signals_blocked(signums: Iterable[int]) -> Iterator[None]:
    """Children inherit this thread's mask, so a command lives through a signal that it brings about."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signums)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def catches(pid: int, signum: int) -> bool:
    """Whether that process has a handler for it."""
    with suppress(OSError), open(f"/proc/{pid}/status", "rb") as status:
        masks = (int(line.split()[1], 16) for line in status if line.startswith(b"SigCgt:"))
        return bool(next(masks, 0) >> (signum - 1) & 1)
    return False


def signal_thread(pid: int, thread_id: int, signum: int) -> None:
    """In a stopped process, any thread could take a plain signal, while the main thread runs on."""
    if number := _TGKILL.get(platform.machine()):
        _libc.syscall(number, pid, thread_id, signum)
    else:
        os.kill(pid, signum)


def kill_descendants(timeout: float = 5.0, keep: Collection[int] = ()) -> list[int]:
    """Kills and reaps every descendant but the pids in `keep`. Returns those that outlast the timeout."""
    deadline = time.monotonic() + timeout
    while True:
        left = [process for process in psutil.Process().children(recursive=True) if process.pid not in keep]
        if not left or time.monotonic() > deadline:
            return [process.pid for process in left]
        send_signal(left, signal.SIGKILL)
        time.sleep(0.005)
        for process in left:
            with suppress(ChildProcessError):
                os.waitpid(process.pid, os.WNOHANG)


def send_signal(processes: Iterable[psutil.Process], signum: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(signum)


def _prctl(option: int, value: int) -> None:
    if _libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
