"""The script's own checkpoints by torch.distributed.checkpoint, whose collectives may run on a thread."""

import functools
import math
import sys
from collections.abc import Callable
from concurrent.futures import Future
from types import ModuleType
from typing import Any

from torchpass_hpc.comms import errors, replay
from torchpass_hpc.imports import when_imported
from torchpass_hpc.writes.work import Work

_PACKAGE = "torch.distributed.checkpoint"


class Checkpoints:
    """Reports each `async_save` as a write in flight, and skips the saves that a replacement would repeat."""

    def __init__(
        self,
        is_repeating: Callable[[], bool],
        on_obstacle: Callable[[str], None],
        on_start: Callable[[Work], None],
    ) -> None:
        self._on_start = on_start
        self._is_repeating = is_repeating
        self._on_obstacle = on_obstacle
        self._saves: list[Future[Any]] = []
        when_imported(f"{_PACKAGE}.state_dict_saver", self._track)

    def tidy(self) -> None:
        """At a boundary that no known failure has come before."""
        self._saves = [save for save in self._saves if not save.done() or _is_cut_off(save)]

    def is_cut_short(self) -> bool:
        """The script holds the future, and must see neither its error nor a false success."""
        return any(not save.done() or _is_cut_off(save) for save in self._saves)

    def forget_plans(self) -> None:
        """With plan caching, ranks send only what has changed since a save that a replacement never saw."""
        planner = getattr(sys.modules.get(f"{_PACKAGE}.planner"), "SavePlanner", object)
        for name, cache in vars(planner).items():
            if name.startswith("_cached_"):
                cache.clear()

    def _track(self, saver: ModuleType) -> None:
        save = saver._save_state_dict

        @functools.wraps(save)
        def save_unless_repeated(*args: Any, **kwargs: Any) -> Any:
            if self._is_repeating():  # The job has written this one, from other weights.
                return saver.Metadata({})
            with replay.left_out():
                return save(*args, **kwargs)

        saver._save_state_dict = save_unless_repeated  # type: ignore[attr-defined]
        self._track_executor(saver._ThreadBasedAsyncCheckpointExecutor, saver, "")
        self._track_executor(
            saver._ProcessBasedAsyncCheckpointExecutor,
            saver,
            "async_save's process has a process group of its own",
        )

    def _track_executor(self, executor: Any, saver: ModuleType, obstacle: str) -> None:
        execute = executor.execute_save

        @functools.wraps(execute)
        def execute_save(*args: Any, **kwargs: Any) -> Future[Any]:
            if self._is_repeating():
                skipped: Future[Any] = Future()
                skipped.set_result(saver.Metadata({}))
                return skipped
            if obstacle:
                self._on_obstacle(obstacle)
            with replay.left_out():
                save: Future[Any] = execute(*args, **kwargs)
            self._saves.append(save)
            self._on_start(Work("an async_save", save.done, math.inf))  # Its collectives have a timeout.
            return save

        executor.execute_save = execute_save


def _is_cut_off(save: Future[Any]) -> bool:
    return not save.cancelled() and errors.classify(save.exception()) is not None
