"""A simulated node of 8 DDP ranks. It answers each order at once, with messages of their real size."""

import functools
import hashlib
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from torchpass_hpc.wire import messages as m
from torchpass_launcher.agent.snapshots.cache import BUFFERS, BlobInfo, take_inventory
from torchpass_launcher.protocol import messages as p
from torchpass_launcher.protocol.messages import Part

NPROC = 8
_KINDS = ("parameters", "moments")
_LOCAL_BYTES = 50_000
_SLICE_BYTES = 10**9
_ECHO = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:40123"


class Node:
    def __init__(self, name: str, report: Callable[[p.FromAgent], None]) -> None:
        self.name = name
        self.agent_status = p.AgentStatus(replica_signature="all")
        self.step = BUFFERS
        self.source: Node | None = None
        self._report = report
        self._slot: p.Slot | None = None
        self._dead: set[int] = set()
        self._round: m.PlanSnapshot | m.SnapshotAt | None = None
        self._snapshot = self.step
        self._step_seconds = 0.0

    def take_step(self, seconds: float) -> None:
        self.step, self._step_seconds = self.step + 1, seconds
        self._answer_round()

    def kill_worker(self) -> None:
        assert self._slot
        self._dead.add(self._slot.first_rank)
        self._report(m.Fault(self._slot.first_rank, "killed", "it was killed by SIGKILL"))

    def obey(self, order: p.ToNode) -> None:
        if isinstance(order, m.RoundOrder):
            self._round = order
            if isinstance(order, m.SnapshotAt):
                self._answer_round()
        if not isinstance(order, m.Order):
            return
        if isinstance(order, m.Abort | m.ProposeStop):
            self._round = None
        attempt, mark = order.attempt, _mark(self.step)
        self.agent_status = replace(self.agent_status, attempt=max(attempt, self.agent_status.attempt))
        match order:
            case m.Abort():
                self._halt(attempt)
            case p.Start():
                self._slot, self._dead = order.slot, set()
                self._update(has_workers=True, protection=m.ProtectionReport("live", has_snapshots=True))
                if order.origin == "live":
                    self._report(m.Prepared(attempt))
            case m.Commit(is_member=True):
                self._update(slot=self._slot, generation=attempt, is_settled=True)
                if order.boundary:
                    self._report(m.Resumed(attempt))
            case p.StopWorkers():
                self._update(slot=None, has_workers=False, has_left=self.agent_status.slot is not None)
                self._report(p.WorkersStopped(attempt))
            case p.OpenStore():
                self._report(p.StoreOpened(attempt, 29500))
            case p.ListSnapshots():
                self._report(p.SnapshotsListed(attempt, take_inventory(self._holdings())))
            case p.Fetch():
                self._report(p.Fetched(attempt, _SLICE_BYTES * len(order.sources), 1.0, "ib0"))
            case m.Connect():
                self._report(m.Connected(attempt))
            case m.ProposeStop():
                self._report(m.EarliestStop(attempt, mark.boundary))
            case m.StopAt():
                self._report(m.Stopped(attempt, mark))
            case m.Restore():
                self._report(m.Restored(attempt))
            case p.OpenFolder():
                self._report(p.FolderOpened(attempt, "snapshot"))
            case p.Write():
                pieces: list[int | str] = [*order.ranks, *order.slices]
                self._report(p.Written(attempt, tuple(Part(each, 1, _checksum(each)) for each in pieces)))
            case p.Publish():
                self._report(p.Published(attempt))

    def _answer_round(self) -> None:
        """The worst case: snapshots cost nothing, so the rounds come as often as the coordinator allows."""
        match self._round:
            case m.PlanSnapshot(round=number, steps=steps) if self.step + 1 >= self._snapshot + steps:
                self._round = None
                self._report(m.SnapshotOffer(number, (0, self.step + 1)))
            case m.SnapshotAt(round=number, boundary=boundary) if not boundary or self.step >= boundary[1]:
                self._round, self._snapshot = None, boundary[1] if boundary else self.step
                self._report(m.SnapshotDone(number, (_mark(self._snapshot),), 0.0, 0.0, self._step_seconds))

    def _halt(self, attempt: int) -> None:
        """The worst case: every survivor's collective has failed before the order came."""
        slot = self.agent_status.slot
        survivors = [rank for rank in slot.ranks if rank not in self._dead] if slot else []
        self._update(is_settled=False)
        for rank in survivors:
            self._report(m.Fault(rank, "communication", _ECHO))
        parked = dict.fromkeys(survivors, m.Parked(attempt, (0, self.step - 1), self.step))
        self._report(p.Halted(attempt, parked, (), take_inventory(self._holdings())))

    def _holdings(self) -> Iterator[BlobInfo]:
        """Its own snapshots, each with a slice of the replicas, and its source node's rank-local states."""
        for node in filter(None, (self, self.source)):
            for rank in node.agent_status.slot.ranks if node.agent_status.slot else ():
                yield BlobInfo(rank, None, _LOCAL_BYTES)
                for step in range(self.step - BUFFERS + 1, self.step + 1):
                    own = _keys(step)[rank % NPROC :: NPROC] if node is self else ()
                    slices = dict.fromkeys(own, _SLICE_BYTES)
                    yield BlobInfo(rank, _mark(step), _LOCAL_BYTES, _keys(step), slices)

    def _update(self, **changes: object) -> None:
        before, self.agent_status = self.agent_status, replace(self.agent_status, **changes)
        if self.agent_status != before:
            self._report(self.agent_status)


def _mark(step: int) -> m.SnapshotId:
    return m.SnapshotId((0, step), step, step)


@functools.cache
def _keys(step: int) -> tuple[str, ...]:
    names = (
        f"{kind}-cuda-0-16383x16384-5d0c8e1f:{each}of{NPROC}" for kind in _KINDS for each in range(NPROC)
    )
    return tuple(f"{name}#{_checksum((name, step))[:24]}" for name in names)


def _checksum(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()
