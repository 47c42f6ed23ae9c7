"""Where the script is in its training loops, and how a new process gets there.

The way there is a series of hops: into the current turn of each loop around the step loop, and over each
training loop that has ended meanwhile. A replacement runs the code between two hops again, from the small
values that the original had, with its collectives answered from the record and the job's files guarded.
"""

import sys
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from types import CellType, FrameType
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from torchpass_hpc import attach
from torchpass_hpc.comms.errors import classify
from torchpass_hpc.comms.record import Record
from torchpass_hpc.hooks import call_before
from torchpass_hpc.loop.rank import Rank
from torchpass_hpc.loop.rank_state import has_variables
from torchpass_hpc.loop.registered import RegisteredExemptions
from torchpass_hpc.state import generators
from torchpass_hpc.stored import stored_as
from torchpass_hpc.transparent import adoption, call_stack, readings, scopes
from torchpass_hpc.transparent.graph.forms.frames import Roots, read_frame
from torchpass_hpc.transparent.loops import EpochLoop, Loop, Place, StepLoop
from torchpass_hpc.transparent.program import Program, Tree
from torchpass_hpc.transparent.source import files, ownership, roles
from torchpass_hpc.transparent.source.rewriting import Site, sites
from torchpass_hpc.wire import messages as m

_MOST_HOPS = 16
_MOST_STRAY_CALLS = 8
_NO_LOOP_FIX = "call the optimizer's step from a `for` or `while` loop of the script's own, or use tp.steps"


@stored_as("resume_point")
@dataclass
class Hop:
    site: str
    is_into: bool
    sketch: Tree
    generators: generators.GeneratorStates
    record: Record | None = None
    """Of the code that follows it."""
    stack: call_stack.Stack = ()


class Route:
    def __init__(self, rank: Rank, started_in: str) -> None:
        self.rank = rank
        self.program = Program(
            self._roots, self._put_back, lambda reason: rank.coverage.refuse("history", reason), started_in
        )
        self.hops: list[Hop] = []
        self.step_loops = 0
        self.step = 0
        self.optimizer_steps = 0
        self.has_unused_gradients = False
        self.shared_sites: set[str] = set()
        """The step loops that all ranks run."""
        self.layers_trained = 1
        """How many layers were in training mode at the latest step."""
        self.goal: Place | None = None
        self._loops: list[Loop] = []
        self._thread = threading.get_ident()
        self._has_begun = False
        self._stray_calls = 0
        readings.follow_loaders(self.is_on_its_thread)
        register_optimizer_step_post_hook(lambda *_: self._note_training(is_step=True))
        call_before(torch.autograd, "backward", lambda: self._note_training(is_step=False))
        if rank.takeover and not rank.takeover.is_live and not has_variables(rank.takeover.given):
            rank.loops_of = "library"  # Before version 4, any use of the library's loops decided that.

    def is_on_its_thread(self) -> bool:
        """Whether rewritten code has anything to do. If the library's loops come first, they have it all."""
        is_ours = self.rank.loops_of != "library" and attach.is_started()
        return is_ours and threading.get_ident() == self._thread and not torch.compiler.is_compiling()

    def readable(self, source: Any, is_loops_own: bool) -> Any:
        return readings.readable(source, is_loops_own and not self._is_in_step())

    def is_fault(self, error: BaseException | None) -> bool:
        return bool(self._loops and error and classify(error))

    def enter(
        self, number: int, source: Iterable[Any], frame: FrameType, cells: tuple[CellType, ...]
    ) -> Loop | None:
        site = sites[number]
        if self._is_in_step() or not _judge(site, frame):
            return None
        kind = StepLoop if site.role is roles.Role.STEPS else EpochLoop
        if not self._has_begun and isinstance(source, range) and kind is StepLoop:
            self.step = source.start
        loop = kind(self, site, frame, iter(source), len(self.hops))
        loop.cells = cells
        self._loops.append(loop)
        if self._has_begun:
            self._end_stretch()
        else:
            self._end_setup()
        if self.goal:
            self._head_for(loop, self.goal)
        self._judge_way_to(loop)
        return loop

    def begin_turn(self, loop: Loop) -> None:
        """Of a loop around the step loop."""
        self._end_stretch()
        self._hop(loop, is_into=True)
        found, self.program.irreplaceable = self.program.irreplaceable, []
        loop.made_before = set(map(id, found)) if loop.made_before is None else loop.made_before
        loop.leftovers = [each for each in found if id(each) not in loop.made_before]

    def leftovers(self) -> set[int]:
        return {id(each) for loop in self._loops for each in loop.leftovers}

    def leave(self, loop: Loop) -> None:
        if self.rank.watch.is_exiting or sys.is_finalizing():
            return
        self._end_stretch()
        loop.iterator = iter(())
        if not loop.is_skipped:
            self._hop(loop, is_into=False)
            self.program.irreplaceable = []
        del self._loops[self._loops.index(loop) :]
        if not self._loops and not self.rank.takeover:
            self.rank.coverage.enter("over")

    def place(self, loop: Loop, mark: m.Mark) -> Place:
        return Place(self.hops, loop.site.name, mark, _checksums(), self.shared_sites, self.layers_trained)

    def note_boundary(self) -> None:
        if self._stray_calls:
            self._stray_calls = 0
            self.rank.coverage.refuse("stray", "")

    def lose_way(self, how: str) -> NoReturn:
        assert self.rank.takeover
        self.rank.takeover.give_up(f"the script does not come to the job's place again: {how}")

    def _is_in_step(self) -> bool:
        return bool(self._loops) and isinstance(self._loops[-1], StepLoop)

    def _judge_way_to(self, loop: Loop) -> None:
        ended = (hop.stack for hop in self.hops[: loop.first_hop] if not hop.is_into)
        if len(self.hops) > _MOST_HOPS:
            reason = f"the loop in {loop.site} comes after too many others"
        elif call := call_stack.trains_again(
            loop.stack, ended, [each.stack[-1] for each in self._loops if each.stack]
        ):
            reason = f"{call.path} line {call.line} runs several training loops in one statement"
        else:
            return
        self.rank.coverage.refuse("loops", f"{reason}; call them from one `for` loop")

    def _end_setup(self) -> None:
        rank, self._has_begun = self.rank, True
        rank.loops_of = "script"
        for text in adoption.untested:
            rank.link.send(m.Notice(f"{text}; each move checks that its state has come across"))
        rank.end_setup(False, self.program, RegisteredExemptions(rank.state.parts))
        if takeover := rank.takeover:
            with takeover.guarded():
                goal: Place = takeover.snapshot().load("place")
                if not isinstance(goal, Place):
                    self.lose_way("the snapshot is of a run without --transparent")
                own = _checksums()
                for path, checksum in goal.sources.items():
                    if own.get(path, checksum) != checksum:
                        takeover.give_up(f"{path} has been edited since the job began")
                self.goal = goal
                if goal.hops:
                    rank.state.restore_weights(takeover.snapshot())

    def _head_for(self, loop: Loop, goal: Place) -> None:
        """A loop that has ended may not be there this time, if the script has found a checkpoint."""
        ahead = goal.hops[len(self.hops) :]
        while ahead and not ahead[0].is_into and ahead[0].site != loop.site.name:
            self.hops.append(ahead.pop(0))
        loop.first_hop = len(self.hops)
        if (ahead[0].site if ahead else goal.site) != loop.site.name:
            self.lose_way(f"it comes to the loop in {loop.site} instead")
        if not ahead:
            return
        assert self.rank.takeover
        hop = ahead[0]
        with self.rank.takeover.guarded():
            with self.rank.state.unobtrusively():
                self.program.follow(hop.sketch)
            generators.restore(hop.generators)
        self.hops.append(hop)
        loop.is_skipped, loop.has_arrived = not hop.is_into, hop.is_into
        if hop.is_into:
            self.rank.stretches.begin("the head of the epoch", hop.record)
        else:
            loop.record_after = hop.record

    def _hop(self, loop: Loop, is_into: bool) -> None:
        del self.hops[loop.first_hop :]
        if len(self.hops) <= _MOST_HOPS:
            sketch = self.program.sketch()
            self.hops.append(Hop(loop.site.name, is_into, sketch, generators.capture(), stack=loop.stack))
            self.rank.stretches.begin("the code between two loops", None)

    def _end_stretch(self) -> None:
        if (record := self.rank.stretches.end()) and self.hops:
            self.hops[-1].record = record

    def _roots(self) -> Roots:
        loop = self._loops[-1]
        roots = scopes.roots(
            loop.frame, loop.site.node.lineno, {each.frame: each.cells for each in self._loops}
        )
        roots.update((f"loop {depth}", each.iterator) for depth, each in enumerate(self._loops))
        return roots

    def _put_back(self, roots: Roots) -> None:
        for depth, loop in enumerate(self._loops):
            loop.iterator = roots[f"loop {depth}"]

    def _note_training(self, is_step: bool) -> None:
        if self.rank.state.trainers.is_ignoring or torch.compiler.is_compiling():
            return
        self.optimizer_steps += is_step
        self.has_unused_gradients = not is_step
        is_stray = self.rank.loops_of != "library" and not self._is_in_step()
        if is_stray and (is_step or not self._has_begun):
            self._stray_calls += 1
            if self._stray_calls == _MOST_STRAY_CALLS:
                fix = "; ".join(adoption.failures) or _NO_LOOP_FIX
                reason = f"the script trains at {_caller()}, but not in a loop that could be found: {fix}"
                self.rank.coverage.refuse("stray", reason)


def _judge(site: Site, frame: FrameType) -> bool:
    if not site.is_judged:
        variables = frame.f_globals | (read_frame(frame) if frame.f_code.co_name != "<module>" else {})
        site.role, site.is_judged = roles.role_of(site.node, variables), True
    return site.role is not None


def _checksums() -> dict[str, int]:
    return {file.path: file.checksum for file in files.indexed if file.has_run}


def _caller() -> str:
    frame = ownership.own_caller()
    return f"{frame.f_code.co_filename} line {frame.f_lineno}" if frame else "a place outside its own source"
