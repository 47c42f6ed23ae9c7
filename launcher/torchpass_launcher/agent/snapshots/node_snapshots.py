"""What an agent does with the snapshots that its workers hand over."""

import asyncio
from collections.abc import Callable, Sequence

from torchpass_hpc.wire import messages as m
from torchpass_launcher.agent.snapshots.cache import SnapshotCache
from torchpass_launcher.agent.snapshots.replication import ReplicaChecker, ReplicaOffer, Replicator
from torchpass_launcher.assignment import Assignment
from torchpass_launcher.console import Console
from torchpass_launcher.network import transfer
from torchpass_launcher.network.connection import Connection
from torchpass_launcher.network.shared_buffer import SharedBuffer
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
    ) -> None:
        """`on_change` is called when what the coordinator is told of the snapshots may have changed."""
        self._console = console
        self._tell_rank, self._tell_all, self._on_change = tell_rank, tell_all, on_change
        secret, settings = assignment.secret, assignment.settings
        self.cache = SnapshotCache(secret, settings.transfer.streams)
        self._checker = ReplicaChecker(self.cache)
        self._replicator = Replicator(
            secret, self.cache, self._checker, settings.heartbeat.timeout, self._acknowledge, report
        )
        self.pinned: m.Boundary | None = None
        """As the coordinator has last ordered."""
        self._pins: dict[int, m.Boundary] = {}
        self._retains: dict[int, m.Boundary | None] = {}
        self._stale_ranks: set[int] = set()

    def status(self) -> dict[str, object]:
        """The fields of `AgentStatus` that are about snapshots."""
        return {
            "pin": min(self._pins.values(), default=None),
            "retains": tuple(sorted({each for each in self._retains.values() if each})),
            "snapshots_are_stale": bool(self._stale_ranks),
            "replica_signature": self._checker.replica_signature,
        }

    def veto(self) -> m.ReplicaMismatch:
        """The replica groups that have been seen to differ, for a new worker."""
        return m.ReplicaMismatch(tuple(self._checker.vetoed))

    def obey(self, order: m.Pin | m.Retained | p.SetBackupPeer | m.Abort) -> None:
        match order:
            case m.Pin():
                self.pinned = order.boundary
                self._tell_all(order)
            case m.Retained():
                self.cache.retained = order
                self._tell_all(order)
            case p.SetBackupPeer():
                self._replicator.set_backup_peer(order.addresses)
            case m.Abort():
                self._replicator.halt()

    async def serve(self, connection: Connection, opening: p.BlobKey | ReplicaOffer) -> None:
        """Another node asks for a piece, or offers its copies."""
        if isinstance(opening, ReplicaOffer):
            await self._replicator.take_in(connection, opening)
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
                self.cache.warm_ups[rank] = SharedBuffer(descriptors[0], message.size)
            case m.SnapshotReady():
                self.cache.keep_record(rank, SharedBuffer(descriptors[0], message.size))
            case m.SnapshotEvicted():
                self.cache.forget(rank, message.boundary, comes_back=rank not in self._stale_ranks)
            case m.Pin():
                self._take_pin(rank, message.boundary)
            case m.Retain():
                self._retains[rank] = message.boundary
                self._on_change()

    def note_coverage(self, rank: int, coverage: m.ProtectionReport) -> None:
        (self._stale_ranks.discard if coverage.has_snapshots else self._stale_ranks.add)(rank)

    def begin_generation(self, order: m.Commit, ranks: Sequence[int]) -> None:
        """Before the workers hear of it."""
        if order.boundary:
            self._retains.clear()
            self.obey(m.Retained())
            self.cache.keep_only(None if self._stale_ranks else order.boundary, ranks)
        else:
            self.cache.drop_copies(ranks)
        self._checker.ranks = ranks
        self._replicator.begin(order.attempt, ranks, order.boundary)

    def start_afresh(self) -> None:
        self._replicator.halt()
        self.cache.keep_only(None, ())
        self._stale_ranks.clear()
        self._pins.clear()
        self._retains.clear()

    def vacate(self) -> None:
        self._stale_ranks.clear()
        self._checker.ranks = ()
        self._replicator.set_backup_peer(())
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
        head, *shares = map(SharedBuffer, descriptors, (message.size, *message.shares.values()))
        self.cache.keep(rank, mark, head).shares.update(zip(message.shares, shares, strict=False))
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
