"""Reads a job's record from first line to last, and works out with its latest status how the job stands."""

import itertools
import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from torchpass_launcher.config.settings import MINUTE
from torchpass_launcher.errors import OUT_OF_HARDWARE
from torchpass_launcher.report import node_timeline, registry, untrusted
from torchpass_launcher.report.downtime import DowntimeAccount, Interruption
from torchpass_launcher.report.entries import Entries, Event, Sample
from torchpass_launcher.scheduler.jobs import has_left_queue
from torchpass_launcher.statedir import status_file
from torchpass_launcher.statedir.status_file import Status, StatusPhase

CHECKPOINT_INTERVAL = 60 * MINUTE

_EVENTS = node_timeline.EVENTS | {
    "protected",
    "move_started",
    "move_cancelled",
    "worker_fault",
    "worker_failed",
}
_EVENTS |= {"restart", "snapshot_stored", "requeue", "resumed", "job_ended"}
_ALSO_WHILE_FORMING = ("node_flagged", "node_cleared", "node_lost")
_SEEN_AT_ONCE = ("killed", "device", "health", "script")
_NO_WORD = "the job ended without a word: it was killed, or lost all its nodes"

State = StatusPhase | Literal["finished", "failed", "stopped", "requeued", "stale"]

_STALE_AFTER = 60.0
"""For a record with no status file."""
_DIGITS_OF_AN_ID = 10
_LARGEST_STATUS = 2**22
_LEFT_QUEUE = "it was requeued, and has left Slurm's queue without starting again"


@dataclass
class Launch:
    job: str
    began: float
    gpus: int = 0
    """One for each rank."""
    nodes: int = 0
    spare_gpus: int = 0
    account: str = ""
    partition: str = ""
    ending: Event | None = None
    has_asked_for_requeue: bool = False
    stored_step: int | None = None
    protection_seconds: float | None = None
    uses_gpu: bool | None = None
    """As the workers say."""

    @property
    def has_gpus(self) -> bool | None:
        """None if the record does not tell. A script without the library says nothing, but its nodes do."""
        return self.ending.has_gpus if self.uses_gpu is None and self.ending else self.uses_gpu

    @property
    def is_requeued(self) -> bool:
        return self.has_asked_for_requeue and (not self.ending or self.ending.ended_by == "requeue")

    def is_continued_by(self, start: Event) -> bool:
        return start.is_continuation and not (self.ending and self.ending.status == 0)


class History:
    """A job's launches, interruptions and nodes, worked out from its record."""

    def __init__(self, state_dir: Path, checkpoint_interval: float = CHECKPOINT_INTERVAL) -> None:
        self.launch: Launch | None = None
        """The latest."""
        self.launches: list[Launch] = []
        self.began = self.last_time = 0.0
        self.launch_seen_at = 0.0
        """The latest entry that cannot be from a next launch, which records some before it has formed."""
        self.gaps: list[tuple[float, float]] = []
        """The times between launches that have nothing to do with each other."""
        self.timeline = node_timeline.NodeTimeline()
        self.failed_spares: list[Event] = []
        self.downtime = DowntimeAccount(0.0, checkpoint_interval)
        self.interruptions, self.curve = self.downtime.interruptions, self.downtime.curve
        self._trouble: Interruption | None = None
        """Noticed, and not yet dealt with."""
        self._sampled_at = 0.0
        self._causes: dict[str, str] = {}
        self._last_move: tuple[int | None, Interruption | None] = (None, None)
        """With its generation."""
        entries = Entries(state_dir, _EVENTS)
        for entry in entries:
            if isinstance(entry, Event):
                self._take(entry)
            elif isinstance(entry, Sample):
                self._take_sample(entry)
            self.last_time = max(self.last_time, entry.time)
        self.damaged_lines = entries.damaged_lines

    @property
    def is_recovering(self) -> bool:
        return self._trouble is not None

    def close(self, now: float, is_running: bool) -> None:
        """The launch has ended, or the record has."""
        self.downtime.give_up_on_steps(self._trouble.began if self._trouble else now)
        if trouble := self._trouble:
            trouble.outcome = "ongoing" if is_running else "ended"
            self._book(trouble, now)
        self.timeline.close(now)

    def _take_sample(self, sample: Sample) -> None:
        if (launch := self.launch) and sample.protection_seconds is not None:
            launch.protection_seconds = (launch.protection_seconds or 0.0) + max(
                0.0, sample.protection_seconds
            )
            launch.uses_gpu = launch.uses_gpu or sample.uses_gpu
        # A new coordinator hears the latest again, and one that wakes up may write an old one.
        if self.launch and not self.launch.ending and sample.time > self._sampled_at:
            self._sampled_at, self.launch_seen_at = sample.time, max(sample.time, self.launch_seen_at)
            # One after a fault shows how far the others have come, but no new loop.
            if self._trouble:
                self.downtime.note_overrun(sample.step)
            else:
                self.downtime.note_sample(sample)

    def _take(self, event: Event) -> None:
        if event.event == "job_started":
            self._begin_launch(event)
        if event.ranks or event.event not in _ALSO_WHILE_FORMING:
            if not self.launch:  # It never formed, or the record's head is missing.
                self._begin_launch(Event(event.time, "job_started"))
            self.launch_seen_at = max(event.time, self.launch_seen_at)
        if not self.launch:
            return
        if ending := self.launch.ending:
            if event.event == "job_ended":  # The next launch has not formed.
                self.launch.ending = replace(event, time=ending.time)
            return
        match event.event:
            case "protected":
                self.downtime.note_training(event.time)
            case "move_started":
                self._causes[event.node] = event.cause
            case "move_finished" | "move_cancelled":
                self._take_move(event)
            case "node_lost" | "node_set_aside" | "worker_fault" | "worker_failed":
                self._take_fault(event)
            case "recovery_finished" | "restart":
                self._take_recovery(event)
            case "snapshot_stored":
                self.launch.stored_step = event.step
                if trouble := self._trouble:
                    trouble.step = event.step
                    trouble.transfer = max(0.0, event.time - trouble.began - (trouble.detection or 0.0))
            case "requeue":
                self.launch.has_asked_for_requeue = True
            case "resumed" if event.step is not None:
                self.downtime.resume(event.time, event.step)
            case "job_ended":
                self._end_launch(event)
        self.timeline.take(event)

    def _begin_launch(self, start: Event) -> None:
        if not (before := self.launch):
            self.began = start.time
            self.downtime.begin_anew(0.0, start.time)
        else:
            seen_at = max(self.launch_seen_at, min(start.earlier_launch_seen_at or 0.0, start.time))
            ended = before.ending.time if before.ending else seen_at
            if not before.ending:
                self.close(ended, is_running=False)
            if before.is_continued_by(start):
                self._bridge(before, ended, start.time)
            else:
                self.gaps.append((ended, start.time))
                self.downtime.begin_anew(ended, start.time)
        nodes = start.nodes or {}
        self.launch = Launch(
            start.job, start.time, sum(map(len, nodes.values())), len(nodes), start.spare_gpus
        )
        self.launch.account, self.launch.partition = start.account, start.partition
        self.downtime.gpus = self.launch.gpus
        self.launches.append(self.launch)
        self._last_move = (None, None)

    def _bridge(self, before: Launch, ended: float, now: float) -> None:
        """The wait between two launches belongs to whatever ended the first."""
        booked = self.downtime.interruptions
        if not (booked and booked[-1].outcome in ("ended", "ongoing") and booked[-1].ended >= ended):
            cause = before.ending.reason.partition(". ")[0] if before.ending else _NO_WORD
            self._book(Interruption(ended, ended, cause, "job", ()), ended)
        stop = booked[-1]
        stop.outcome, stop.rung, stop.ended = "recovered", "requeue", max(now, stop.ended)
        stop.step = before.stored_step
        stop.queue += max(0.0, now - ended)
        self.downtime.await_steps(stop)

    def _end_launch(self, ending: Event) -> None:
        assert self.launch
        self.launch.ending = ending
        # A node whose ranks had finished was not missed, and the script's last failure is its outcome.
        if self._trouble and (ending.status == 0 or self._trouble.kind == "script"):
            self._trouble = None
        self.close(ending.time, is_running=self.launch.is_requeued)

    def _take_fault(self, event: Event) -> None:
        node = self.timeline.holder(event)
        role = self.timeline.role_of(node)
        had_ranks = bool(event.ranks) if event.event == "node_lost" else role == "training"
        if event.event.startswith("node_") and not had_ranks:
            if role in ("spare", None):  # A vacated one has had its say.
                self.failed_spares.append(event)
            return
        kinds = {"node_lost": "lost", "node_set_aside": "health", "worker_failed": "script"}
        kind = event.kind or kinds.get(event.event, "unknown")
        if self._trouble and (self._trouble.kind != "script" or kind == "script"):
            self._trouble.nodes = tuple(dict.fromkeys((*self._trouble.nodes, node)))
            return
        struck = event.time if kind in _SEEN_AT_ONCE else event.struck_at or self._last_sign_of_life(event)
        began = min(struck or event.time, event.time)
        self._trouble = Interruption(began, event.time, event.reason, kind, (node,))
        self._trouble.detection = None if struck is None else event.time - began

    def _last_sign_of_life(self, fault: Event) -> float | None:
        """For a hang, or a coordinator's loss, which nobody has seen strike."""
        return max(filter(None, (fault.struck_after, self.downtime.stalled_since())), default=None)

    def _take_recovery(self, event: Event) -> None:
        noticed = event.time - event.pause_seconds
        root_causes = [each for each in event.faults if each.node in self.timeline.members]
        trouble = self._trouble or Interruption(
            noticed,
            noticed,
            event.cause or event.reason,
            root_causes[0].kind if root_causes else "unknown",
            tuple(dict.fromkeys(each.node for each in root_causes)),
        )
        trouble.began = min(trouble.began, noticed)
        if trouble.detection:  # A fault is put on record only when the job has halted.
            trouble.detection = min(trouble.detection, noticed - trouble.began)
        trouble.ended, self._trouble = event.time, None
        self._finish(trouble, event)

    def _take_move(self, event: Event) -> None:
        cause = self._causes.pop(event.node, event.reason)
        move = Interruption(event.time - event.pause_seconds, event.time, cause, event.trigger, (event.node,))
        move.is_announced, move.to = True, event.destinations
        if self._trouble:  # From the fault on, the time is the fault's.
            move.ended = max(move.began, self._trouble.began)
        generation, first = self._last_move
        if event.event == "move_cancelled":
            move.outcome, move.cause = "cancelled", event.reason
            move.ended = move.ended if event.pause_seconds else move.began
            self.downtime.note_cancelled(move)
        elif first and event.generation == generation and event.node not in first.nodes:
            # Nodes that move together share one pause.
            first.nodes, first.to = first.nodes + move.nodes, first.to + move.to
            first.cause += f"; {cause}"
        else:
            self._last_move = (event.generation, move)
            self._finish(move, event)

    def _finish(self, interruption: Interruption, closing: Event) -> None:
        interruption.outcome = "recovered"
        interruption.rung, interruption.to = closing.rung, closing.destinations
        interruption.step, interruption.steps_redone = closing.step, closing.steps_redone
        interruption.has_snapshot = closing.step is not None
        interruption.take_phases(closing.phases or {})
        self.downtime.open(interruption)
        if closing.rung == "cold_restart":
            self.downtime.await_steps(interruption)
        else:
            self.downtime.go_on(interruption)

    def _book(self, interruption: Interruption, ended: float) -> None:
        interruption.ended, self._trouble = ended, None
        self.downtime.open(interruption)


class Record:
    """What `torchpass status` and `torchpass report` have read from one state directory."""

    def __init__(
        self, state_dir: Path, checkpoint_interval: float = CHECKPOINT_INTERVAL, is_over: bool = False
    ) -> None:
        """`is_over` is Slurm's word, from before the record is read."""
        self.state_dir = state_dir
        self.owner = os.getuid()
        with registry.explaining(state_dir):
            self.owner = untrusted.owner_of(state_dir)
        # First, so that a job that ends in between is not taken for one that has started again.
        status = _read_status(state_dir)
        self.history = history = History(state_dir, checkpoint_interval)
        launch, now = history.launch, time.time()
        self.status = status if status and not (launch and status.time < launch.began) else None
        self.ending = launch.ending if launch else None
        is_starting_again = self._is_starting_again()
        self.updated = max(
            history.last_time, self.status.time if self.status else self._recent_sign_of_life(now)
        )
        if self.ending and not is_starting_again:
            self.updated = self.ending.time
        is_fresh = now - self.updated <= (self.status.stale_after if self.status else _STALE_AFTER)
        self.state = self._state(is_fresh, is_starting_again)
        last_seen = history.launch_seen_at if is_starting_again else self.updated
        self.ended = self.ending.time if self.ending else last_seen
        if launch and not self.ending:
            history.close(self.ended, is_running=self.state != "stale")
        if is_starting_again:
            self.ending = None
        if is_over and self.state == "requeued":
            self._end_in_queue()

    @property
    def job(self) -> str:
        launch = self.history.launch
        return (self.status.job if self.status else launch.job if launch else "") or self.state_dir.name

    @property
    def is_running(self) -> bool:
        return self.state in ("starting", "training", "moving", "recovering")

    def is_over_for_slurm(self) -> bool:
        """Only of the user's own jobs, since Slurm may hide those of others from all but root."""
        is_shown = self.owner == os.getuid() or untrusted.is_root()
        return (
            is_shown
            and self.job.isdecimal()
            and len(self.job) <= _DIGITS_OF_AN_ID
            and has_left_queue(self.job)
        )

    def _end_in_queue(self) -> None:
        self.state = "stopped"
        self.ending = Event(self.ended, "job_ended", reason=_LEFT_QUEUE, status=OUT_OF_HARDWARE)
        for each in self.history.interruptions:
            if each.outcome == "ongoing":
                each.outcome = "ended"

    def _is_starting_again(self) -> bool:
        """A launch is in the events only once its nodes have all joined."""
        status = self.status
        if not (status and self.history.launch and status.phase == "starting" and not status.survives):
            return False
        return status.coordinating_since > self.history.launch_seen_at

    def _state(self, is_fresh: bool, is_starting_again: bool) -> State:
        launch = self.history.launch
        if launch and launch.is_requeued and not is_starting_again:
            return "requeued"
        if self.ending and not is_starting_again:
            if self.ending.ended_by == "signal":
                return "stopped"
            return "finished" if self.ending.status == 0 else "failed"
        if not is_fresh:
            return "stale"
        if self.status:
            return self.status.phase
        return "recovering" if self.history.is_recovering else "training" if launch else "starting"

    def _recent_sign_of_life(self, now: float) -> float:
        """An old one is no guide to when the job died: copying the directory may have dated it."""
        runs, pulse = self.state_dir / "runs", 0.0
        with suppress(OSError):
            for run, name in itertools.product(untrusted.names_in(runs), ("pulse", "secret")):
                with suppress(OSError):
                    pulse = max(
                        pulse, found.st_mtime if (found := untrusted.describe(runs / run, name)) else 0.0
                    )
        return min(pulse, now) if now - pulse <= _STALE_AFTER else 0.0


def _read_status(state_dir: Path) -> Status | None:
    with suppress(OSError):
        lines = untrusted.lines_of(state_dir / status_file.FILE_NAME, _LARGEST_STATUS)
        return status_file.decode_status(b"".join(lines))
    return None


def read_record(state_dir: Path, checkpoint_interval: float = CHECKPOINT_INTERVAL) -> Record:
    """A job that is cancelled while it waits in the queue can write nothing, so Slurm is asked."""
    record = Record(state_dir, checkpoint_interval)
    if record.state == "requeued" and record.is_over_for_slurm():
        return Record(state_dir, checkpoint_interval, is_over=True)
    return record
