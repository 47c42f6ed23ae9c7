"""The script's own loops, as its rewritten source runs them.

A step loop's boundary is the moment before it fetches its next item. Its iterator is carried as a variable.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from types import CellType, FrameType
from typing import TYPE_CHECKING, Any

import torch

from torchpass_hpc.comms import counting
from torchpass_hpc.comms.record import Record
from torchpass_hpc.loop import data
from torchpass_hpc.loop.machine import StepMachine
from torchpass_hpc.loop.rank import Rank
from torchpass_hpc.state.reader import Reader
from torchpass_hpc.state.writer import Writer
from torchpass_hpc.stored import stored_as
from torchpass_hpc.transparent import call_stack
from torchpass_hpc.transparent.calls import END, Forever
from torchpass_hpc.transparent.source.rewriting import Site
from torchpass_hpc.wire import messages as m

if TYPE_CHECKING:
    from torchpass_hpc.transparent.route import Hop, Route


@stored_as("transparent_position")
@dataclass
class Place:
    hops: list[Hop]
    site: str
    mark: m.Mark
    sources: dict[str, int]
    """The checksum of each of the script's files."""
    shared_sites: set[str]
    layers_trained: int


class Loop:
    """Its own context manager and iterator. `turn` wraps its body."""

    def __init__(
        self, route: Route, site: Site, frame: FrameType, iterator: Iterator[Any], first_hop: int
    ) -> None:
        self.site = site
        self.frame = frame
        self.stack = call_stack.of(frame)
        self.iterator = iterator
        self.first_hop = first_hop
        self.cells: tuple[CellType, ...] = ()
        self.made_before: set[int] | None = None
        self.leftovers: list[Any] = []
        """What earlier turns have made that cannot be carried. A replacement runs none of those turns."""
        self.is_skipped = False
        self.has_arrived = False
        """In a replacement: it is about to fetch the job's current item."""
        self.record_after: Record | None = None
        self._route = route
        self._rank: Rank = route.rank

    @property
    def turn(self) -> _Turn:
        return _Turn(self)

    def __enter__(self) -> Loop:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self._rank.takeover and not self.is_skipped:
            self._route.lose_way(
                f"it leaves the loop in {self.site} early" + (f", with {error!r}" if error else "")
            )
        if error and self._rank.report_if_fault(error):
            self._rank.wait_for_restart("the failure met it between two step loops")
        self._end()
        self._route.leave(self)
        if self.is_skipped:
            self._rank.stretches.begin("the code between two loops", self.record_after)
        del self.frame

    def __iter__(self) -> Loop:
        return self

    def __next__(self) -> Any:
        item = END if self.is_skipped else self._advance()
        if item is END:
            raise StopIteration
        return item

    def begin_turn(self) -> None:
        pass

    def end_turn(self, error: BaseException | None) -> bool:
        """Whether to swallow the error."""
        return False

    def _advance(self) -> Any:
        raise NotImplementedError

    def _end(self) -> None:
        pass

    def _is_done(self) -> bool:
        """A `while` loop has found its condition false, in a turn that does not count."""
        return isinstance(self.iterator, Forever) and self.iterator.is_over


class _Turn:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop

    def __enter__(self) -> None:
        self._loop.begin_turn()

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        return self._loop.end_turn(error)


class EpochLoop(Loop):
    def _advance(self) -> Any:
        if self.has_arrived:
            self.has_arrived = False
        elif self._rank.takeover:
            self._route.lose_way(f"a turn of the loop in {self.site} ends before its step loop")
        elif not self._is_done():
            self._route.begin_turn(self)
        return next(self.iterator, END)


class StepLoop(Loop, StepMachine):
    """A loop around an optimizer's step, on the step machine."""

    def __init__(self, route: Route, *arguments: Any) -> None:
        Loop.__init__(self, route, *arguments)
        StepMachine.__init__(self, route.rank, route.step_loops)
        self._is_for_some_ranks = call_stack.is_for_some_ranks(self.stack)
        self._steps_seen = route.optimizer_steps
        self._counts_before = route.step, self._rank.state.trainers.finished
        self._collectives_before = counting.collectives_made()

    def begin_turn(self) -> None:
        self._rank.freeing.is_covered.set()

    def end_turn(self, error: BaseException | None) -> bool:
        return self.end_step(error)

    def _advance(self) -> Any:
        route = self._route
        if not (goal := route.goal):
            return self.advance()
        route.goal, route.shared_sites, route.layers_trained = None, goal.shared_sites, goal.layers_trained
        return self.take_over()

    def _begin_step(self, is_restored: bool) -> Any:
        rank, route = self._rank, self._route
        if self._is_done():
            route.step -= 1
        elif not is_restored:
            self._boundary()
        data.note_turn()
        self._enter_step(route.step)
        if (item := next(self.iterator, END)) is not END:
            route.step += 1
            rank.step_digests.note_batch(item)
            rank.pace.begin_step()
        elif self.has_boundaries:
            self._wait_for_peers()
        return item

    def _end(self) -> None:
        if self.is_cut_short:
            self._rank.wait_for_restart("it has left its step loop")
        if self.has_boundaries:
            self._route.step_loops = self.number + 1
            self.leave()
        else:  # Other ranks may not have run it.
            self._route.step, finished = self._counts_before
            self._rank.state.trainers.go_to(finished)

    def _boundary(self) -> None:
        rank, route = self._rank, self._route
        has_stepped, self._steps_seen = route.optimizer_steps > self._steps_seen, route.optimizer_steps
        has_stepped |= bool(self.index) and not rank.state.trainers.optimizers.alive()
        if has_stepped and self.index == 1:
            route.layers_trained = self._layers_in_training()
        if not (self.has_boundaries or self._is_run_by_all(has_stepped)):
            return
        if not (self.index or route.has_unused_gradients):
            rank.state.trainers.note_gradients_used()
        route.note_boundary()
        self._pass_boundary(route.step, may_stop=has_stepped or not self.index)

    def _leftovers(self) -> set[int]:
        return self._route.leftovers()

    def _is_proven(self, mark: m.Mark) -> bool:
        """By then each variable has been used once after it was given a value."""
        return mark.finished > 1

    def _is_run_by_all(self, has_stepped: bool) -> bool:
        """All ranks must count the same loops. One alone may train a probe, or evaluate with this one."""
        route = self._route
        is_known = self.site.name in route.shared_sites or not route.shared_sites
        is_known = (is_known and not self._is_for_some_ranks) or counting.is_alone()
        if has_stepped:
            is_shared = is_known or counting.collectives_made() != self._collectives_before
        else:
            is_training = torch.is_grad_enabled() and self._layers_in_training() >= route.layers_trained
            is_shared = is_known and is_training and not self.index
        if is_shared:
            route.shared_sites.add(self.site.name)
        return is_shared

    def _layers_in_training(self) -> int:
        models = (each for each in self._route.program.members() if isinstance(each, torch.nn.Module))
        return sum(layer.training for model in models for layer in model.modules())

    def _describe(self, mark: m.Mark, writer: Writer, is_stopping: bool) -> None:
        writer.add("place", self._route.place(self, mark))
        writer.add("loaders", data.capture_loaders(data.EVERY_CURSOR))

    def _load(self, snapshot: Reader) -> m.Mark:
        state = self._rank.state
        mark: m.Mark = snapshot.load("place").mark
        has_other_loaders = self._has_used_loaders_since(mark)
        state.restore(snapshot)
        state.restore_hidden(snapshot)
        if has_other_loaders:
            data.restore_loaders(snapshot.load("loaders"), data.EVERY_CURSOR)
        return mark

    def _go_on_from(self, mark: m.Mark) -> None:
        super()._go_on_from(mark)
        route = self._route
        route.step, route.has_unused_gradients, self._steps_seen = mark.step, False, route.optimizer_steps
