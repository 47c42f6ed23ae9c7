"""Keeps the replacements on one node in step while their collectives are answered from a record.

One of them may be copying the data to the node's disk, behind a barrier that the others must still wait at.
"""

import mmap
import os
import time

import torch.distributed as dist

from torchpass_hpc.comms import intercept

_POLL_INTERVAL = 0.001


class Siblings:
    """The agent gives them a counter each. The deadline is the one that the job sets for the whole set-up."""

    def __init__(self) -> None:
        path, *ranks = os.environ.pop("TORCHPASS_SIBLINGS", "").split() or [""]
        self._ranks = list(map(int, ranks))
        if self._ranks:
            self._own = self._ranks.index(int(os.environ["RANK"]))
            with open(path, "r+b") as file:
                self._counts = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")

    def meet(self, call: intercept.Call) -> None:
        if not self._ranks or call.name.startswith(("send", "recv")):
            return
        if set(self._ranks) <= set(dist.get_process_group_ranks(call.group)):
            self._counts[self._own] += 1
            while min(self._counts) < self._counts[self._own]:
                time.sleep(_POLL_INTERVAL)
