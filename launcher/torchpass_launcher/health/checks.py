"""The source for one of the site's check commands."""

import os
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress

from torchpass_launcher.background import intervals, is_ready
from torchpass_launcher.config.settings import HealthCheck
from torchpass_launcher.health.findings import Look, Sign

_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL, signal.SIGFPE)
_TAIL = 4096
_LONGEST_QUOTE = 160
_POLL_INTERVAL = 0.02


class Check:
    def __init__(self, check: HealthCheck, interval: float, env: Mapping[str, str]) -> None:
        self._check = check
        self._interval = interval
        self._env = env
        self._tail = b""

    def looks(self) -> Iterator[Look]:
        last = ""
        while True:
            began = time.monotonic()
            try:
                process = self._start()
            except OSError as error:
                yield self._look(began, f"cannot be run: {self._check.command[0]}: {error.strerror}")
            else:
                with process:  # Leaving waits for its end, so runs that are stuck never pile up.
                    trouble = self._outcome(process)
                    last = last if trouble is None else trouble
                    with suppress(OSError):
                        os.killpg(process.pid, signal.SIGKILL)
                    yield self._look(began, last)
                _reap_group(process.pid)
            time.sleep(self._interval)

    def _start(self) -> "subprocess.Popen[bytes]":
        self._tail = b""
        return subprocess.Popen(
            self._check.command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=self._env,
            start_new_session=True,
        )

    def _outcome(self, process: "subprocess.Popen[bytes]") -> str | None:
        """Empty if it has passed. None if it was ended by a signal that was meant for the job."""
        assert process.stdout
        for seconds in intervals(self._check.timeout):
            until = time.monotonic() + seconds
            while process.poll() is None and time.monotonic() < until:
                self._read(process.stdout.fileno(), _POLL_INTERVAL)
        status = process.poll()
        if status is None:
            return f"has not ended within {self._check.timeout:g} s"
        if status < 0:
            return f"has crashed with {signal.Signals(-status).name}" if -status in _CRASHES else None
        self._read(process.stdout.fileno(), 0.0)
        lines = self._tail.decode(errors="replace").strip().splitlines()
        said = f' ("{lines[-1].strip()[:_LONGEST_QUOTE]}")' if lines else ""
        return f"exits with status {status}{said}" if status else ""

    def _read(self, pipe: int, timeout: float) -> None:
        if is_ready(pipe, timeout):
            chunk = os.read(pipe, 1 << 16)
            self._tail = (self._tail + chunk)[-_TAIL:]
            time.sleep(0.0 if chunk else timeout)

    def _look(self, began: float, trouble: str) -> Look:
        name = self._check.name
        return Look(began, (Sign("check", name, f"the check {name} {trouble}"),) if trouble else ())


def _reap_group(group: int) -> None:
    """An agent adopts orphans, and with them the duty to wait for them."""
    with suppress(ChildProcessError):
        while True:
            os.waitpid(-group, 0)
