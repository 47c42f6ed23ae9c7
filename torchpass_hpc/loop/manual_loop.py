"""`with tp.step():` in the script's own loop, where only the script knows how to find its place again.

The boundary is the entry of a block. What the script has registered is saved as the block before it ends,
ahead of the loop's next fetch. A replacement loads that in `tp.register`, and so comes to the same entry.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from torchpass_hpc import data, interrupts
from torchpass_hpc.loop import loop_variables
from torchpass_hpc.loop.history import History, Record
from torchpass_hpc.loop.library_search import LibrarySearch
from torchpass_hpc.loop.loop_variables import digest_of_targets
from torchpass_hpc.loop.machine import StepMachine
from torchpass_hpc.refusal import Refusal
from torchpass_hpc.setup import process
from torchpass_hpc.snapshot.reader import SnapshotReader
from torchpass_hpc.snapshot.writer import SnapshotWriter
from torchpass_hpc.state.in_place import Original
from torchpass_hpc.state.registry import label
from torchpass_hpc.values import digest, native_rng, rng, trees
from torchpass_hpc.wire import messages as m
from torchpass_hpc.worker.state import Registered
from torchpass_hpc.worker.worker import Worker

_GENERATORS = "the state of the random generators"
_VARIABLES = "the loop's variable"
_COUNTS = "counts"
_LARGEST_COPY = 1 << 14


@dataclass
class _BlockEnd:
    registered: Registered
    loaders: object


class ManualLoop(StepMachine):
    """The script's own loop on the step machine. It cannot go back, so a failure means a warm restart."""

    def __init__(self, worker: Worker, search: LibrarySearch) -> None:
        super().__init__(worker, 0, History(worker), frames=None)
        self._search = search
        self._caller: FrameType | None = None
        self._block_end: _BlockEnd | Exception | None = None
        self._first_counts: dict[tuple[int, str], int] = {}

    def load_if_taking_over(self, names: list[str]) -> None:
        worker, replacement = self._worker, self._worker.replacement
        if replacement and replacement.is_manual_loop:
            with replacement.guarded():
                snapshot = replacement.snapshot()
                with worker.state.without_side_effects():
                    worker.registry.restore(snapshot, names, worker.state.live_tensors())
                states = snapshot.load("generators")
                states.pop(rng.UNSEEDED, None)  # The set-up may yet make generators.
                rng.restore(states)

    @contextmanager
    def block(self, caller: FrameType) -> Iterator[None]:
        if self._caller:
            yield
            return
        self._caller = caller
        try:
            if self._worker.in_setup:
                self._search.end_setup(is_manual_loop=True)
                self._first_counts = loop_variables.read_counts(caller).values
            self.take_over() if self._worker.replacement else self.advance()
            try:
                yield
            except Exception as error:
                if not self.end_step(error):
                    raise
            else:
                self.end_step(None)
            self.advance() if self.is_cut_short else self._end_block()
        finally:
            self._caller = None

    def _begin_step(self, is_restored: bool) -> None:
        if self.index and not is_restored:
            self._pass_boundary(self.index, may_stop=self._block_end is not None)
        else:
            self._worker.progress.begin_step(self.index, finished=self._worker.optimizers.finished)
            self._worker.protection.enter("live")
        self._block_end = None
        self._enter_step(self.index)
        self._worker.compute_timer.begin_step()

    @interrupts.passed_on()
    def _end_block(self) -> None:
        worker = self._worker
        worker.step_digests.end_step()
        optimizers = worker.optimizers
        finished = optimizers.finished + (not optimizers.alive())  # As the boundary will count it.
        is_due = worker.snapshotter.is_due_at((self.number, self.index), finished, self.index == 1)
        if is_due or worker.mailbox.is_stop_coming:
            try:
                registered = worker.capture_registered(is_for_move=worker.mailbox.is_stop_coming)
                self._block_end = _BlockEnd(_detached(registered), data.capture_loaders(None))
            except Exception as error:
                self._block_end = error

    def _describe(self, mark: m.SnapshotId, writer: SnapshotWriter, is_stopping: bool) -> Registered:
        assert self._caller and self._block_end is not None
        if isinstance(self._block_end, Exception):
            raise self._block_end
        writer.add("place", mark)
        writer.add("loaders", self._block_end.loaders)
        writer.add(_COUNTS, (self._first_counts, loop_variables.read_counts(self._caller).values))
        writer.add("entry", self._entry(with_parts=is_stopping))
        return self._block_end.registered

    def _entry(self, with_parts: bool) -> dict[str, digest.Digest]:
        """What must be equal in the two processes as they enter the step."""
        assert self._caller
        parts = self._worker.state.capture_registry() if with_parts else {}
        entry = {label(name): digest.digest(tree) for name, tree in parts.items()}
        # Native libraries may draw on threads of their own, and the first release saved no such state.
        states = (each for each in rng.capture().items() if not each[0].startswith(native_rng.PREFIX))
        entry[_GENERATORS] = {(name,): rng.checksum(each) for name, each in states if name != rng.UNSEEDED}
        entry[_VARIABLES] = digest_of_targets(self._caller)
        return entry

    def _obstacle_to_return(self, record: Record) -> str:
        return "the script's own loop cannot go back a step"

    def _restore(self, snapshot: SnapshotReader) -> m.SnapshotId:
        with rng.preserved():  # The snapshot's are those of the last block's end.
            mark = super()._restore(snapshot)
        process.restore(snapshot.get("process"))
        return mark

    def _load(self, snapshot: SnapshotReader) -> m.SnapshotId:
        state = self._worker.state
        mark: m.SnapshotId = snapshot.load("place")
        state.restore_hidden(snapshot)
        data.restore_loaders(snapshot.load("loaders"), None)
        expected, found = snapshot.load("entry"), self._entry(with_parts=True)
        if expected.keys() < found.keys():
            # Checksums of all the state are too dear for every step. Its tensors can be had from here.
            parts = state.capture_registry()
            expected |= {label(name): self._worker.registry.saved_tensors(snapshot, name) for name in parts}
            found |= {label(name): digest.digest(tree, tensors_only=True) for name, tree in parts.items()}
        for what in expected:
            if path := digest.first_difference(expected[what], found.get(what, {})):
                raise Refusal(
                    f"on entering step {mark.step} in a new process, {what} differs ({path}); "
                    "load must restore the loop and data position, and nothing may change state or draw "
                    "random numbers between tp.register and the loop; or use tp.steps"
                )
        assert self._caller
        counts = snapshot.get(_COUNTS)
        with loop_variables.counts_kept(self._caller, *counts) if counts else nullcontext():
            state.restore_variables(snapshot)
        self._first_counts = counts[0] if counts else self._first_counts
        state.restore_hidden(snapshot)
        data.restore_loaders(snapshot.load("loaders"), None)  # Again, for those that the search has built.
        return mark


def _detached(registered: Registered) -> Registered:
    """A copy that the loop's next fetch cannot change. Large tensors are left where they are."""
    memo = {
        id(each): each.detach().clone() if each.nbytes <= _LARGEST_COPY and each.is_cpu else each
        for _, each in trees.leaves(registered.trees, _children)
        if isinstance(each, torch.Tensor)
    }
    return Registered(registered.rng_states, copy.deepcopy(registered.trees, memo))


def _children(node: Any) -> trees.Children:
    return trees.items([node.state] if isinstance(node, Original) else node)
