"""Between two full snapshots, takes a small one at each step, and after a failure donates what that lacks.

It has one buffer. The agent copies each snapshot out at once, and drops one that fails its checksum.
"""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import torch

from torchpass_hpc.garbage import gc_paused
from torchpass_hpc.refusal import Refusal, describe
from torchpass_hpc.snapshot import small
from torchpass_hpc.snapshot.reader import SnapshotReader
from torchpass_hpc.snapshot.small import LiveSlice, SmallWriter
from torchpass_hpc.snapshot.writer import SnapshotWriter
from torchpass_hpc.wire import messages as m
from torchpass_hpc.worker.connection import AgentConnection, shorten
from torchpass_hpc.worker.mailbox import Aborted, Mailbox
from torchpass_hpc.worker.snapshotter import Snapshotter, fingerprints_of

_SECTION = "least cost of a small snapshot"
_COSTS = 15
_WORTH_TELLING = 1.2
_POLL_INTERVAL = 0.0001
_CPU_RATE, _GPU_RATE = 2e10, 2e12
"""Bytes a second. Fingerprints are hardly any faster, so a probe that would need them to be is left out."""
_NO_REPLICAS = "no other rank has the same weights"
_TOO_SLOW = "reading the weights at each step would cost more than snapshots.overhead allows"


class SmallSnapshots:
    """Only under `--snapshot-every auto`. The connection's thread calls `obey`, and the script's the rest."""

    def __init__(self, connection: AgentConnection, mailbox: Mailbox, snapshotter: Snapshotter) -> None:
        self._connection, self._mailbox, self._snapshotter = connection, mailbox, snapshotter
        self._is_on: bool | None = None
        """None until the coordinator has said."""
        self._most_seconds = math.inf
        self._least_seconds: float | None = None
        """That one would cost. None while something rules them out, until the next full snapshot."""
        self._writer: SmallWriter | None = None
        self._latest: m.Boundary | None = None
        self._live: dict[str, LiveSlice] = {}
        """The latest one's slices."""
        self._offered: dict[str, LiveSlice] = {}
        """While the rank is parked."""
        self._costs: deque[float] = deque(maxlen=_COSTS)
        self._told: m.SmallReport | None = None

    def obey(self, order: m.ToWorker) -> None:
        if isinstance(order, m.PlanSnapshot):
            self._most_seconds = order.small_seconds or math.inf
        if isinstance(order, m.PlanSnapshot | m.Commit) and order.takes_small is not None:
            self._is_on = order.takes_small

    def note_full(self, writer: SnapshotWriter, is_manual_loop: bool) -> None:
        """Once its tensors are flushed."""
        if not writer.replica_slices:
            self.give_up(_NO_REPLICAS)
        elif is_manual_loop:
            self.give_up("the script has a loop of its own around tp.step()")
        elif writer.local.size > m.MAX_SMALL_SNAPSHOT:
            self.give_up(small.TOO_LARGE)
        else:
            self._begin(
                sum(
                    each.size / (_CPU_RATE if "-cpu-" in each.name else _GPU_RATE)
                    for each in writer.replica_slices
                )
            )
            writer.add(_SECTION, self._least_seconds)

    def note_restored(self, snapshot: SnapshotReader) -> None:
        self._begin(snapshot.get(_SECTION))

    def give_up(self, reason: str) -> None:
        """Until the next full snapshot."""
        self._least_seconds, self._live = None, {}
        if self._is_on is not False and (report := m.SmallReport(0.0, 0.0, shorten(reason))) != self._told:
            self._told = report
            self._connection.send(report)

    def let_go(self) -> None:
        """Of the gradients that a donation would need, which the script may want to free."""
        self._live = {}

    @property
    def may_donate(self) -> bool:
        return bool(self._live)

    def is_due(self) -> bool:
        """At a boundary that has no full snapshot."""
        if not (self._is_on and self._snapshotter.rounds):
            self._live, self._told = {}, None
            self._costs.clear()
            return False
        if self._least_seconds and self._least_seconds > self._most_seconds:
            self.give_up(_TOO_SLOW)
        return self._least_seconds is not None and not self._snapshotter.is_handing_over

    def take(self, mark: m.SnapshotId, fill: Callable[[SnapshotWriter], None]) -> bool:
        """A failure only means that there are none until the next full snapshot."""
        writer = self._writer = self._writer or SmallWriter(self._snapshotter.slice_plan)
        self._live, aborts = {}, self._mailbox.aborts
        try:
            with gc_paused():
                fill(writer)
            writer.add(_SECTION, self._least_seconds)
            while not writer.is_done():
                self._mailbox.check()
                time.sleep(_POLL_INTERVAL)
            writer.finish()
            self._keep(writer, mark.boundary)
            ready = m.SmallReady(mark, writer.local.size, writer.checksum())
            self._mailbox.unless_aborted(
                aborts, lambda: self._connection.send(ready, (writer.local.descriptor,))
            )
        except Aborted:
            raise
        except Exception as error:
            self.give_up(describe(error))
            return False
        finally:
            writer.restart()
        return True

    def note_cost(self, seconds: float) -> None:
        rounds = self._snapshotter.rounds
        self._costs.append(seconds)
        if len(self._costs) < m.SMALL_SNAPSHOTS_IN_A_PROBE or not (rounds and rounds.step_seconds):
            return
        report, told = m.SmallReport(statistics.median(self._costs), rounds.step_seconds), self._told
        if not (told and told.share / _WORTH_TELLING < report.share < told.share * _WORTH_TELLING):
            self._told = report
            self._connection.send(report)

    def park(self, can_read: bool) -> m.Boundary | None:
        """The boundary of which this rank can donate its replicated tensors.

        Only at the first halt after a failure. By a second, the files may have gone back further.
        """
        live, self._live, self._offered = self._live, {}, {}
        if live and can_read and self._writer:
            with suppress(Exception):  # They have changed, or their GPU has failed.
                small.donate(live, (), self._writer, lambda: None)
                self._offered = live
        return self._latest if self._offered else None

    def donate_if_asked(self, attempt: int) -> None:
        """Once it has parked."""
        live, self._offered = self._offered, {}
        if not (live and self._latest and (order := self._mailbox.wait_for_donation(attempt))):
            return
        slices = {key: each.replica_slice for key, each in live.items()}
        fingerprints = fingerprints_of(slices.items(), self._latest, self._connection.welcome.rank)
        try:
            with self._snapshotter.lending(self._latest) as writer:
                buffers = small.donate(live, order.slices, writer, self._mailbox.check)
                sizes = {key: each.size for key, each in buffers.items()}
                donated = m.SlicesDonated(attempt, sizes, fingerprints)
                self._connection.send(donated, tuple(each.descriptor for each in buffers.values()))
        except Aborted:
            raise
        except Exception:  # Such as too little memory. The full snapshot is still there.
            self._connection.send(m.SlicesDonated(attempt, {}, {}))

    def _begin(self, least_seconds: float | None) -> None:
        self._least_seconds, self._live = least_seconds, {}
        if self._told and not self._told.obstacle:
            self._told = None  # The coordinator may be a new one.

    def _keep(self, writer: SmallWriter, boundary: m.Boundary) -> None:
        if writer.local.size > m.MAX_SMALL_SNAPSHOT:
            raise Refusal(small.TOO_LARGE)
        if not (live := writer.live_slices()):
            raise Refusal(_NO_REPLICAS)
        if not _has_room_for([storage for each in live.values() for storage in each.gradients]):
            raise Refusal("the GPU has no room to keep a step's gradients during the next")
        self._live, self._latest = live, boundary


def _has_room_for(gradients: list[torch.UntypedStorage]) -> bool:
    """The script would free them before its peak. What torch has reserved covers that peak already."""
    on_gpu = {each for each in gradients if each.device.type == "cuda"}
    size = sum(each.nbytes() for each in on_gpu)
    return not on_gpu or torch.cuda.mem_get_info(on_gpu.pop().device)[0] > 2 * size
