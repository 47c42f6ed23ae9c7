"""Tells the agent when the script nears its end, so that a crash from then on makes nothing run again."""

import os
import sys
import threading

import torch
import torch.distributed as dist

from torchpass_hpc.hooks import call_before, call_with_arguments_before
from torchpass_hpc.loop.agent_link import AgentLink
from torchpass_hpc.wire import messages as m


class EndingReporter:
    """Says nothing while an exception is under way, since the script's clean-up runs then too."""

    def __init__(self, link: AgentLink) -> None:
        self._link = link
        self._pid = os.getpid()
        self._stage: m.EndingStage = ""
        call_with_arguments_before(dist, "destroy_process_group", self._before_destroy)
        call_before(torch.autograd, "backward", lambda: self._enter(""))
        # Unlike atexit's, this comes before the script's own exit handlers, which may crash.
        threading._register_atexit(self._at_exit)  # type: ignore[attr-defined]

    def _before_destroy(self, group: object = None) -> None:
        if group in (None, dist.group.WORLD) and sys.exc_info()[0] in (None, SystemExit):
            self._enter("closed")

    def _at_exit(self) -> None:
        if not hasattr(sys, "last_value"):
            self._enter("returned")

    def _enter(self, stage: m.EndingStage) -> None:
        if stage != self._stage and os.getpid() == self._pid:
            self._stage = stage
            self._link.send(m.Ending(stage))
