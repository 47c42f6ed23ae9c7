"""Reads a worker's Python stacks without disturbing it."""

import asyncio
import os
import re
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from torchpass_hpc.wire import messages as m
from torchpass_hpc.wire import shared_memory
from torchpass_launcher import background
from torchpass_launcher.agent.workers.processes import Worker
from torchpass_launcher.network.transfer import SharedBuffer
from torchpass_launcher.protocol.stacks import RankStacks, Stack
from torchpass_launcher.reaping import catches, signal_thread

NO_PYTHON = "runs no Python: native code holds the GIL, or the interpreter is shutting down"

_TIME_TO_ANSWER = 2.0
_TIME_TO_WRITE = 0.1
_MOST_BYTES = 1 << 18
_THREAD = re.compile(r"^(?:Current thread|Thread) .*\n((?:  .*\n)*)", re.MULTILINE)
_FRAME = re.compile(r'File "(.*)", line (\S+) in (.*)')
_OURS = "/torchpass_hpc/"
_PLUMBING = re.compile(r"/(threading|socket)\.py:|^<frozen runpy>")

Tell = Callable[[int, m.WriteStacks, Sequence[int]], None]


async def read(worker: Worker, tell: Tell, is_frozen: bool, patience: float) -> RankStacks:
    """`patience` is for its Python. A stopped process is left stopped, since waking it would let it train."""
    pid = worker.script_pid or worker.pid
    state = state_of(pid)
    if worker.exit or state in ("", psutil.STATUS_ZOMBIE):
        return RankStacks(worker.rank, pid, "has exited" if worker.exit else "its Python has exited")
    if state in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
        cause = "while its node is out of contact" if is_frozen else "by a signal or a debugger"
        return RankStacks(worker.rank, pid, f"is stopped {cause}, so its stack cannot be read")
    notes = ["waits in the kernel, as for a disk or a driver"] if state == psutil.STATUS_DISK_SLEEP else []
    if not worker.stacks:
        notes.append("has not imported torch, or runs under --no-python; try `py-spy dump --pid` on its node")
        return RankStacks(worker.rank, pid, "; ".join(notes))
    file = SharedBuffer(shared_memory.create(), 0)
    tell(worker.rank, m.WriteStacks(), [file.descriptor])
    if not (dump := await _text_of(file, max(patience, _TIME_TO_ANSWER))):
        dump = await _by_signal(worker, worker.stacks)
        notes += [] if os.fstat(file.descriptor).st_size else [NO_PYTHON]
    return RankStacks(worker.rank, pid, "; ".join(notes), parse(dump))


def parse(dump: str) -> tuple[Stack, ...]:
    """faulthandler's text has the main thread last, and the innermost call first. Both are turned round."""
    threads = [
        tuple("{}:{} in {}".format(*frame) for frame in reversed(_FRAME.findall(text)))
        for text in reversed(_THREAD.findall(dump))
    ]
    others = (
        stack for stack in threads[1:] if not all(_OURS in each or _PLUMBING.search(each) for each in stack)
    )
    return (threads[0], *sorted(others)) if threads else ()


def state_of(pid: int) -> str:
    with suppress(psutil.Error):
        return psutil.Process(pid).status() if pid else psutil.STATUS_RUNNING
    return ""


async def _by_signal(worker: Worker, file: SharedBuffer) -> str:
    """Only where no Python runs: the handler reads other threads' frames, which must not change meanwhile."""
    pid, signum = worker.script_pid, signal.SIGRTMIN + m.STACK_SIGNAL_OFFSET
    if not catches(pid, signum):  # Python drops the handler late in its exit, and the signal would kill it.
        return ""
    os.ftruncate(file.descriptor, 0)
    os.lseek(file.descriptor, 0, os.SEEK_SET)
    # To the library's own thread, so that none of the script's system calls is interrupted.
    has_thread = worker.thread_id and Path(f"/proc/{pid}/task/{worker.thread_id}").exists()
    with suppress(OSError):
        signal_thread(pid, worker.thread_id if has_thread else pid, signum)
    return await _text_of(file, _TIME_TO_ANSWER)


async def _text_of(file: SharedBuffer, patience: float) -> str:
    size = 0
    await background.until(lambda: os.fstat(file.descriptor).st_size, patience)
    while size < (size := min(os.fstat(file.descriptor).st_size, _MOST_BYTES)):
        await asyncio.sleep(_TIME_TO_WRITE)
    return os.pread(file.descriptor, size, 0).decode(errors="replace")
