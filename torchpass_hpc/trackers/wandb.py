"""Weights & Biases. A new process gets the id, the name and the folder of the job's run."""

import functools
import importlib
import os
from types import ModuleType
from typing import Any

from torchpass_hpc.refusal import Refusal
from torchpass_hpc.setup import process
from torchpass_hpc.trackers.base import Tracker, TrackerContext
from torchpass_hpc.trackers.wandb_stream import Stream
from torchpass_hpc.wire import leftovers

_GIVEN = ("root_dir", "project", "run_id", "run_name")
"""A job that resumes another with other arguments for these wants a run of its own."""
_SERVICE = "WANDB_SERVICE"
_KEPT = (*_GIVEN, "entity", "x_start_time", "x_sync_dir_suffix")


class Wandb(Tracker):
    """Acts below `wandb.init`, so it does not matter who calls that, or under which name."""

    def __init__(self, place: TrackerContext, module: ModuleType) -> None:
        super().__init__(place)
        self._wandb = module
        self._streams: dict[str, Stream] = {}
        """By the keys of the runs that this process has begun."""
        self._saved: dict[str, dict[str, Any]] = {}
        self._key = ""
        """Of the run that is being begun."""
        self._forced_key = ""
        self._stream: Stream | None = None
        self._identity: dict[str, Any] = {}
        self._service = os.environ.get(_SERVICE)
        starter = importlib.import_module("wandb.sdk.wandb_init")._WandbInit
        service = importlib.import_module("wandb.sdk.lib.service.service_connection").ServiceConnection
        name_folder, start, connect = starter.set_sync_dir_suffix, starter.init, service.inform_init

        @functools.wraps(name_folder)
        def set_sync_dir_suffix(own: Any, settings: Any) -> None:
            name_folder(own, settings)
            self._identify(settings)

        @functools.wraps(start)
        def init(own: Any, *args: Any, **kwargs: Any) -> Any:
            return self._note_run(start(own, *args, **kwargs))

        @functools.wraps(connect)
        def inform_init(own: Any, settings: Any, run_id: str) -> Any:
            self._service = os.environ.get(_SERVICE)
            if self._stream:
                return self._stream.connect(connect, own, settings, run_id)
            return connect(own, settings, run_id)

        starter.set_sync_dir_suffix, starter.init, service.inform_init = (
            set_sync_dir_suffix,
            init,
            inform_init,
        )

    def capture(self) -> dict[str, dict[str, Any]]:
        return {
            key: {"step": stream.run._local_step, "length": stream.length}
            for key, stream in self._streams.items()
            if not stream.run._is_finished
        }

    def restore(self, saved: dict[str, dict[str, Any]] | None) -> None:
        self._saved = saved or {}
        if not self._context.is_taking_over and any(
            self._streams[key].run._is_finished for key in self._saved.keys() & self._streams.keys()
        ):
            raise Refusal("its wandb run has been finished since the snapshot")
        os.environ.pop(_SERVICE, None)  # The snapshot may have brought the address of another process's.
        os.environ.update({_SERVICE: self._service} if self._service else {})
        for key, stream in self._streams.items():
            stream.begin_step_again()
            stream.run._local_step = self._saved.get(key, {}).get("step", 0)

    def take_over(self) -> None:
        for key, saved in self._saved.items():
            if key not in self._streams and self._wandb.run is None:  # The script began it as it trained.
                self._forced_key = key
                self._wandb.init(mode=self._context.identities[key]["mode"])._local_step = saved["step"]
        for key, stream in self._streams.items():
            if stream.is_waiting and not stream.run._is_finished:
                stream.go_on(self._saved.get(key, {}).get("length", 1))

    def _identify(self, settings: Any) -> None:
        self._stream, forced, self._forced_key = None, self._forced_key, ""
        if settings._noop or settings._shared or not self._context.is_own_process():
            return
        self._key, identity = (
            (forced, self._context.identities[forced]) if forced else self._context.next_run("wandb")
        )
        kept = identity["settings"] if identity else {}
        if identity and not any(
            process.is_given_anew(getattr(settings, each), kept[each]) for each in _GIVEN
        ):
            for name, value in kept.items():
                setattr(settings, name, value)
            self._stream = Stream(self._context, identity["journal"], is_repeat=True)
            self._identity = identity
            return
        journal = str(
            leftovers.folder(process.journal().folder) / f"wandb-{settings.run_id}-{os.urandom(4).hex()}"
        )
        self._stream = Stream(self._context, journal, is_repeat=False)
        self._identity = {"journal": journal}

    def _note_run(self, run: Any) -> Any:
        stream, self._stream = self._stream, None
        if not stream or any(each.run is run for each in self._streams.values()):
            return run  # wandb has returned the run that is active.
        stream.run, self._streams[self._key] = run, stream
        settings = {name: getattr(run.settings, name) for name in _KEPT}
        self._context.remember(self._key, self._identity | {"settings": settings, "mode": run.settings.mode})
        if stream.is_waiting and not self._context.is_taking_over:
            stream.go_on(1)
        return run
