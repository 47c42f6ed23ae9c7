"""The events and the samples of progress that a report is made from, in one stream."""

import heapq
from collections.abc import Collection, Iterator
from operator import attrgetter
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from torchpass_launcher.errors import UsageError
from torchpass_launcher.report import untrusted
from torchpass_launcher.statedir import event_log
from torchpass_launcher.statedir.event_log import Decoder, last_entry
from torchpass_launcher.wording import shortened

_Seconds = Annotated[float, Meta(ge=-1e11, le=1e11)]
_Count = Annotated[int, Meta(ge=-(10**15), le=10**15)]

_MOST_DAMAGED = 10_000


class Sample(Struct, gc=False):
    version: int
    time: _Seconds
    step: _Count
    is_absolute: bool = False
    protection_seconds: _Seconds | None = None
    """Since the sample before. The first release had neither this nor `uses_gpu`."""
    uses_gpu: bool | None = None


class Heading(Struct, gc=False):
    """What every event has. One that no figure depends on is read no further."""

    time: _Seconds
    event: str
    version: int = event_log.VERSION


class RootCause(Struct, gc=False):
    node: str
    kind: str


class Event(Heading, gc=False):
    reason: str = ""
    job: str = ""
    account: str = ""
    partition: str = ""
    nodes: dict[str, tuple[int, ...]] | None = None
    spares: tuple[str, ...] | int = ()
    spare_gpus: _Count = 0
    is_continuation: bool = False
    earlier_launch_seen_at: _Seconds | None = None
    node: str = ""
    to: str | tuple[str, ...] = ()
    ranks: tuple[int, ...] = ()
    trigger: str = ""
    kind: str = ""
    flag: str = ""
    stands_by: bool = False
    signal: str = ""
    struck_at: _Seconds | None = None
    struck_after: _Seconds | None = None
    cause: str = ""
    faults: tuple[RootCause, ...] = ()
    rung: str | None = None
    generation: int | None = None
    step: _Count | None = None
    steps_redone: _Count | None = None
    pause_seconds: _Seconds = 0.0
    phases: dict[str, _Seconds] | None = None
    status: int | None = None
    ended_by: str | None = None
    has_gpus: bool | None = None

    def __post_init__(self) -> None:
        """The first release had these facts only in the text, which was then worded so."""
        if self.event == "move_started" and not self.cause:
            self.cause = self.reason.rpartition(": ")[0] or self.reason
        if self.event == "job_ended" and self.ended_by is None:
            is_requeue, is_signal = map(self.reason.startswith, ("the job has been requeued", "stopped by"))
            self.ended_by = "requeue" if is_requeue else "signal" if is_signal else ""

    @property
    def destinations(self) -> tuple[str, ...]:
        return (self.to,) if isinstance(self.to, str) else self.to


class Entries:
    """By time, but never out of either file's own order."""

    def __init__(self, state_dir: Path, wanted: Collection[str]) -> None:
        self.damaged_lines = 0
        self._state_dir = state_dir
        self._wanted = wanted

    def __iter__(self) -> Iterator[Heading | Sample]:
        try:
            yield from heapq.merge(self._events(), self._samples(), key=attrgetter("time"))
        except OSError as error:
            raise UsageError(f"cannot read {error.filename or self._state_dir}: {error.strerror}.") from None

    def _events(self) -> Iterator[Heading | Sample]:
        path, headings, events = self._state_dir / event_log.FILE_NAME, Decoder(Heading), Decoder(Event)
        passed_over = 0
        for line in map(last_entry, untrusted.lines_of(path)):
            entry = headings.decode(line)
            if entry and entry.version > event_log.VERSION:
                later = shortened(str(entry.version))
                raise UsageError(f"{path} has format {later}, from a later release. Use that one.")
            if entry and entry.event in self._wanted:
                entry = events.decode(line)
            if entry:
                yield entry
                continue
            if line.endswith(b"\n") and line.strip():  # The last may still be being written.
                self.damaged_lines += 1
            _give_up_at(passed_over := passed_over + 1, path)

    def _samples(self) -> Iterator[Sample]:
        path, samples, passed_over = self._state_dir / event_log.PROGRESS_FILE_NAME, Decoder(Sample), 0
        for sample in map(samples.decode, map(last_entry, untrusted.lines_of(path))):
            if not sample:
                _give_up_at(passed_over := passed_over + 1, path)
            elif sample.version == event_log.PROGRESS_VERSION:
                yield sample


def _give_up_at(passed_over: int, path: Path) -> None:
    """A damaged line takes far longer than a sound one."""
    if passed_over > _MOST_DAMAGED:
        raise untrusted.Refused(path, f"more than {_MOST_DAMAGED:,} of its lines are damaged")
