"""Holds back a worker's standard output and error during a trial."""

import atexit
import fcntl
import os
import threading
import time
from contextlib import suppress

from torchpass_hpc.wire import shared_memory

_PIECE = 1 << 16
_FORWARDING_INTERVAL = 0.2


class _HeldStream:
    """Points a standard descriptor at a file in memory, until `release`."""

    def __init__(self, number: int) -> None:
        self._number = number
        self._real = os.dup(number)
        self._held = shared_memory.create()
        self._forwarded = 0
        self._lock = threading.RLock()
        self._is_released = False
        fcntl.fcntl(self._held, fcntl.F_SETFL, os.O_APPEND)
        os.dup2(self._held, number)

    def release(self) -> None:
        """Children and copies of the descriptor go on writing to the file, so that is forwarded for good."""
        with self._lock:
            if self._is_released:
                return
            self._is_released, pid = True, os.getpid()
            self._forward()
            with suppress(OSError):
                if os.path.sameopenfile(self._number, self._held):  # Or the script has redirected it.
                    os.dup2(self._real, self._number)
            self._forward()
        atexit.register(lambda: self._forward() if os.getpid() == pid else None)
        with suppress(RuntimeError):  # The interpreter is ending.
            threading.Thread(target=self._keep_forwarding, name="torchpass-output", daemon=True).start()

    def _keep_forwarding(self) -> None:
        while True:
            time.sleep(_FORWARDING_INTERVAL)
            self._forward()

    def _forward(self) -> None:
        with self._lock, suppress(OSError):
            while data := os.pread(self._held, _PIECE, self._forwarded):
                self._forwarded += os.write(self._real, data)


class HeldOutput:
    """Both streams of this process. What is never released goes with it."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self._out, self._errors = _HeldStream(1), _HeldStream(2)

    def release(self, only_errors: bool = False) -> None:
        if not only_errors:
            self._out.release()
        self._errors.release()
