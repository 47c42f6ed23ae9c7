"""The script's own checkpoints by torch.distributed.checkpoint, whose collectives may run on a thread."""

import functools
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future, wait
from types import ModuleType
from typing import Any

import torch.distributed as dist

from torchpass_hpc.comms import errors, record
from torchpass_hpc.imports import when_imported

_PACKAGE = "torch.distributed.checkpoint"
_LOOK_INTERVAL = 0.05


class Checkpoints:
    """No snapshot is taken while a save is in flight, so a failure goes back to before it, and repeats it."""

    def __init__(self, is_taking_over: Callable[[], bool], on_obstacle: Callable[[str], None]) -> None:
        self._is_taking_over = is_taking_over
        self._on_obstacle = on_obstacle
        self._saves: list[Future[Any]] = []
        self._awaited: tuple[int, list[Future[Any]]] = (-1, [])
        self._may_pass = False
        """Whether training may go on beside the saves in flight, with no snapshot."""
        self._has_settled = is_taking_over()
        """Whether a boundary has had no save in flight since the latest one began."""
        self._metadata = ""
        """The file that the latest save writes last."""
        when_imported(f"{_PACKAGE}.state_dict_saver", self._track)

    def delays(self, attempt: int) -> bool:
        """Whether a save that was in flight when the attempt first asked for a pause still is."""
        if attempt != self._awaited[0]:
            self._awaited = (attempt, list(self._saves))
        return not all(save.done() for save in self._awaited[1])

    def wait(self, is_in_vain: Callable[[], bool]) -> bool:
        """Whether all saves have ended, and none by a failure. Their collectives' timeout is the deadline."""
        while wait(self._saves, _LOOK_INTERVAL).not_done and not is_in_vain():
            pass
        self._has_settled = not self.is_cut_short()
        return self._has_settled

    def settle(self, has_snapshots: bool) -> bool:
        """At a boundary: whether a snapshot may be taken.

        Once the metadata is there, other ranks may be taking snapshots again, and this one must keep up.
        """
        if self._saves and has_snapshots and (not self._may_pass or os.path.exists(self._metadata)):
            return self.wait(errors.is_aborted)
        self._has_settled = not self.is_cut_short()
        return self._has_settled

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

    def _note_start(self, options: dict[str, Any]) -> None:
        """All ranks must skip the same snapshots, and saves that follow on must leave room for one."""
        is_of_all = not options.get("no_dist") and dist.is_initialized()
        is_of_all = is_of_all and dist.get_world_size(options.get("process_group")) == dist.get_world_size()
        self._may_pass, self._has_settled = is_of_all and self._has_settled, False
        folder = options.get("checkpoint_id") or getattr(options.get("storage_writer"), "path", None)
        self._metadata = f"{folder}/.metadata"

    def _track(self, saver: ModuleType) -> None:
        save = saver._save_state_dict

        @functools.wraps(save)
        def save_unless_repeated(*args: Any, **kwargs: Any) -> Any:
            if self._is_taking_over():  # The job has written this one, from other weights.
                return saver.Metadata({})
            with record.left_out():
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
            if self._is_taking_over():
                skipped: Future[Any] = Future()
                skipped.set_result(saver.Metadata({}))
                return skipped
            if obstacle:
                self._on_obstacle(obstacle)
            self._note_start(kwargs)
            with record.left_out():
                self._saves.append(execute(*args, **kwargs))
            return self._saves[-1]

        executor.execute_save = execute_save


def _is_cut_off(save: Future[Any]) -> bool:
    return not save.cancelled() and errors.classify(save.exception()) is not None
