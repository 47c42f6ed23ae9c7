"""Takes the snapshots that this node's workers hand over, and obeys the orders about them."""

import asyncio
import os
from collections.abc import Callable, Collection, Sequence

from msgspec.structs import replace

from torchpass_hpc.wire import messages as m
from torchpass_launcher.agent.snapshots.cache import SnapshotCache
from torchpass_launcher.agent.snapshots.donations import Donations
from torchpass_launcher.agent.snapshots.fabric import Fabric, FabricFetch, FabricRequest
from torchpass_launcher.agent.snapshots.replica_checker import ReplicaChecker
from torchpass_launcher.agent.snapshots.replication import ExtraStream, ReplicaOffer, Replicator
from torchpass_launcher.agent.snapshots.small import SmallCopy, SmallSnapshots
from torchpass_launcher.assignment import Assignment
from torchpass_launcher.console import Console
from torchpass_launcher.network import transfer
from torchpass_launcher.network.connection import Connection
from torchpass_launcher.network.transfer import SharedBuffer
from torchpass_launcher.protocol import messages as p


class NodeSnapshots:
    """Caches each snapshot, has it copied to the backup peer, and notes which ones must not be dropped.

    It owns the cache and the replicator. Called on the agent's event loop.
    """

    def __init__(
        self,
        assignment: Assignment,
        console: Console,
        tell_rank: Callable[[int, m.ToWorker], None],
        tell_all: Callable[[m.ToWorker], None],
        report: Callable[[p.FromAgent], None],
        on_change: Callable[[], None],
        hear_workers: Callable[[], None],
        fabric: Fabric,
    ) -> None:
        """`on_change` is called when what the coordinator is told of the snapshots may have changed."""
        self._console, self.fabric = console, fabric
        self._tell_rank, self._tell_all, self._on_change = tell_rank, tell_all, on_change
        secret, settings = assignment.secret, assignment.settings
        self.cache = SnapshotCache(secret, settings.transfer.streams)
        self._checker = ReplicaChecker(self.cache)
        self._replicator = Replicator(
            secret,
            self.cache,
            self._checker,
            settings.heartbeat.timeout,
            self._acknowledge,
            report,
            settings.transfer.streams,
            hear_workers,
        )
        self.small = SmallSnapshots(secret, len(os.sched_getaffinity(0)), report)
        self.donations = Donations(self.cache, tell_rank, report)
        self.pinned: m.Boundary | None = None
        """As the coordinator has last ordered."""
        self._pins: dict[int, m.Boundary] = {}
        self._retains: dict[int, m.Boundary | None] = {}
        self._stale_ranks: set[int] = set()
        self._keeps_snapshots = self._keeps_records = True

    def status(self) -> dict[str, object]:
        """The fields of `AgentStatus` that are about snapshots."""
        return {
            "pin": min(self._pins.values(), default=None),
            "retains": tuple(sorted({each for each in self._retains.values() if each})),
            "snapshots_are_stale": bool(self._stale_ranks),
            "holds_copies": self._replicator.takes_copies,
            "replica_signature": self._checker.replica_signature,
        }

    def veto(self) -> m.ReplicaMismatch:
        """The replica groups that have been seen to differ, for a new worker."""
        return m.ReplicaMismatch(tuple(self._checker.vetoed))

    def check_report(self, done: m.SnapshotDone) -> m.SnapshotDone:
        """Where this node's ranks first differ, one lacks the slices that it has left to another."""
        self._checker.expects_more = False
        whole = (each for each in done.held if not self.cache.lacking(self._checker.ranks, each.boundary))
        return replace(done, held=tuple(whole))

    def obey(
        self, order: m.Pin | m.Retained | m.RoundOrder | m.ProposeStop | p.SetBackupPeer | m.Abort
    ) -> None:
        if isinstance(order, m.RoundOrder | m.ProposeStop):
            self._checker.expects_more = True
        if isinstance(order, m.PlanSnapshot):
            self.small.note_plan(order)
        match order:
            case m.Pin():
                self.pinned = order.boundary
                self._tell_all(order)
            case m.Retained():
                self.cache.retained = order
                self._tell_all(order)
            case m.PlanSnapshot(keep=tuple() as keep):
                self.cache.note_complete(keep, self.pinned)
            case p.SetBackupPeer():
                self._replicator.set_backup_peer(order.addresses)
                self.small.set_backup_peer(order.addresses)
            case m.Abort():
                self._replicator.halt()
                self.donations.drop()

    async def fetch(self, order: p.Fetch) -> p.Fetched | m.Refused:
        fabric = FabricFetch(self.fabric, order.attempt, order.store) if order.store else None
        return await self.cache.fetch(order, fabric)

    async def serve(
        self,
        connection: Connection,
        opening: p.BlobKey | FabricRequest | ReplicaOffer | ExtraStream | SmallCopy,
    ) -> None:
        """Another node asks for a piece, or offers its copies."""
        if isinstance(opening, ReplicaOffer):
            await self._replicator.take_in(connection, opening)
        elif isinstance(opening, ExtraStream):
            self._replicator.add_stream(connection, opening)
        elif isinstance(opening, SmallCopy):
            await self.small.take_in(connection, opening)
        elif isinstance(opening, FabricRequest):
            await self.fabric.serve(connection, opening, self.cache.find(opening.want))
        else:
            await transfer.send(connection, self.cache.find(opening))

    def take(
        self,
        rank: int,
        message: m.SnapshotReady | m.SnapshotEvicted | m.Pin | m.Retain,
        descriptors: list[int],
    ) -> None:
        match message:
            case m.SnapshotReady(mark=m.SnapshotId() as mark):
                self._keep(rank, mark, message, descriptors)
            case m.SnapshotReady(is_warm_up=True):
                piece = SharedBuffer(descriptors[0], message.size)
                if self._keeps_records:
                    self.cache.warm_ups[rank] = piece
                    self._replicator.offer_warm_up(rank)
            case m.SnapshotReady():
                self.cache.keep_record(rank, SharedBuffer(descriptors[0], message.size))
                if not self._keeps_records:
                    self.cache.drop_records()
            case m.SnapshotEvicted():
                self.cache.forget(rank, message.boundary, comes_back=rank not in self._stale_ranks)
                self._replicator.withdraw(rank, message.boundary)
            case m.Pin():
                self._take_pin(rank, message.boundary)
            case m.Retain():
                self._retains[rank] = message.boundary
                self._on_change()

    def note_protection(self, rank: int, protection: m.ProtectionReport) -> None:
        is_fresh = protection.has_snapshots and self._keeps_snapshots
        (self._stale_ranks.discard if is_fresh else self._stale_ranks.add)(rank)

    def give_up(self, ranks: Collection[int], own: bool, records: bool) -> None:
        """For want of memory: what it holds for others, and perhaps its `own` ranks' snapshots and `records`.

        The ranks evict their snapshots themselves, since they hold that memory too.
        """
        self._replicator.takes_copies, self._keeps_snapshots, self._keeps_records = (
            False,
            not own,
            not records,
        )
        self._stale_ranks.update(ranks if own else ())
        self.cache.drop_copies(ranks)
        if records:
            self.cache.drop_records()
        self._on_change()

    def begin_generation(self, order: m.Commit, ranks: Sequence[int]) -> None:
        """Before the workers hear of it."""
        if order.boundary:
            self._retains.clear()
            self.obey(m.Retained())
            self.cache.keep_only(None if self._stale_ranks else order.boundary, ranks, order.keep)
        else:
            self.cache.drop_copies(ranks)
        self._checker.ranks, self._checker.expects_more = ranks, True
        self.small.begin(order.attempt, ranks)
        self._replicator.begin(order.attempt, ranks, order.boundary)

    def start_afresh(self) -> None:
        self._replicator.halt()
        self.small.begin(None, ())
        self.cache.keep_only(None, ())
        self._stale_ranks.clear()
        self._pins.clear()
        self._retains.clear()

    def vacate(self) -> None:
        self._replicator.takes_copies = self._keeps_snapshots = self._keeps_records = True
        self._stale_ranks.clear()
        self._checker.ranks = ()
        self._replicator.set_backup_peer(())
        self.small.set_backup_peer(())
        self.small.begin(None, ())
        self.cache.keep_only(None, ())

    def _take_pin(self, rank: int, boundary: m.Boundary | None) -> None:
        def expire() -> None:
            """The rank's next process knows nothing of the signal, though its state does."""
            if self._pins.get(rank) == boundary:
                self._take_pin(rank, None)

        if boundary is None:
            self._pins.pop(rank, None)
        else:
            self._pins[rank] = boundary
            asyncio.get_running_loop().call_later(m.LONGEST_PIN, expire)
        self._on_change()

    def _keep(self, rank: int, mark: m.SnapshotId, message: m.SnapshotReady, descriptors: list[int]) -> None:
        local_state, *slices = map(SharedBuffer, descriptors, (message.size, *message.slices.values()))
        self.cache.keep(rank, mark, local_state).slices.update(zip(message.slices, slices, strict=False))
        signature = self._checker.replica_signature
        if vetoed := self._checker.take_own(rank, message.replica_signature, mark.boundary):
            self._tell_all(m.ReplicaMismatch(tuple(vetoed)))
            self._console.say(
                f"replicas differ between this node's ranks: {', '.join(sorted(vetoed))}", "quiet"
            )
        if self._checker.replica_signature != signature:
            self._on_change()
        if rank in self._stale_ranks:
            self._acknowledge(rank, mark.boundary)
        else:
            self._replicator.offer(rank, mark.boundary)

    def _acknowledge(self, rank: int, boundary: m.Boundary) -> None:
        self._tell_rank(rank, m.SnapshotReplicated(boundary))
