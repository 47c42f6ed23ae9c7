"""Attaches the adapters, and tells them of steps, snapshots and takeovers."""

import functools
import importlib
from collections import Counter
from collections.abc import Callable
from types import ModuleType

from torchpass_hpc.imports import when_imported
from torchpass_hpc.refusal import describe
from torchpass_hpc.snapshot.reader import SnapshotReader
from torchpass_hpc.snapshot.writer import SnapshotWriter
from torchpass_hpc.trackers.base import Tracker, TrackerContext
from torchpass_hpc.wire import messages as m

_SECTION = "trackers"
_ADAPTERS = {
    "mlflow.tracking._tracking_service.client": ("mlflow", "MLflow"),
    "tensorboard.summary.writer.event_file_writer": ("tensorboard", "TensorBoard"),
    "tensorboardX.event_file_writer": ("tensorboard", "TensorBoard"),
    "wandb": ("wandb", "Wandb"),
}
"""By the module whose import attaches it."""


class Trackers:
    """Of one rank. Called on the script's thread."""

    def __init__(self, is_taking_over: bool, tell: Callable[[str], None]) -> None:
        self._context = TrackerContext(is_taking_over, tell)
        self._adapters: dict[str, Tracker] = {}

    def install(self) -> None:
        for trigger in _ADAPTERS:
            when_imported(trigger, functools.partial(self._attach, trigger))

    def expect(self, snapshot: SnapshotReader) -> None:
        """Before the set-up. A job that resumes another has only the snapshot to tell it of the runs."""
        self._context.identities |= snapshot.get(_SECTION, {}).get("identities", {})

    def end_setup(self, snapshot: Callable[[], SnapshotReader] | None) -> None:
        """`snapshot` gives a replacement's."""
        if snapshot:
            self._context.prologue_counts = lambda: snapshot().get(_SECTION, {}).get("counts", {})

    def begin_step(self, boundary: m.Boundary) -> None:
        self._context.boundary = boundary

    def runs_begun(self) -> int:
        return self._context.counts.total()

    def mute(self) -> None:
        """Until the next `restore`."""
        self._context.is_muted = True

    def save(self, writer: SnapshotWriter) -> None:
        if self._adapters:
            parts = {trigger: adapter.capture() for trigger, adapter in self._adapters.items()}
            context = self._context
            saved = {"parts": parts, "counts": dict(context.counts), "identities": dict(context.identities)}
            writer.add(_SECTION, saved)

    def restore(self, snapshot: SnapshotReader) -> None:
        saved = snapshot.get(_SECTION, {})
        self._context.counts = Counter(saved.get("counts", {}))
        self._context.identities |= saved.get("identities", {})
        self._context.prologue_counts, self._context.is_muted = lambda: None, False
        parts = saved.get("parts", {})
        for trigger in [each for each in parts if parts[each]]:
            importlib.import_module(trigger.partition(".")[0])  # The script may import it as it trains.
            importlib.import_module(trigger)
        for trigger, adapter in self._adapters.items():
            adapter.restore(parts.get(trigger))

    def take_over(self) -> None:
        self._context.is_taking_over = False
        for trigger, adapter in list(self._adapters.items()):
            try:
                adapter.take_over()
            except Exception as error:  # The job has gone on, and a tracker is no reason to end it.
                self._tell_failure(trigger, error)

    def _attach(self, trigger: str, module: ModuleType) -> None:
        name, kind = _ADAPTERS[trigger]
        try:
            adapter = getattr(importlib.import_module(f"{__package__}.{name}"), kind)
            self._adapters[trigger] = adapter(self._context, module)
        except (ImportError, AttributeError) as error:
            self._tell_failure(trigger, error)

    def _tell_failure(self, trigger: str, error: Exception) -> None:
        package = trigger.partition(".")[0]
        self._context.tell(f"this release of {package} cannot be made to go on as one run: {describe(error)}")
