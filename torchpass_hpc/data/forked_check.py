"""Runs a check in a copy of a loader's worker, where it changes nothing that the training can see."""

import ctypes
import mmap
import os
import resource
import signal
import socket
import stat
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any

from torchpass_hpc import guard

_MOST_COPIED = 1 << 24
_LEAST_SECONDS, _MOST_SECONDS, _PATIENCE = 5, 60, 20
_SET_DEATH_SIGNAL, _MOVE_TO_ADDRESS = 1, 3
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_HARMLESS = ("os.listdir", "os.scandir", "os.walk", "os.putenv", "os.getxattr")
_REACHING_OUT = ("os.", "socket.", "subprocess.", "shutil.")


class ForkedCheck:
    """The copy is made at once, and waits for what it is to check.

    It shares no file position, connection or writable memory with the worker, and ends if it tries to change
    a file or to connect. Native code could get past that, so it runs only if the worker has written nothing.
    """

    def __init__(self, check: Callable[[Any], str]) -> None:
        self.has_begun = False
        self._forked_at, self._writes = time.monotonic(), _writes_of_thread()
        self._pipe, other_end = Pipe()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python warns of the thread that sends the batches.
            self._pid = os.fork()
        if not self._pid:
            try:
                _isolate(other_end.fileno())
                seconds, subject = other_end.recv()
                signal.alarm(seconds)
                other_end.send(check(subject))
            finally:
                os._exit(0)
        other_end.close()

    def begin(self, subject: object) -> None:
        """The copy gets several times as long as the worker has taken meanwhile."""
        self.has_begun = True
        seconds = min(_LEAST_SECONDS + int(_PATIENCE * (time.monotonic() - self._forked_at)), _MOST_SECONDS)
        with suppress(OSError):
            if self._writes is not None and self._writes == _writes_of_thread():
                self._pipe.send((seconds, subject))
            else:
                os.kill(self._pid, signal.SIGKILL)

    def is_done(self) -> bool:
        return self._pipe.poll()

    def result(self) -> str | None:
        """Waits for it. None if the check could not run."""
        try:
            return str(self._pipe.recv()) if self._pipe.poll(_MOST_SECONDS) else None
        except (EOFError, OSError):
            return None
        finally:
            self._pipe.close()
            with suppress(ChildProcessError):
                if os.waitpid(self._pid, os.WNOHANG) == (0, 0):
                    os.kill(self._pid, signal.SIGKILL)
                    os.waitpid(self._pid, 0)


def _writes_of_thread() -> int | None:
    """It grows with each but those of one byte, which torch makes for a batch's shared memory."""
    with suppress(OSError, KeyError), open("/proc/thread-self/io") as lines:
        counts = dict(map(str.split, lines))
        return int(counts["wchar:"]) - int(counts["syscw:"])
    return None


def _isolate(kept: int) -> None:
    guard.detach()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGSEGV])  # No handler may make a page writable.
    libc = ctypes.CDLL(None)
    libc.prctl(_SET_DEATH_SIGNAL, signal.SIGKILL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for number in (signal.SIGALRM, signal.SIGPIPE, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    signal.alarm(_LEAST_SECONDS)
    _unshare_memory(libc)
    _unshare_descriptors(kept)
    signal.alarm(0)
    sys.addaudithook(_end_if_reaching_out)


def _unshare_memory(libc: Any) -> None:
    """A small mapping is copied. A large one is made read-only, so that a write ends the process."""
    address, length, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.restype = libc.mremap.restype = address
    libc.mmap.argtypes = [address, length, number, number, number, length]
    libc.mremap.argtypes = [address, length, length, number, address]
    libc.mprotect.argtypes = [address, length, number]
    with open("/proc/self/maps", errors="replace") as maps:
        ranges = [fields[0] for fields in map(str.split, maps) if fields[1] == "rw-s"]
    for each in ranges:
        start, end = (int(edge, 16) for edge in each.split("-"))
        if (size := end - start) > _MOST_COPIED:
            is_done = libc.mprotect(start, size, mmap.PROT_READ) == 0
        else:
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
            copy = libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)
            ctypes.memmove(copy, start, size)
            is_done = libc.mremap(copy, size, size, _MOVE_TO_ADDRESS, start) == start
        if not is_done:
            raise OSError("shared memory cannot be made private")


def _unshare_descriptors(kept: int) -> None:
    """A file is opened again for reading. To write to anything else but the output ends the process."""
    descriptors = set(map(int, os.listdir("/proc/self/fd")))
    descriptors = {each for each in descriptors if os.path.exists(f"/proc/self/fd/{each}")} - {kept}
    nothing, broken = os.open(os.devnull, os.O_RDWR), socket.socketpair()[0]
    for each in descriptors:
        mode = os.fstat(each).st_mode
        if each <= 2:
            os.dup2(nothing, each)
        elif stat.S_ISREG(mode):
            again = os.open(f"/proc/self/fd/{each}", os.O_RDONLY)
            os.lseek(again, os.lseek(each, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(again, each)
            os.close(again)
        elif not stat.S_ISDIR(mode):
            os.dup2(broken.fileno(), each)
    broken.close()


def _end_if_reaching_out(event: str, arguments: tuple[Any, ...]) -> None:
    """It raises nothing, since the script might catch that and load something else."""
    is_writing = event == "open" and arguments[2] & _WRITING
    if is_writing or (event.startswith(_REACHING_OUT) and event not in _HARMLESS):
        os._exit(0)
