"""One run of the script: starts it, brings its fault about, and collects what it has left."""

import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import psutil
import yaml

from torchpass_hpc.wire.rehearsal import VARIABLE, Folder, Plan, Report
from torchpass_launcher import errors, reaping
from torchpass_launcher.scheduler.srun import AGENT_CODE
from torchpass_launcher.statedir.event_log import read_events
from torchpass_launcher.verify import claims
from torchpass_launcher.verify.job import Job
from torchpass_launcher.verify.nodes import COMMAND_CODE
from torchpass_launcher.verify.originals import Output
from torchpass_launcher.verify.workspace import Workspace, check_signals

Event = dict[str, Any]
Watcher = Callable[["Result"], None]

FIRST_PATIENCE = 3600.0
"""For the next sign of progress, until it is known how long the script takes."""

_POLL_INTERVAL = 0.1
_DELAY = 2.0
_TIME_TO_PROTECT = 60.0
_TIME_TO_END_STEP = 15.0
_CLOSING = {
    "move": "move_finished",
    "kill": "recovery_finished",
    "lose_node": "recovery_finished",
    "stop": "resumed",
}
_WAY_ON = re.compile(r"\. (To go on|No snapshot is stored)\b.*")
"""A job's last line says how to resume it, which is of no use after a rehearsal."""
_TROUBLES = ("move_cancelled", "move_impossible", "snapshot_failed", "resume_refused", "unprotected")


class RunFailed(Exception):
    """The text is one line that says why."""


@dataclass
class Result:
    plan: Plan
    state_dir: Path
    log: Path
    reports: dict[int, list[Report]] = field(default_factory=dict)
    """By rank, in the order of their writing."""
    events: list[Event] = field(default_factory=list)
    outputs: dict[str, Output] = field(default_factory=dict)
    failure: str = ""
    """Why it did not come to its end."""
    is_bad_usage: bool = False
    seconds: float = 0.0
    restart_seconds: float = 0.0
    """From the second launch of a stopped job to its first step."""

    @property
    def closing(self) -> Event | None:
        """The event that says that the fault is over."""
        return self.latest(_CLOSING.get(self.plan.fault, ""))

    @property
    def steps(self) -> int:
        """How many the rank that is furthest behind had finished at its latest boundary."""
        reached = ([one.step for one in each if one.kind == "reached"] for each in self.reports.values())
        return min((each[-1] if each else 0 for each in reached), default=0)

    def latest(self, *names: str) -> Event | None:
        return next((each for each in reversed(self.events) if each.get("event") in names), None)

    def reason_of(self, *names: str) -> str:
        return str((self.latest(*names) or {}).get("reason", ""))

    def why_unprotected(self, refusal: str) -> str:
        reason = refusal or self.reason_of("unprotected").removeprefix("not protected: ")
        return f"not protected: {reason or 'no step loop was found. See docs/no-code.md'}"


class Run:
    def __init__(self, workspace: Workspace, job: Job, name: str, plan: Plan, patience: float) -> None:
        self._workspace, self._job, self._patience = workspace, job, patience
        self._folder = folder = Folder(workspace.path / name)
        self.result = Result(plan, folder.path / "state", workspace.path / f"{name}.log")
        self._offsets: dict[str, int] = {}
        self._launcher: subprocess.Popen[bytes]
        self._watcher: Watcher

    def complete(self, watcher: Watcher) -> Result:
        """Leaves no process behind, and the user's files as they were, however it ends."""
        result, began, self._watcher = self.result, time.monotonic(), watcher
        self._folder.create(result.plan)
        if not self._job.is_private:
            claims.offer(self._workspace.path, self._folder)
        (self._folder.path / "settings.yaml").write_text(yaml.safe_dump(self._job.settings))
        is_finished = False
        try:
            self._launch()
            if result.plan.fault != "none":
                self._bring_fault_about()
            self._wait_for_exit(0)
            is_finished = True
        except RunFailed as failure:
            result.failure = str(failure)
        finally:
            _end_processes()
            result.seconds = time.monotonic() - began
            result.outputs = self._workspace.restore(self._folder, is_finished)
        return result

    def _bring_fault_about(self) -> None:
        folder, result, fault = self._folder, self.result, self.result.plan.fault
        self._wait_for(lambda: folder.has("held"), f"step {result.plan.fault_step}")
        held_at = time.monotonic()
        self._wait_for(
            lambda: result.latest("protected") or time.monotonic() > held_at + _TIME_TO_PROTECT, "protection"
        )
        if fault == "delay":  # Whatever goes by the clock then differs from the first run, as after a fault.
            self._wait_for(lambda: time.monotonic() > held_at + _DELAY, "the end of the delay")
        elif fault == "move":
            started = result.latest("job_started") or {}
            node = next(name for name, ranks in started["nodes"].items() if 0 in ranks)
            self._command("migrate", node, "--job", str(result.state_dir))
        elif fault == "stop":
            self._command("snapshot", str(result.state_dir))
        folder.mark("go")
        if fault == "stop":
            self._stop_and_resume()

    def _stop_and_resume(self) -> None:
        """The ranks train a step past the snapshot, which the next launch has to take back."""
        result, last = self.result, self.result.plan.fault_step + 2
        self._wait_for(lambda: result.steps >= last, f"step {last}")
        self._folder.mark("struck")
        self._wait_for_exit(errors.SCRIPT_FAILED)
        began = time.monotonic()
        self._launch("--resume", str(result.state_dir))
        self._wait_for(lambda: result.latest("resumed"), "the job to resume")
        result.restart_seconds = time.monotonic() - began

    def _launch(self, *flags: str) -> None:
        own = ["--state-dir", self.result.state_dir, "--site-config", self._folder.path / "settings.yaml"]
        own += ["--log-dir", self._folder.path / "logs"]  # Or each launch leaves a folder in $TMPDIR.
        self._launcher = self._start(AGENT_CODE, [*self._job.options, *own, *flags, "--", *self._job.script])

    def _command(self, *arguments: str) -> None:
        process = self._start(COMMAND_CODE, arguments)
        self._wait_for(lambda: process.poll() is not None, f"an answer to `torchpass {arguments[0]}`")
        if process.returncode:
            raise RunFailed(self.result.reason_of(*_TROUBLES) or self._last_line())

    def _start(self, code: str, arguments: Sequence[object]) -> subprocess.Popen[bytes]:
        parent, folder = os.getpid(), str(self._folder.path)
        with open(self.result.log, "ab") as log:
            return subprocess.Popen(
                [sys.executable, "-c", code, *map(str, arguments)],
                cwd=self._job.directory,
                env=self._job.environment | {VARIABLE: folder, "XDG_STATE_HOME": folder},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                preexec_fn=lambda: reaping.die_with_parent(signal.SIGTERM, parent),
            )

    def _wait_for_exit(self, status: int) -> None:
        self._wait_for(lambda: self._launcher.returncode == status, "the end of the run")

    def _wait_for(self, look: Callable[[], object], what: str) -> None:
        """Each report has a deadline of its own, so a long run is not taken for a stuck one."""
        deadline = time.monotonic() + self._patience
        while True:
            check_signals()
            status = self._launcher.poll()  # First, so that all it wrote before it ended is still read.
            claims.check(self._folder)
            if self._follow():
                deadline = time.monotonic() + self._patience
            if look():
                return
            if status is not None:
                self.result.is_bad_usage = status == errors.BAD_USAGE
                ending = self.result.reason_of("job_ended") if status else f"the script ended before {what}"
                raise RunFailed(_WAY_ON.sub("", ending) or self._last_line())
            if time.monotonic() > deadline:
                raise RunFailed(f"it made no progress for {self._patience:.0f} s, before {what}")
            time.sleep(_POLL_INTERVAL)

    def _follow(self) -> bool:
        """Whether a rank has reported anything."""
        result, offsets = self.result, self._offsets.copy()
        for name in sorted(os.listdir(self._folder.reports), key=lambda name: int(name.partition(".")[2])):
            with open(self._folder.reports / name, "rb") as file:
                file.seek(self._offsets.get(name, 0))
                whole, newline, _ = file.read().rpartition(b"\n")
            self._offsets[name] = self._offsets.get(name, 0) + len(whole + newline)
            for line in whole.splitlines():
                report = msgspec.json.decode(line, type=Report)
                result.reports.setdefault(int(name.partition(".")[0]), []).append(report)
        result.events = list(read_events(result.state_dir))
        latest = [each[-1] for each in result.reports.values()]
        if lone := next((each for each in latest if each.kind == "no_loop"), None):
            raise RunFailed(result.why_unprotected(lone.refusal))
        world_size = (result.latest("job_started") or {}).get("world_size")
        if sum(each.kind == "final" for each in latest) == world_size:
            self._folder.mark("end")
        self._watcher(result)
        return offsets != self._offsets

    def _last_line(self) -> str:
        lines = self.result.log.read_text(errors="replace").strip().splitlines()
        return lines[-1].removeprefix("torchpass: error: ") if lines else "it has ended without a word"


def _end_processes() -> None:
    """The workers on other nodes must be gone before their files are restored. srun sees to that."""
    sruns = []
    for process in psutil.Process().children(recursive=True):
        try:
            sruns += [process] if process.name() == "srun" else []
        except psutil.Error:
            continue
    reaping.send_signal(sruns, signal.SIGTERM)
    psutil.wait_procs(sruns, _TIME_TO_END_STEP)
    reaping.kill_descendants()
