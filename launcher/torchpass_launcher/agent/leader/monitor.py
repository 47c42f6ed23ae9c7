"""All that the coordinator's agent tells the world: events, progress, status, metrics and the hook.

The state machine knows none of this, and nothing here is waited for until the job has ended.
"""

import asyncio
import math
import os
import re
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from torchpass_hpc.wire import messages as m
from torchpass_launcher.agent.leader.hook import Hook
from torchpass_launcher.agent.step_notes import StepNotes
from torchpass_launcher.assignment import Assignment
from torchpass_launcher.console import Console
from torchpass_launcher.coordinator import events as e
from torchpass_launcher.coordinator import survivability
from torchpass_launcher.coordinator.job import Job, Phase
from torchpass_launcher.errors import UsageError
from torchpass_launcher.files import replace_file
from torchpass_launcher.protocol import messages as p
from torchpass_launcher.report.record import History
from torchpass_launcher.report.registry import user_name
from torchpass_launcher.statedir import event_log
from torchpass_launcher.statedir.event_log import EventLog, ProgressLog
from torchpass_launcher.statedir.run_dir import LONGEST_SILENCE, RunDir
from torchpass_launcher.statedir.status_file import Status, StatusPhase, read_status, write_status

METRICS_NAME = "metrics.prom"

_READABLE_BY_EXPORTER = 0o644
_WINDOW = 60.0
_INTERVAL = 2.0
_NODES_A_SECOND = 200
_POLLS = 4
"""In each interval, for news."""
_REST = 20
"""For each second of work, so that a long record cannot keep the agent busy."""
_ENDS_OF_PAUSES = ("move_finished", "move_cancelled", "recovery_finished", "restart", "resumed")


def _billing() -> dict[str, str]:
    """Empty outside Slurm. A spare job's agent has taken on the main job's variables."""
    return {name: os.environ.get(f"SLURM_JOB_{name.upper()}", "") for name in ("account", "partition")}


class Publisher:
    """Writes status.json and the metrics. It waits for filesystems, so it belongs on the monitor's thread."""

    def __init__(self, state_dir: Path, job: str, collected: str | None, warn: Callable[[str], None]) -> None:
        """`collected` is a directory that holds a copy of the metrics for as long as the job runs."""
        self._state_dir = state_dir
        name = re.sub(r"[^\w-]", "_", job)
        self._copy = Path(collected, f"torchpass-{name}.prom") if collected else None
        self._warn = warn
        self._failed: set[Path] = set()
        self._history: History | None = None
        self._size = -1

    def publish(self, status: Status, exit_status: int | None = None) -> None:
        with self._writing_to(self._state_dir):
            write_status(self._state_dir, status)
            # Reading a long record would take the interpreter from the coordinator, while the ranks wait.
            if not self._history or exit_status is not None or status.phase not in ("moving", "recovering"):
                self._read_history()
        # Imported late, since only the coordinator's agent needs prometheus_client.
        from torchpass_launcher.agent.leader import metrics

        booked = self._history.interruptions if self._history else []
        text = metrics.render(status, booked, exit_status, self._identity)
        with self._writing_to(self._state_dir):
            replace_file(self._state_dir / METRICS_NAME, text)
        if exit_status is not None:
            self.withdraw()
        elif self._copy:
            with self._writing_to(self._copy.parent):
                replace_file(self._copy, text, _READABLE_BY_EXPORTER)

    @cached_property
    def _identity(self) -> dict[str, str]:
        """A container may know no name for its user."""
        return {"user": os.environ.get("SLURM_JOB_USER") or user_name(os.getuid()), **_billing()}

    def withdraw(self) -> None:
        if self._copy:
            with suppress(OSError):
                self._copy.unlink()

    def _read_history(self) -> None:
        """From the record, so that counters last through a change of coordinator and a requeue."""
        with suppress(FileNotFoundError, UsageError):
            size = (self._state_dir / event_log.FILE_NAME).stat().st_size
            if size != self._size or (self._history and self._history.downtime.awaits_sample):
                self._history, self._size = History(self._state_dir.resolve()), size

    @contextmanager
    def _writing_to(self, directory: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if directory not in self._failed:
                self._failed.add(directory)
                self._warn(f"cannot write the job's status or metrics to {directory}: {error.strerror}")


class StepRate:
    """The job's step and its rate, from the reports of two ranks."""

    def __init__(self) -> None:
        self.latest: m.Progress | None = None
        self.steps_per_second: float | None = None
        self.step_seconds: float | None = None
        """Of an optimizer's step, which may take several iterations."""
        self._source = ""
        self._recent: deque[m.Progress] = deque()
        self._restarted_at = 0.0

    def take(self, node: str, progress: m.Progress) -> bool:
        """Whether it is news. A rank that lags behind the other has not gone back."""
        latest, recent = self.latest, self._recent
        if latest and progress.time <= latest.time:
            return False
        is_behind = latest and progress.step <= latest.step
        if latest and is_behind and node != self._source and latest.time >= self._restarted_at:
            return False
        self.latest, self._source = progress, node
        if is_behind or (recent and recent[-1].time < self._restarted_at):
            recent.clear()
        recent.append(progress)
        while len(recent) > 2 and recent[1].time < progress.time - _WINDOW:
            recent.popleft()
        if len(recent) > 1:
            self.steps_per_second = (progress.step - recent[0].step) / (progress.time - recent[0].time)
        if (finished := progress.finished - recent[0].finished) > 0:
            self.step_seconds = (progress.time - recent[0].time) / finished
        return True

    def restart(self, now: float) -> None:
        """Training goes on after a pause, perhaps from an earlier step."""
        self._restarted_at = now


class ProtectionCost:
    """Adds up what the reporting ranks' processes have spent on protection. All wait for the slowest."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.since: float | None = None
        self._sources: dict[str, tuple[float, float]] = {}
        """By node: the latest count, and what to add to it."""

    def take(self, node: str, progress: m.Progress) -> None:
        """A new process counts from 0, and an earlier coordinator has recorded what came before."""
        count = progress.protection_seconds
        before, offset = self._sources.get(node, (math.inf, 0.0))
        offset = self.seconds - count if count < before else offset
        self._sources[node] = count, offset
        self.seconds = max(self.seconds, count + offset)
        self.since = progress.time if self.since is None else self.since


class Monitor:
    """Writes the job's events, progress and status, and starts the site's hook for each event.

    It owns the threads that write them. Called on the leader's event loop, and `flush` on any thread.
    """

    def __init__(self, assignment: Assignment, run: RunDir, job: Job, console: Console) -> None:
        self._queried = e.JobQueried(None)
        self._assignment = assignment
        self._job = job
        self._console = console
        self._has_failed = False
        self._since = time.time()
        self._events = EventLog(run.state_dir)
        self._progress = ProgressLog(run.state_dir)
        self._step_rate = StepRate()
        self._cost = ProtectionCost()
        self._steps = StepNotes(assignment)
        settings = assignment.settings.monitoring

        self._publisher = Publisher(run.state_dir, assignment.job_id, settings.metrics_directory, self._warn)
        self._hook = Hook(settings, run, assignment.job_id, self._warn)
        if not job.is_successor:
            self._hook.skip_earlier_runs()
        self._writer = ThreadPoolExecutor(1)
        self._predecessors_status = self._writer.submit(read_status, run.state_dir)
        self._has_news = True
        self._heard_at: dict[str, float] = {}
        self._paused: tuple[int, float] = (-1, 0.0)
        """The latest attempt for which a node has stopped at a boundary, and when the first did."""
        self._moving: set[str] = set()

    def hear(self, node: str, message: object = None) -> None:
        """With no message: its connection has closed, which a death does at once."""
        now = time.time()
        if type(message) is m.Progress:
            self._cost.take(node, message)
            if self._step_rate.take(node, message):
                self._progress.add(message, self._cost.seconds + self._job.budget.delays)
                self._steps.note(message.step, message.is_absolute)
        elif type(message) is p.AgentStatus and message.protection.level == "over":
            self._steps.circumstances |= {"left its loop"}
        elif type(message) is m.Stopped and message.attempt != self._paused[0]:
            self._paused = (message.attempt, now)
        if message is not None or (node in self._job.nodes and not self._job.nodes[node].is_gone):
            self._heard_at[node] = now

    def take_facts(self, queried: e.JobQueried) -> None:
        """Only the first answer tells of --no-kill, and a later one may fail."""
        known = self._queried
        if queried.facts and queried.facts.is_preempted:
            self._steps.circumstances |= {"lost its nodes"}
        self._queried = e.JobQueried(
            queried.facts or known.facts, queried.lacks_no_kill or known.lacks_no_kill
        )
        self._has_news = True

    def record(self, line: e.Log) -> None:
        self._progress.mark_event()
        self._events.record(line.event, line.reason, line.level, {**self._timing(line), **line.details})
        self._events.then(self._hook.wake)
        self._has_news = True
        if line.event == "resumed" and isinstance(step := line.details["step"], int):
            self._steps.note(step, is_absolute=True)
            self._steps.circumstances |= {"resumed"}
        elif line.event == "requeue":
            self._steps.circumstances |= {"lost its nodes"}
            self._hook.hurry()
        if line.event == "move_started":
            self._moving.add(str(line.details["node"]))
        elif line.event in _ENDS_OF_PAUSES:
            self._moving.clear()
            self._step_rate.restart(time.time())

    def flush(self) -> None:
        self._progress.flush()
        self._events.flush()
        self._steps.write()

    async def keep_publishing(self) -> None:
        self._hook.start()
        due_at = 0.0
        while True:
            interval, worked = max(_INTERVAL, len(self._job.nodes) / _NODES_A_SECOND), 0.0
            if (self._has_news or time.monotonic() >= due_at) and self._is_entitled():
                self._has_news, due_at = False, time.monotonic() + interval
                worked = await self._publish(interval, None)
            await asyncio.sleep(max(interval / _POLLS, min(_REST * worked, interval * _POLLS)))

    async def conclude(self, exit_status: int) -> None:
        await self._publish(_INTERVAL, exit_status)

    async def deliver_last_events(self) -> None:
        await asyncio.to_thread(self._hook.finish)

    def step_down(self) -> None:
        self._hook.stop()
        self._writer.submit(self._publisher.withdraw)

    def _is_entitled(self) -> bool:
        """Not while the term may be another's."""
        job = self._job
        return not (job.open_claims or job.leadership.was_suspended or job.phase is Phase.REJOINING)

    async def _publish(self, interval: float, exit_status: int | None) -> float:
        """Returns the processor time that it took."""

        def write(status: Status) -> float:
            self.flush()
            began = time.thread_time()
            self._publisher.publish(status, exit_status)
            return time.thread_time() - began

        try:
            return await asyncio.wrap_future(self._writer.submit(write, self._status(interval)))
        except Exception as error:  # A broken watcher stops nothing.
            if not self._has_failed:
                self._has_failed = True
                self._warn(f"the job's status and metrics are not kept up to date: {error!r}")
            return 0.0

    def _warn(self, text: str) -> None:
        """Not as an event, for which the hook would be called again."""
        self._console.say(text, "warning")

    def _status(self, interval: float) -> Status:
        job, latest, pace = self._job, self._step_rate.latest, self._step_rate.step_seconds
        return Status(
            job=self._assignment.job_id,
            coordinator=job.host,
            coordinating_since=self._since,
            time=time.time(),
            stale_after=interval * (_POLLS + 1) + LONGEST_SILENCE * job.settings.heartbeat.timeout,
            phase=self._phase(),
            step=latest.step if latest else None,
            step_began=latest.time if latest else None,
            steps_per_second=self._step_rate.steps_per_second,
            nodes=survivability.nodes_of(job),
            survives=survivability.survivability_of(job, self._queried),
            failure_cost=survivability.failure_cost_of(job, latest, pace, time.time()) if latest else None,
            protection_share=self._protection_share(),
        )

    def _protection_share(self) -> float | None:
        latest, since = self._step_rate.latest, self._cost.since
        if not (latest and since and latest.time > since):
            return None
        return round(min(1.0, (self._cost.seconds + self._job.budget.delays) / (latest.time - since)), 6)

    def _phase(self) -> StatusPhase:
        job = self._job
        if job.faults or job.failure or job.vacant():
            return "recovering"
        if self._moving:
            return "moving"
        if job.phase.needs_start and job.generation:
            return "recovering"
        return "starting" if not job.generation or job.protection().level == "starting" else "training"

    def _timing(self, line: e.Log) -> dict[str, object]:
        """What a report needs of an event, and only a real clock or the assignment can tell."""
        assignment, now = self._assignment, time.time()
        match line.event:
            case "job_started":
                return {
                    "is_continuation": bool(assignment.requeues or assignment.resume_dir),
                    "earlier_launch_seen_at": self._predecessor_seen_at(),
                    "spare_gpus": assignment.spare_gpus,
                    **_billing(),
                }
            case "job_ended" if self._job.nodes:
                return {"has_gpus": any(node.health.has_gpus for node in self._job.nodes.values())}
            case "move_cancelled":
                attempt, since = self._paused
                return {"pause_seconds": round(now - since, 4) if attempt == self._job.attempt else 0.0}
            case "node_lost" if heard_at := self._heard_at.get(str(line.details["node"])):
                return {"struck_at": round(heard_at, 4)}
            case "node_lost":
                return {"struck_after": self._predecessor_seen_at()}
        return {}

    def _predecessor_seen_at(self) -> float | None:
        status = self._predecessors_status.result() if self._predecessors_status.done() else None
        return round(status.time, 4) if status else None
