"""The library as it runs under an agent: routes the script's calls and the agent's orders."""

import os
import sys
import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import Any

from torchpass_hpc.loop.agent_link import AgentLink
from torchpass_hpc.loop.blocks import Blocks
from torchpass_hpc.loop.loops import Loops
from torchpass_hpc.loop.rank import Rank
from torchpass_hpc.wire import messages as m

_WAITING_MODULES = ("torch.distributed.distributed_c10d", "torch.distributed.rendezvous")


class Runtime:
    def __init__(self, link: AgentLink) -> None:
        self._link = link
        self._rank = Rank(link)
        self._blocks = Blocks(self._rank)
        self.loops = Loops(self._rank)
        link.listen(self._on_order)

    def register(self, parts: Mapping[str, Any]) -> None:
        names = self._rank.state.parts.add(parts)
        self._rank.audit_due = True
        self._blocks.load_if_taking_over(names)

    def step(self, caller: FrameType) -> AbstractContextManager[None]:
        if self.loops.have_begun:
            self.loops.note_step()
            return nullcontext()
        return self._blocks.block(caller)

    def detach(self) -> None:
        """In a forked child, which must not keep the rank's connection open."""
        self._link.close()

    def _on_order(self, order: m.WorkerOrder, descriptors: list[int]) -> None:
        rank = self._rank
        match order:
            case m.Connect():
                rank.reconnection.connect(order)
            case m.Promise():
                rank.gate.promise(order)
            case m.StopAt():
                rank.gate.aim(order)
            case m.Restore():
                assert rank.takeover
                rank.takeover.deliver(descriptors[0])
            case m.Probe():
                if _is_waiting_for_peers():
                    self._link.send(m.Waiting(order.attempt))
            case _:
                rank.gate.decide(order)
                if isinstance(order, m.Cancel):
                    rank.reconnection.discard()


def _is_waiting_for_peers() -> bool:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame and frame.f_code.co_filename.startswith(os.path.dirname(os.path.dirname(__file__))):
        frame = frame.f_back
    return bool(frame and frame.f_globals.get("__name__") in _WAITING_MODULES)
