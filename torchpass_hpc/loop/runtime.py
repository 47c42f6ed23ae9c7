"""The library as it runs under an agent: routes the script's calls and the agent's orders."""

import sys
import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager
from types import FrameType, TracebackType
from typing import Any

from torchpass_hpc.loop.agent_link import AgentLink
from torchpass_hpc.loop.blocks import Blocks
from torchpass_hpc.loop.ending import EndingReporter
from torchpass_hpc.loop.held_output import HeldOutput
from torchpass_hpc.loop.library_search import LibrarySearch
from torchpass_hpc.loop.loops import Loops
from torchpass_hpc.loop.rank import Rank
from torchpass_hpc.loop.step_block import StepBlock
from torchpass_hpc.loop.trial import Trial
from torchpass_hpc.transparent.source import ownership
from torchpass_hpc.wire import messages as m


class Runtime:
    def __init__(self, link: AgentLink, output: HeldOutput | None) -> None:
        self._link = link
        self._rank = Rank(link)
        search = LibrarySearch(self._rank)
        self._blocks = Blocks(self._rank, search)
        self.loops = Loops(self._rank, search)
        EndingReporter(link)
        # After the rank's, so that its hooks come first.
        self._trial = Trial(link, link.welcome.trial, output) if link.welcome.trial else None
        self._is_detached = False
        self._print_exception, sys.excepthook = sys.excepthook, self._on_uncaught
        link.listen(self._on_order)
        if self._trial:
            self._trial.refuse_if_unguarded()

    @property
    def rank(self) -> Rank:
        return self._rank

    def register(self, parts: Mapping[str, Any]) -> None:
        names = self._rank.state.parts.add(parts)
        self._rank.audit_due = True
        self._blocks.load_if_taking_over(names)

    def claim_loops(self, caller: FrameType) -> bool:
        """The script calls one of the library's loops. False if a loop that was found for it runs already."""
        ownership.claim_caller(caller)
        self._rank.loops_of = self._rank.loops_of or "library"
        return self._rank.loops_of == "library"

    def step(self) -> AbstractContextManager[None]:
        return StepBlock(self._rank, self.loops, self._blocks.block)

    def detach(self) -> None:
        """In a forked child, which must not keep the rank's connection open."""
        self._is_detached, Rank.current = True, None
        self._rank.gate.unacknowledged = None
        self._link.close()

    def _on_order(self, order: m.ToWorker, descriptors: list[int]) -> None:
        rank = self._rank
        match order:
            case m.Connect():
                rank.replicas.store_address = order.store
                rank.reconnection.connect(order)
            case m.Veto():
                rank.keeper.sharing.vetoed.update(order.sets)
            case m.Pin():
                rank.keeper.pin(order.boundary)
            case m.Retained():
                rank.keeper.retention.obey(order)
            case m.Commit(is_member=False):
                threading.Thread(target=rank.freeing.disband, daemon=True).start()
            case m.Abort():
                self._link.send(m.Aborting(order.attempt))
                rank.freeing.obey(order)
                rank.watch.follow(order)
            case m.Admit() if self._trial:
                self._trial.admit()
            case m.Leave() if self._trial:
                self._trial.turn_down()
                rank.gate.post(order, descriptors)
            case m.Cancel():
                rank.gate.post(order, descriptors)
                rank.reconnection.discard()
            case _:
                rank.gate.post(order, descriptors)

    def _on_uncaught(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        """A peer's failure is not this rank's, so its echo is not printed."""
        rank = self._rank
        is_ours = not (self._is_detached or rank.takeover)
        if is_ours and rank.report_if_fault(error):
            rank.wait_for_restart("the failure met it outside tp.step()")
        rank.watch.is_exiting = True
        self._print_exception(kind, error, trace)
