"""Between two full snapshots, takes a small one at each step, and after a failure donates what that lacks.

It has one buffer. The agent copies each snapshot out at once, and drops one that fails its checksum.
"""

import statistics
import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch

from torchpass_hpc.garbage import gc_paused
from torchpass_hpc.parallel.layouts import Layouts
from torchpass_hpc.refusal import describe
from torchpass_hpc.snapshot import small
from torchpass_hpc.snapshot.reader import SnapshotReader
from torchpass_hpc.snapshot.small import NamedSlice, SmallWriter
from torchpass_hpc.snapshot.writer import SnapshotWriter
from torchpass_hpc.state.optimizers import OptimizerTracker
from torchpass_hpc.values import write_marks
from torchpass_hpc.wire import messages as m
from torchpass_hpc.worker.connection import AgentConnection, shorten
from torchpass_hpc.worker.lineage import SHARED, Doubt, Lineage, Origin
from torchpass_hpc.worker.mailbox import Aborted, Mailbox
from torchpass_hpc.worker.snapshotter import Snapshotter
from torchpass_hpc.worker.state import WorkerState

_SECTION = "arrangement of slices"
_COSTS = 15
_WORTH_TELLING = 1.2
_POLL_INTERVAL = 0.0001
_TOO_LARGE = f"a rank has more than {m.MAX_SMALL_SNAPSHOT >> 20} MiB of state that no other has"


class SmallSnapshots:
    """Only under `--snapshot-every auto`. The connection's thread calls `obey`, and the script's the rest."""

    def __init__(
        self,
        connection: AgentConnection,
        mailbox: Mailbox,
        snapshotter: Snapshotter,
        state: WorkerState,
        layouts: Layouts,
        optimizers: OptimizerTracker,
    ) -> None:
        self._connection, self._mailbox, self._snapshotter = connection, mailbox, snapshotter
        self._state = state
        self._lineage = Lineage(layouts, optimizers, self._tell_obstacle)
        self._is_on: bool | None = None
        """Until the coordinator has said, the steps are followed, but no snapshot is taken."""
        self._writer: SmallWriter | None = None
        self._latest: m.Boundary | None = None
        self._offered: dict[str, NamedSlice] = {}
        """While the rank is parked."""
        self._costs: deque[float] = deque(maxlen=_COSTS)
        self._told: m.SmallReport | None = None

    def obey(self, order: m.ToWorker) -> None:
        if isinstance(order, m.PlanSnapshot | m.Commit) and order.takes_small is not None:
            self._is_on = order.takes_small

    def suspended(self) -> AbstractContextManager[None]:
        """Around this package's own reading of the weights."""
        if self._is_on is False or not self._snapshotter.rounds:
            self._lineage.end()
            self._costs.clear()
        return self._lineage.suspended()

    def note_full(self, writer: SnapshotWriter, is_manual_loop: bool) -> None:
        """Once its tensors are flushed, and while suspended."""
        self._lineage.end()
        if self._is_on is False or not self._snapshotter.rounds:
            return
        if not writer.replica_slices:
            self._tell_obstacle("no other rank has the same weights")
        elif is_manual_loop:
            self._tell_obstacle("the script has a loop of its own around tp.step()")
        elif writer.local.size > m.MAX_SMALL_SNAPSHOT:
            self._tell_obstacle(_TOO_LARGE)
        else:
            names = {name for each in writer.replica_slices for name in each.tensor_names}
            if self._begin(writer.arrangement, lambda: writer.keys, names):
                writer.add(_SECTION, writer.arrangement)

    def note_restored(self, snapshot: SnapshotReader) -> None:
        with self.suspended():
            if self._is_on is not False and (arrangement := snapshot.get(_SECTION)):
                keys = snapshot.needs()
                self._begin(arrangement, lambda: keys, None)

    def give_up(self, reason: str) -> None:
        """Until the next full snapshot."""
        self._lineage.end(reason)

    def let_go(self) -> None:
        """Of the tensors that a donation would need, which the script may want to free."""
        self._lineage.kept = {}

    @property
    def is_due(self) -> bool:
        return bool(self._is_on and self._lineage.origin) and not self._snapshotter.is_handing_over

    def take(self, mark: m.SnapshotId, fill: Callable[[SnapshotWriter], None]) -> bool:
        """While suspended. A failure only means that there are none until the next full snapshot."""
        writer = self._writer = self._writer or SmallWriter(self._snapshotter.slice_plan)
        self._lineage.kept, aborts = {}, self._mailbox.aborts
        try:
            writer.name_of = self._lineage.namer()
            with gc_paused():
                fill(writer)
            writer.add(_SECTION, writer.arrangement)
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
            self._lineage.end(str(error) if isinstance(error, Doubt) else describe(error))
            return False
        finally:
            writer.restart()
        return True

    def note_cost(self, seconds: float) -> None:
        """Of one small snapshot, to which comes that of following the step before it."""
        rounds = self._snapshotter.rounds
        self._costs.append(seconds + self._lineage.seconds)
        self._lineage.seconds = 0.0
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
        self._offered = self._lineage.intact() if can_read else {}
        self._lineage.end()
        return self._latest if self._offered else None

    def donate_if_asked(self, attempt: int) -> None:
        """Once it has parked."""
        named, self._offered = self._offered, {}
        if not (named and self._latest and (order := self._mailbox.wait_for_donation(attempt))):
            return
        rank = self._connection.welcome.rank
        try:
            with self._snapshotter.lending(self._latest) as writer:
                buffers, found = small.donate(named, order.slices, writer, self._mailbox.check)
                sizes = {key: each.size for key, each in buffers.items()}
                donated = m.SlicesDonated(
                    attempt, sizes, {key: {each: [rank]} for key, each in found.items()}
                )
                self._connection.send(donated, tuple(each.descriptor for each in buffers.values()))
        except Aborted:
            raise
        except Exception:  # Such as too little memory. The full snapshot is still there.
            self._connection.send(m.SlicesDonated(attempt, {}, {}))

    def report_if_caused(self, error: BaseException) -> bool:
        """Whether the error comes from a write mark, so that the step must run again without any."""
        if is_caused := isinstance(error, RuntimeError) and write_marks.IN_PARALLEL_LOOP in str(error):
            self._connection.report("communication", m.CANNOT_BE_MARKED)
        return is_caused

    def _begin(
        self, arrangement: str, keys: Callable[[], tuple[str, ...]], fingerprinted: set[str] | None
    ) -> bool:
        try:
            origin = Origin(*self._state.trained())
            if not origin.names or (fingerprinted is not None and not fingerprinted.issuperset(origin.names)):
                raise Doubt("some replicated weights are saved as a part of a larger tensor")
            self._lineage.begin(origin, arrangement, keys)
        except Exception as error:
            self._tell_obstacle(str(error) if isinstance(error, Doubt) else describe(error))
            return False
        self._lineage.seconds = 0.0
        if self._told and not self._told.obstacle:
            self._told = None  # The coordinator may be a new one, or may be probing.
        return True

    def _keep(self, writer: SmallWriter, boundary: m.Boundary) -> None:
        origin = self._lineage.origin
        assert origin
        if writer.local.size > m.MAX_SMALL_SNAPSHOT:
            raise Doubt(_TOO_LARGE)
        if any(map(origin.has, writer.foreign_addresses())):
            raise Doubt(SHARED)
        gradients = [each for each in writer.named if each.replica_slice.name.startswith("gradients")]
        kept = [tensor for each in gradients for tensor in each.found.values()]
        if not _has_room_for(kept):
            raise Doubt("the GPU has no room to keep a step's gradients during the next")
        self._lineage.keep(dict(zip(writer.keys, writer.named, strict=True)), kept)
        self._latest = boundary

    def _tell_obstacle(self, reason: str) -> None:
        if (report := m.SmallReport(0.0, 0.0, shorten(reason))) != self._told:
            self._told = report
            self._connection.send(report)


def _has_room_for(gradients: list[torch.Tensor]) -> bool:
    """The script would free them before its peak. What torch has reserved covers that peak already."""
    on_gpu = [each for each in gradients if each.is_cuda]
    return not on_gpu or torch.cuda.mem_get_info(on_gpu[0].device)[0] > 2 * sum(
        each.nbytes for each in on_gpu
    )
