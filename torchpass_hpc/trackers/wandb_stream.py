"""The records that one run of Weights & Biases sends to its service, `wandb-core`.

The service buffers what it gets, and loses that with its node. So each record also goes into a journal, with
the step that it is from. That tells which records of a repeated step to drop. A new process of an offline run
sends the whole journal to its own service, which so writes one complete file in place of the old one.
"""

import functools
import importlib
import os
import shutil
import tempfile
import threading
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, BinaryIO

from torchpass_hpc import guard
from torchpass_hpc.guard import deadline
from torchpass_hpc.trackers import wandb_records
from torchpass_hpc.trackers.base import SETUP, TrackerContext
from torchpass_hpc.wire import messages as m

_NOT_LOGGED = ("header", "telemetry", "exit", "request")
_PATIENCE = 600.0
_MOST_UNWRITTEN = 4 << 20


class Stream:
    """Stands between a run and its service. In a replacement's set-up it leads to a scratch folder."""

    def __init__(self, place: TrackerContext, journal: str, is_repeat: bool) -> None:
        self.run: Any = None
        self.length = 0
        """Of the journal. Negative once a record is missing from it."""
        self.is_waiting = is_repeat
        """For `go_on`."""
        self._context = place
        self._journal = journal
        self._unwritten = b""
        """The journal's end, while the state directory fails."""
        self._record = importlib.import_module("wandb.proto.wandb_internal_pb2").Record
        self._lock = threading.RLock()
        self._boundary = self._furthest = SETUP
        self._counts: Counter[str] = Counter()
        """Of each kind of record, in this run of the step."""
        self._sent: Counter[str] = Counter()
        """In any run of the furthest step."""
        self._backlog: deque[Any] | None = None
        self._sender: threading.Thread | None = None

    def connect(self, inform_init: Any, service: Any, settings: Any, run_id: str) -> Any:
        self._inform_init, self._service, self._settings, self._id = inform_init, service, settings, run_id
        guard.unguarded(settings.sync_file.value)
        if self.is_waiting:
            self._scratch = tempfile.mkdtemp(prefix="wandb-")
            guard.unguarded(self._scratch)
            settings, run_id = _in_scratch(settings, self._scratch), f"{run_id}-setup"
        self._interface = interface = inform_init(service, settings, run_id)
        self._send, deliver = interface._publish, interface._deliver

        def deliver_in_turn(record: Any) -> Any:
            if self._sender:
                self._sender.join(_PATIENCE)
            return deliver(record)

        interface._publish, interface._deliver = self._publish, deliver_in_turn
        return interface

    def begin_step_again(self) -> None:
        self._counts.clear()

    def go_on(self, least_length: int) -> None:
        """Leads the run to the job's own from here on. `least_length` is the journal's at the snapshot."""
        entries: list[tuple[m.Boundary, bytes]] = []
        with suppress(OSError):
            entries, self.length = wandb_records.read_journal(self._journal)
        self._furthest = max((boundary for boundary, _ in entries), default=SETUP)
        self._sent = Counter(
            _kind(self._record.FromString(each)) for at, each in entries if at == self._furthest
        )
        old_file, settings, is_whole = None, self._settings, self.length >= least_length > 0
        if not settings._offline.value:
            settings.resume.value, entries = "allow", []
        elif is_whole:
            old_file = _take_away(settings.sync_file.value)
        else:
            settings.sync_file.value, entries = _in_new_folder(settings.sync_file.value), []
        if settings._offline.value and not is_whole:
            self._context.tell(
                f"the journal of the wandb run {self._id} is incomplete, so the run goes on in a second "
                f"folder, {os.path.dirname(settings.sync_file.value)}, and may repeat steps there"
            )
        self.length = self.length if is_whole else -1
        self._switch(settings)
        self._backlog, self.is_waiting = deque(), False
        records = self._earlier_records(old_file, entries)
        self._sender = threading.Thread(target=self._catch_up, args=(records,), daemon=True)
        self._sender.start()

    def _switch(self, settings: Any) -> None:
        interface, run = self._interface, self.run
        interface.deliver_exit(0)
        self._service.inform_finish(interface._stream_id)
        self._inform_init(self._service, settings, self._id)
        interface._stream_id = self._id
        interface.publish_header()
        result = interface.deliver_run(run).wait_or(timeout=run.settings.init_timeout).run_result
        if result.HasField("error"):
            raise ConnectionError(result.error.message)
        run._set_run_obj(result.run)
        interface.publish_probe_system_info()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _earlier_records(
        self, old_file: BinaryIO | None, entries: list[tuple[m.Boundary, bytes]]
    ) -> Iterator[Any]:
        yield from (self._record.FromString(each) for _, each in entries)
        if old_file:  # Only the service knows the system's metrics.
            with old_file, suppress(Exception):
                records = map(self._record.FromString, wandb_records.read_run_file(old_file))
                yield from (self._record(stats=each.stats) for each in records if each.HasField("stats"))

    def _catch_up(self, records: Iterable[Any]) -> None:
        """Training goes on meanwhile."""
        try:
            for record in records:
                self._send(record)
        finally:
            while (record := self._next_in_backlog()) is not None:
                self._send(record)

    def _next_in_backlog(self) -> Any:
        with self._lock:
            if self._backlog:
                return self._backlog.popleft()
            self._backlog = None
            return None

    def _publish(self, record: Any, **options: Any) -> None:
        if self.is_waiting or not self._context.is_own_process() or (kind := _kind(record)) in _NOT_LOGGED:
            self._send(record, **options)
            return
        with self._lock:
            if self._context.is_muted or not self._is_new(kind):
                return
            if self.length >= 0:
                self._add_to_journal(wandb_records.entry(self._boundary, record.SerializeToString()))
            if self._backlog is not None:
                self._backlog.append(record)
                return
        self._send(record, **options)

    def _add_to_journal(self, entry: bytes) -> None:
        self._unwritten += entry
        self.length += len(entry)
        start = self.length - len(self._unwritten)
        if deadline.attempt(functools.partial(wandb_records.write, self._journal, start, self._unwritten)):
            self._unwritten = b""
        elif len(self._unwritten) > _MOST_UNWRITTEN:
            self._unwritten, self.length = b"", -1

    def _is_new(self, kind: str) -> bool:
        if self._boundary != self._context.boundary:
            self._boundary, self._counts = self._context.boundary, Counter()
        if self._boundary > self._furthest:
            self._furthest, self._sent = self._boundary, Counter()
        self._counts[kind] += 1
        if self._boundary < self._furthest or self._counts[kind] <= self._sent[kind]:
            return False
        self._sent[kind] += 1
        return True


def _kind(record: Any) -> str:
    return "history" if record.request.HasField("partial_history") else str(record.WhichOneof("record_type"))


def _in_scratch(settings: Any, folder: str) -> Any:
    scratch = type(settings).FromString(settings.SerializeToString())
    for name in ("root_dir", "wandb_dir", "sync_dir", "log_dir"):
        getattr(scratch, name).value = folder
    for name in ("sync_file", "log_internal"):
        getattr(scratch, name).value = os.path.join(folder, name)
    for name in ("_offline", "x_disable_stats", "x_disable_meta"):
        getattr(scratch, name).value = True
    scratch.mode.value = "offline"
    scratch.ClearField("resume")
    return scratch


def _take_away(path: str) -> BinaryIO | None:
    """The old service may be writing to it still."""
    with suppress(FileNotFoundError):
        file = open(path, "rb")  # noqa: SIM115
        os.unlink(path)
        return file
    os.makedirs(os.path.dirname(path), exist_ok=True)
    return None


def _in_new_folder(path: str) -> str:
    folder, name = os.path.split(path)
    parent, prefix = os.path.split(folder)
    os.makedirs(parent, exist_ok=True)
    return os.path.join(tempfile.mkdtemp(prefix=f"{prefix}-", dir=parent), name)
