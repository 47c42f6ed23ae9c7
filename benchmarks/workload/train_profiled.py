"""train.py, with a stopwatch on each part of a snapshot. It counts the training thread's processor time."""

import functools
import runpy
import time
from collections import Counter
from collections.abc import Callable

import harness
import torch.distributed as dist

from torchpass_hpc.loop.step_loop import StepLoop
from torchpass_hpc.snapshot.writer import SnapshotWriter
from torchpass_hpc.worker.state import WorkerState
from torchpass_hpc.worker.worker import Worker

_PARTS = {
    "copy": [(SnapshotWriter, "_copy")],
    "state_dict": [(WorkerState, "capture_registry")],
    "listing": [(WorkerState, "_survey"), (WorkerState, "_live_tensors")],
    "layout": [(SnapshotWriter, "add"), (SnapshotWriter, "flush")],
    "rest": [
        (StepLoop, "_fetch"),
        (Worker, "reach"),
        (Worker, "begin_snapshot"),
        (Worker, "finish_snapshot"),
    ],
}


def time_parts() -> None:
    spent: Counter[str] = Counter()
    counted = 0.0

    def timed(part: str, function: Callable) -> Callable:
        """Less the parts that run inside it."""

        @functools.wraps(function)
        def run(*args: object, **kwargs: object) -> object:
            nonlocal counted
            began = time.thread_time() - counted
            result = function(*args, **kwargs)
            own = time.thread_time() - counted - began
            spent[part] += own
            counted += own
            return result

        return run

    def note_and_end_step(step: int, *args: object, **details: object) -> None:
        harness.note("profile", dist.get_rank(), step=step, parts=spent)
        spent.clear()
        end_step(step, *args, **details)

    for part, methods in _PARTS.items():
        for kind, name in methods:
            setattr(kind, name, timed(part, getattr(kind, name)))
    end_step, harness.end_step = harness.end_step, note_and_end_step


time_parts()
runpy.run_module("train")
