"""Runs the site's command for each line of events.jsonl, on a thread that nothing in a recovery waits for.

How far it has come is a file too, so the next coordinator, or the launcher, delivers what a lost one has not.
"""

import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from torchpass_launcher.config.settings import MonitoringSettings
from torchpass_launcher.files import replace_file
from torchpass_launcher.statedir import event_log
from torchpass_launcher.statedir.event_log import Decoder
from torchpass_launcher.statedir.run_dir import RunDir
from torchpass_launcher.wording import printable

_LAST_CALL = 10.0
"""The longest that a job's end waits. The launcher and Slurm allow its processes little more."""

_MOST_AT_ONCE = 32
_POLL_INTERVAL = 0.02
_LONGEST_QUOTE = 160
# Slurm signals every process of a job, and does so just when there is most to tell.
_DEAF_TO_THE_JOBS_SIGNALS = ("/bin/sh", "-c", 'trap "" TERM INT HUP QUIT USR1 USR2; exec "$@"', "hook")


class Hook:
    """Delivers the job's events to the site's command, on a thread that it owns. Any thread may call it."""

    def __init__(
        self, settings: MonitoringSettings, run: RunDir, job: str, warn: Callable[[str], None]
    ) -> None:
        self._command = settings.hook or ()
        self._timeout = settings.hook_timeout
        self._events = run.state_dir / event_log.FILE_NAME
        self._bookmark = run.path / "hook"
        self._variables = {"TORCHPASS_JOB": job, "TORCHPASS_STATE_DIR": str(run.state_dir)}
        self._warn = warn
        self._has_warned = False
        self._offset: int | None = None
        self._news = threading.Event()
        self._is_stopped = self._is_hurried = False
        self._deadline: float | None = None
        self._thread = threading.Thread(target=self._deliver_all, daemon=True)

    def skip_earlier_runs(self) -> None:
        """Before the run's first event. It does nothing later on."""
        if self._command and not self._bookmark.exists():
            with suppress(OSError):
                self._keep_place(self._events.stat().st_size if self._events.exists() else 0)

    def start(self) -> None:
        if self._command:
            self._news.set()
            self._thread.start()

    def wake(self) -> None:
        """The record has grown."""
        self._news.set()

    def stop(self) -> None:
        """Another coordinator takes over, from the event in hand."""
        self._is_stopped = True
        self._news.set()

    def hurry(self) -> None:
        """The job is about to be killed, so no call waits long for the one before."""
        self._is_hurried = True

    def finish(self) -> None:
        """The job has ended."""
        self.hurry()
        patience = min(self._timeout, _LAST_CALL)
        self._deadline = time.monotonic() + patience
        self._news.set()
        if self._thread.ident is None:
            self.start()
        if self._thread.is_alive():
            self._thread.join(patience + 1)

    def _deliver_all(self) -> None:
        overtaken: list[_Call] = []
        while True:
            self._news.wait()
            self._news.clear()
            is_last_round = self._deadline is not None
            backlog = list(self._unread())
            for number, (line, offset) in enumerate(backlog):
                if self._is_stopped:
                    return
                left = len(backlog) - number
                is_skipped = self._is_hurried and len(overtaken) >= _MOST_AT_ONCE and left > _MOST_AT_ONCE
                if not is_skipped and (call := self._call(line)):
                    self._wait_for(call, left)
                    self._complain(call.end()) if call.is_over() else overtaken.append(call)
                if not self._is_stopped:
                    with suppress(OSError):
                        self._keep_place(offset)
            if is_last_round or self._is_stopped:
                break
        for call in overtaken:
            while not call.is_over() and time.monotonic() < (self._deadline or 0.0):
                time.sleep(_POLL_INTERVAL)
            self._complain(call.end())

    def _wait_for(self, call: "_Call", left: int) -> None:
        """In a hurry, all are started within the first half of the time."""
        patience = min(self._timeout, _LAST_CALL) / 2 / (left + _MOST_AT_ONCE)
        while not call.is_over() and not (self._is_hurried and time.monotonic() > call.began + patience):
            time.sleep(min(_POLL_INTERVAL, patience))

    def _unread(self) -> Iterator[tuple[bytes, int]]:
        """Whole lines, each with the offset after it."""
        with suppress(OSError, ValueError), open(self._events, "rb") as file:
            offset = self._offset
            if offset is None:
                offset = int(self._bookmark.read_bytes()) if self._bookmark.exists() else 0
            # A record that was deleted starts again.
            file.seek(offset if offset <= os.fstat(file.fileno()).st_size else 0)
            while (line := file.readline()).endswith(b"\n"):
                yield line, file.tell()

    def _keep_place(self, offset: int) -> None:
        self._offset = offset
        replace_file(self._bookmark, str(offset).encode())

    def _call(self, line: bytes) -> "_Call | None":
        if not (event := Decoder(dict[str, Any]).decode(line)):
            return None
        named = {f"TORCHPASS_{key.upper()}": str(event.get(key, "")) for key in ("event", "severity", "node")}
        variables = self._variables | {name: printable(value) for name, value in named.items()}
        try:
            return _Call([*_DEAF_TO_THE_JOBS_SIGNALS, *self._command], variables, line, self._timeout)
        except (OSError, ValueError) as error:
            self._complain(f"cannot be run: {error}")
            return None

    def _complain(self, trouble: str) -> None:
        if trouble and not self._has_warned:
            self._has_warned = True
            self._warn(f"monitoring.hook {trouble}. The job goes on, and so do the calls")


class _Call:
    """Its input and output are files, so that it can neither block on them nor hold this process up."""

    def __init__(self, command: list[str], variables: dict[str, str], line: bytes, timeout: float) -> None:
        self.began = time.monotonic()
        self._timeout = timeout
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        with tempfile.TemporaryFile() as given:
            given.write(line)
            given.seek(0)
            self._process = subprocess.Popen(
                command,
                stdin=given,
                stdout=subprocess.DEVNULL,
                stderr=self._output,
                env=os.environ | variables,
                start_new_session=True,
            )

    def is_over(self) -> bool:
        return self._process.poll() is not None or time.monotonic() > self.began + self._timeout

    def end(self) -> str:
        """What went wrong, if anything."""
        with self._output as output:
            if (status := self._process.poll()) is None:
                with suppress(OSError, subprocess.TimeoutExpired):
                    os.killpg(self._process.pid, signal.SIGKILL)
                    self._process.wait(1)
                return f"has not ended within {time.monotonic() - self.began:.1f} s"
            output.seek(max(0, output.seek(0, os.SEEK_END) - _LONGEST_QUOTE))
            lines = output.read().decode(errors="replace").strip().splitlines()
        return f"exits with status {status}" + (f' ("{lines[-1]}")' if lines else "") if status else ""
