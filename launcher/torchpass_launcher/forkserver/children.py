"""Forks the server. Whatever needs threads or CUDA runs in a child, so that the server stays forkable."""

import os
import signal
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from torchpass_launcher.reaping import die_with_parent

# Run in every child, to drop what belongs to the server alone.
after_fork: list[Callable[[], None]] = []


def fork() -> int:
    """The child dies with the server. Its signals start blocked, so none is lost or handled early."""
    parent = os.getpid()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        pid = os.fork()
    finally:
        if os.getpid() == parent:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if pid == 0:
        with exit_on_error():
            die_with_parent(signal.SIGKILL, parent)
            while after_fork:
                after_fork.pop()()
    return pid


def start_helper(task: Callable[[], object]) -> int:
    """Runs `task` in a child, whose signals stay blocked."""
    pid = fork()
    if pid == 0:
        with exit_on_error():
            task()
        os._exit(0)
    return pid


def compute_in_child(task: Callable[[], str]) -> str:
    """What `task` returns. Its exception comes back as a ValueError with the same text."""
    reading, writing = os.pipe()

    def answer() -> None:
        try:
            os.write(writing, b"+" + task().encode())
        except Exception as error:
            os.write(writing, b"-" + str(error).encode())

    pid = start_helper(answer)
    os.close(writing)
    with open(reading) as pipe:
        text = pipe.read()
    os.waitpid(pid, 0)
    if not text.startswith("+"):
        raise ValueError(text[1:].rstrip(".") or "the check crashed")
    return text[1:]


def wait_until_killed() -> NoReturn:
    while True:
        signal.pause()


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Keeps a child's exception from unwinding into the server's code."""
    try:
        yield
    except BaseException:
        try:
            traceback.print_exc()
        finally:
            os._exit(1)
