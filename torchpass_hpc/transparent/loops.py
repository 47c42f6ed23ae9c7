"""The script's own training loops, as its rewritten source runs them.

A step loop's boundary is the moment before it fetches its next item. Its iterator is saved as a variable.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterable, Iterator
from types import CellType, FrameType
from typing import Any

import torch
from torch.distributed import DistBackendError
from torch.optim.optimizer import register_optimizer_step_post_hook

from torchpass_hpc import attach, data
from torchpass_hpc.comms import groups
from torchpass_hpc.comms.errors import ABANDONED, classify
from torchpass_hpc.comms.replay import CollectiveLog
from torchpass_hpc.data.baselines import SourceBaselines
from torchpass_hpc.frameworks import adapter_api
from torchpass_hpc.loop.frames import LoopFrames, OuterLoop
from torchpass_hpc.loop.history import History
from torchpass_hpc.loop.machine import StepMachine
from torchpass_hpc.patching import patch_before
from torchpass_hpc.search import iterators, scopes
from torchpass_hpc.search.codecs.variables import Roots
from torchpass_hpc.search.exemptions import RegisteredExemptions
from torchpass_hpc.search.script_state import ScriptState
from torchpass_hpc.snapshot.reader import SnapshotReader
from torchpass_hpc.snapshot.writer import SnapshotWriter
from torchpass_hpc.source import loop_detection, user_code
from torchpass_hpc.source.calls import END, Forever
from torchpass_hpc.source.frames import read_frame
from torchpass_hpc.source.rewriting import Site, sites
from torchpass_hpc.transparent import call_stack
from torchpass_hpc.transparent.reentry import Place, Reentry
from torchpass_hpc.transparent.resume_points import ResumePoints, ScriptPosition, checksums
from torchpass_hpc.wire import messages as m
from torchpass_hpc.worker.state import has_variables
from torchpass_hpc.worker.worker import Worker

_MOST_STRAY_CALLS = 8
_BETWEEN_LOOPS = "the failure met it between two step loops"
_NO_LOOP_FIX = "call the optimizer's step from a `for` or `while` loop of the script's own, or use tp.steps"


class LoopStack:
    """The script's running training loops, and the resume points that lead into them.

    It owns the search for state in transparent mode. Rewritten code calls it, on the script's thread.
    """

    def __init__(self, worker: Worker, started_in: str) -> None:
        self.worker = worker
        self.search = ScriptState(
            self._roots,
            self._put_back,
            lambda reason: worker.protection.refuse("history", reason),
            started_in,
            worker.stop_for_mismatch,
        )
        self.resume_points = ResumePoints(worker, self.search)
        self.history = History(worker)
        self.reentry = Reentry(worker, self.history, self.resume_points)
        self.step_loops = 0
        self.step = 0
        self.optimizer_steps = 0
        self.has_unused_gradients = False
        self.shared_sites: set[str] = set()
        """The step loops that all ranks run."""
        self.layers_trained = 1
        """How many layers were in training mode at the latest step."""
        self._loops: list[Loop] = []
        self._thread = threading.get_ident()
        self._has_begun = False
        self._stray_calls = 0
        iterators.follow_loaders(self.is_on_its_thread)
        register_optimizer_step_post_hook(lambda *_: self._note_training(is_step=True))
        patch_before(torch.autograd, "backward", lambda: self._note_training(is_step=False))
        if (new := worker.replacement) and not new.is_live and not has_variables(new.given):
            worker.loops_of = "library"  # Before version 4, any use of the library's loops decided that.

    def is_on_its_thread(self) -> bool:
        """Whether rewritten code has anything to do. If the library's loops come first, they have it all."""
        is_ours = self.worker.loops_of != "library" and attach.is_started()
        return is_ours and threading.get_ident() == self._thread and not torch.compiler.is_compiling()

    def readable(self, source: Any, is_loops_own: bool) -> Any:
        return iterators.readable(source, is_loops_own and not self._is_in_step())

    def is_fault(self, error: BaseException | None) -> bool:
        return bool(self._loops and error and classify(error))

    def enter(
        self, number: int, source: Iterable[Any], frame: FrameType, cells: tuple[CellType, ...]
    ) -> Loop | None:
        site = sites[number]
        if self._is_in_step() or not _judge(site, frame):
            return None
        if self.reentry.is_unwinding:
            self.worker.wait_for_restart(_BETWEEN_LOOPS)
        if not self._has_begun and isinstance(source, range) and site.role is loop_detection.Role.STEPS:
            self.step = source.start
        self._loops.append(loop := self._make(site, frame, iter(source), cells))
        if self._has_begun:
            self.resume_points.end_section()
        else:
            self._end_setup()
        if (role := self.resume_points.role_in_goal(site)) not in (None, site.role):
            site.role = role
            self._loops[-1] = loop = self._make(site, frame, loop.iterator, cells)
        # A framework's loggers are not known to survive a second run of its prologue.
        if self.is_outermost(loop) and frame.f_code not in user_code.adopted:
            self.reentry.note_outermost(loop.run)
        loop.first_point, point = self.resume_points.enter(site)
        if point:
            loop.is_skipped, loop.has_arrived, loop.log_after = not point.is_into, point.is_into, point.log
        running = [each.stack[-1] for each in self._loops if each.stack]
        self.resume_points.check_way(site, loop.stack, loop.first_point, running)
        return loop

    def is_outermost(self, loop: Loop) -> bool:
        return loop is self._loops[0]

    def begin_iteration(self, loop: Loop) -> None:
        """Of a loop around the step loop."""
        self.resume_points.end_section()
        self.resume_points.add(loop.site, loop.stack, loop.first_point, is_into=True)
        found, self.search.irreplaceable = self.search.irreplaceable, []
        loop.made_before = set(map(id, found)) if loop.made_before is None else loop.made_before
        loop.leftovers = [each for each in found if id(each) not in loop.made_before]

    def leftovers(self) -> set[int]:
        return {id(each) for loop in self._loops for each in loop.leftovers}

    def leave(self, loop: Loop) -> None:
        if self.worker.watchdog.is_exiting or sys.is_finalizing():
            return
        loop.iterator = iter(())
        if not self.reentry.is_unwinding:
            self.resume_points.end_section()
        if not (loop.is_skipped or self.reentry.is_unwinding):
            self.resume_points.add(loop.site, loop.stack, loop.first_point, is_into=False)
            self.search.irreplaceable = []
        del self._loops[self._loops.index(loop) :]
        if not self._loops and not self.worker.replacement:
            self.worker.protection.enter("over")

    def position(self, loop: Loop, mark: m.SnapshotId) -> ScriptPosition:
        return ScriptPosition(
            list(self.resume_points.points),
            loop.site.name,
            mark,
            checksums(),
            set(self.shared_sites),
            self.layers_trained,
        )

    def frames_of(self, loop: Loop) -> LoopFrames:
        """For a step loop that is beginning."""
        around = [each for each in self._loops if each.site is not loop.site or each.frame is not loop.frame]
        outer = [OuterLoop(each.run, id(each.frame), each.site.node.lineno) for each in around]
        return LoopFrames(loop.frame, loop.site.node.lineno, outer, [each.frame for each in (*around, loop)])

    def first_points(self) -> list[int]:
        return [each.first_point for each in self._loops]

    def return_to(self, place: Place) -> None:
        """The running loops have been given the iterators of an earlier epoch."""
        position = place.position
        self.resume_points.points = list(position.resume_points)
        self.shared_sites, self.layers_trained = set(position.shared_sites), position.layers_trained
        for loop, first_point in zip(self._loops, place.first_points, strict=True):
            loop.first_point, loop.leftovers = first_point, []

    def note_boundary(self) -> None:
        if self._stray_calls:
            self._stray_calls = 0
            self.worker.protection.refuse("stray", "")

    def _make(
        self, site: Site, frame: FrameType, iterator: Iterator[Any], cells: tuple[CellType, ...]
    ) -> Loop:
        kind = ScriptStepLoop if site.role is loop_detection.Role.STEPS else EpochLoop
        loop = kind(self, site, frame, iterator)
        loop.cells = cells
        return loop

    def _is_in_step(self) -> bool:
        return bool(self._loops) and isinstance(self._loops[-1], ScriptStepLoop)

    def _end_setup(self) -> None:
        worker, self._has_begun = self.worker, True
        worker.loops_of = "script"
        for text in adapter_api.untested:
            worker.connection.send(m.Notice(f"{text}; each move checks that its state has come across"))
        worker.end_setup(False, self.search, RegisteredExemptions(worker.registry))
        self.resume_points.load_goal()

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
        if self.worker.optimizers.is_ignoring or torch.compiler.is_compiling():
            return
        self.optimizer_steps += is_step
        self.has_unused_gradients = not is_step
        is_stray = self.worker.loops_of != "library" and not self._is_in_step()
        if is_stray and (is_step or not self._has_begun):
            self._stray_calls += 1
            if self._stray_calls == _MOST_STRAY_CALLS:
                fix = "; ".join(adapter_api.failures) or _NO_LOOP_FIX
                reason = f"the script trains at {_caller()}, but not in a loop that could be found: {fix}"
                self.worker.protection.refuse("stray", reason)


def _judge(site: Site, frame: FrameType) -> bool:
    if not site.is_judged:
        variables = frame.f_globals | (read_frame(frame) if frame.f_code.co_name != "<module>" else {})
        site.role, site.is_judged = loop_detection.role_of(site.node, variables), True
    return site.role is not None


def _caller() -> str:
    frame = user_code.own_caller()
    return f"{frame.f_code.co_filename} line {frame.f_lineno}" if frame else "a place outside its own source"


class Loop:
    """Its own context manager and iterator. `turn` wraps its body."""

    def __init__(self, loop_stack: LoopStack, site: Site, frame: FrameType, iterator: Iterator[Any]) -> None:
        self.run = object()
        self.site = site
        self.frame = frame
        self.stack = call_stack.of(frame)
        self.iterator = iterator
        self.first_point = 0
        self.cells: tuple[CellType, ...] = ()
        self.made_before: set[int] | None = None
        self.leftovers: list[Any] = []
        """What earlier iterations have made that cannot be carried. A replacement runs none of them."""
        self.is_skipped = False
        self.has_arrived = False
        """In a replacement: it is about to fetch the job's current item."""
        self.log_after: CollectiveLog | None = None
        self._loop_stack = loop_stack
        self._resume_points: ResumePoints = loop_stack.resume_points
        self._worker: Worker = loop_stack.worker

    @property
    def turn(self) -> _Iteration:
        return _Iteration(self)

    def __enter__(self) -> Loop:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        worker, reentry = self._worker, self._loop_stack.reentry
        if (worker.replacement or self._resume_points.goal) and not self.is_skipped:
            self._resume_points.fail(
                f"it leaves the loop in {self.site} early" + (f", with {error!r}" if error else "")
            )
        if not (reentry.is_unwinding or (error and worker.report_if_fault(error))):
            self._end()
        elif self._loop_stack.is_outermost(self) or not reentry.plan():
            worker.wait_for_restart(_BETWEEN_LOOPS)
        self._loop_stack.leave(self)
        if self.is_skipped:
            self._worker.replay.begin("the code between two loops", self.log_after)
        del self.frame

    def __iter__(self) -> Loop:
        return self

    def __next__(self) -> Any:
        if self._loop_stack.reentry.is_unwinding and not self._loop_stack.is_outermost(self):
            self._worker.wait_for_restart(_BETWEEN_LOOPS)  # The script has caught the exception.
        item = END if self.is_skipped else self._advance()
        if item is END:
            raise StopIteration
        return item

    def begin_iteration(self) -> None:
        pass

    def end_iteration(self, error: BaseException | None) -> bool:
        """Whether to swallow the error."""
        return False

    def _advance(self) -> Any:
        raise NotImplementedError

    def _end(self) -> None:
        pass

    def _is_done(self) -> bool:
        """A `while` loop has found its condition false, in an iteration that does not count."""
        return isinstance(self.iterator, Forever) and self.iterator.is_over


class _Iteration:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop

    def __enter__(self) -> None:
        self._loop.begin_iteration()

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        return self._loop.end_iteration(error)


class EpochLoop(Loop):
    def end_iteration(self, error: BaseException | None) -> bool:
        reentry = self._loop_stack.reentry
        if error and not reentry.is_unwinding and classify(error) and reentry.plan():
            self._worker.report_if_fault(error)
        return reentry.is_unwinding and self._loop_stack.is_outermost(self)

    def _advance(self) -> Any:
        if self._loop_stack.reentry.is_unwinding:
            self._loop_stack.reentry.begin()
            self._resume_points.enter(self.site)
        elif self.has_arrived:
            self.has_arrived = False
        elif self._worker.replacement or self._resume_points.goal:
            self._resume_points.fail(f"a turn of the loop in {self.site} ends before its step loop")
        elif not self._is_done():
            self._loop_stack.begin_iteration(self)
        return next(self.iterator, END)


class ScriptStepLoop(Loop, StepMachine):
    """A loop around an optimizer's step, on the step machine."""

    def __init__(self, loop_stack: LoopStack, *arguments: Any) -> None:
        Loop.__init__(self, loop_stack, *arguments)
        frames = loop_stack.frames_of(self)
        StepMachine.__init__(self, loop_stack.worker, loop_stack.step_loops, loop_stack.history, frames)
        self._is_for_some_ranks = call_stack.is_for_some_ranks(self.stack)
        self._steps_seen = loop_stack.optimizer_steps
        self._counts_before = loop_stack.step, self._worker.optimizers.finished
        self._collectives_before = groups.collectives_made()

    def begin_iteration(self) -> None:
        self._worker.aborter.begin_step()

    def end_iteration(self, error: BaseException | None) -> bool:
        return self.end_step(error)

    def _advance(self) -> Any:
        loop_stack = self._loop_stack
        if not (goal := self._resume_points.goal):
            return self.advance()
        self._resume_points.goal = None
        if not self._worker.replacement:
            self._made_for, self.is_cut_short = loop_stack.reentry.finish(), True
            return self.advance()
        loop_stack.shared_sites, loop_stack.layers_trained = goal.shared_sites, goal.layers_trained
        return self.take_over()

    def _begin_step(self, is_restored: bool) -> Any:
        worker, loop_stack = self._worker, self._loop_stack
        if self._is_done():
            loop_stack.step -= 1
        elif not is_restored:
            self._boundary()
        data.note_iteration()
        self._enter_step(loop_stack.step)
        if (item := next(self.iterator, END)) is not END:
            loop_stack.step += 1
            worker.step_digests.note_batch(item)
            worker.compute_timer.begin_step()
        elif self.has_boundaries:
            self._wait_for_peers()
        return item

    def _end(self) -> None:
        if self.is_cut_short:
            self._worker.wait_for_restart("it has left its step loop")
        if self.has_boundaries:
            self._loop_stack.step_loops = self.number + 1
            self.leave()
        else:  # Other ranks may not have run it.
            self._loop_stack.step, finished = self._counts_before
            self._worker.optimizers.go_to(finished)
            self._frames = None

    def _boundary(self) -> None:
        worker, loop_stack = self._worker, self._loop_stack
        has_stepped = loop_stack.optimizer_steps > self._steps_seen
        self._steps_seen = loop_stack.optimizer_steps
        has_stepped |= bool(self.index) and not worker.optimizers.alive()
        if has_stepped and self.index == 1:
            loop_stack.layers_trained = self._layers_in_training()
        if not (self.has_boundaries or self._is_run_by_all(has_stepped)):
            return
        if not (self.index or loop_stack.has_unused_gradients):
            worker.optimizers.note_gradients_used()
        worker.protection.set_guess(False)
        loop_stack.note_boundary()
        self._pass_boundary(loop_stack.step, may_stop=has_stepped or not self.index)

    def _leftovers(self) -> set[int]:
        return self._loop_stack.leftovers()

    def _place(self, mark: m.SnapshotId) -> Place:
        return Place(self._loop_stack.position(self, mark), self._loop_stack.first_points())

    def _prepare_to_return(self) -> None:
        if not (latest := self._history.latest()) or latest.route is self._made_for:
            return
        has_iterator = isinstance(latest.baselines, SourceBaselines) and latest.baselines.has_iterator()
        if (has_iterator or self._obstacle_to_return(latest)) and self._loop_stack.reentry.plan():
            raise DistBackendError(ABANDONED)

    def _is_proven(self, mark: m.SnapshotId) -> bool:
        """By then each variable has been used once after it was given a value."""
        return mark.finished > 1

    def _is_run_by_all(self, has_stepped: bool) -> bool:
        """All ranks must count the same loops. One alone may train a probe, or evaluate with this one."""
        loop_stack = self._loop_stack
        is_known = self.site.name in loop_stack.shared_sites or not loop_stack.shared_sites
        is_known = (is_known and not self._is_for_some_ranks) or groups.is_alone()
        if has_stepped:
            is_shared = is_known or groups.collectives_made() != self._collectives_before
        else:
            is_training = torch.is_grad_enabled() and self._layers_in_training() >= loop_stack.layers_trained
            is_shared = is_known and is_training and not self.index
        if is_shared:
            loop_stack.shared_sites.add(self.site.name)
        return is_shared

    def _layers_in_training(self) -> int:
        models = (each for each in self._loop_stack.search.members() if isinstance(each, torch.nn.Module))
        return sum(layer.training for model in models for layer in model.modules())

    def _describe(self, mark: m.SnapshotId, writer: SnapshotWriter, is_stopping: bool) -> None:
        writer.add("place", self._loop_stack.position(self, mark))
        writer.add("loaders", data.capture_loaders(data.EVERY_CURSOR))

    def _load(self, snapshot: SnapshotReader) -> m.SnapshotId:
        state = self._worker.state
        place: ScriptPosition = snapshot.load("place")
        has_other_loaders = self._has_used_loaders_since(place.mark)
        with self._returning_to(place.mark) as earlier:
            state.restore(snapshot)
            state.restore_hidden(snapshot)
            if has_other_loaders:
                data.restore_loaders(snapshot.load("loaders"), data.EVERY_CURSOR)
            if earlier:
                self._loop_stack.return_to(earlier.place)
        return place.mark

    def _go_on_from(self, mark: m.SnapshotId) -> None:
        super()._go_on_from(mark)
        loop_stack = self._loop_stack
        loop_stack.step, loop_stack.has_unused_gradients = mark.step, False
        loop_stack.step_loops = self.number
        self._steps_seen = loop_stack.optimizer_steps
